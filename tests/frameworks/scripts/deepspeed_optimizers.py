"""DeepSpeed's own optimizer classes, on a machine that has no compiler."""

import multiprocessing

import deepspeed
import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from deepspeed.ops.op_builder import AsyncIOBuilder, CPUAdamBuilder
from deepspeed.ops.op_builder.builder import OpBuilder
from training import OPTIONS, assert_follows, assert_trained_as, make_model, train

VERSION = deepspeed.__version_major__, deepspeed.__version_minor__, deepspeed.__version_patch__


class Judge(torch.optim.Optimizer):
    """For the rules that torch lacks."""

    def __init__(self, params, **options):
        super().__init__(params, options)

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            t, m, v = state.get("t", 0) + 1, state.get("m", 0), state.get("v", 0)
            change, m, v = self.rule(p, p.grad, t, m, v, self.defaults["weight_decay"])
            p -= self.defaults["lr"] * change
            state.update(t=t, m=m, v=v)


class Lion(Judge):
    def rule(self, p, g, t, m, v, decay):
        return (0.9 * m + 0.1 * g).sign() + decay * p, 0.999 * m + 0.001 * g, v


class EarlyAdagrad(Judge):
    def rule(self, p, g, t, m, v, decay):
        v = v + (g + decay * p) ** 2
        return g / (v.sqrt() + 1e-10), m, v


class Lamb(Judge):
    def rule(self, p, g, t, m, v, decay):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        update = m / (v.sqrt() + 1e-8) + decay * p
        ratio = (p.norm() / update.norm()).clamp(0.01, 10)
        return (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * ratio * update, m, v


def check_pieces():
    """ZeRO-Offload scales gradients and writes a bfloat16 copy, piece by piece."""

    class InPieces(DeepSpeedCPUAdam):
        def step(self):
            for param in copies:
                param.grad *= 4
            place = lambda param, start, count: copies[param].view(-1)[start : start + count]  # noqa: E731
            super().step(grad_scale=0.25, bf16_copy=(100, place, lambda *_: None))

    model, whole = make_model(), make_model()
    copies = {param: torch.zeros_like(param, dtype=torch.bfloat16) for param in model.parameters()}
    assert_trained_as(train(model, InPieces(model.parameters(), **OPTIONS)), torch.optim.AdamW)
    train(whole, DeepSpeedCPUAdam(whole.parameters(), **OPTIONS))
    for (param, copy), other in zip(copies.items(), whole.parameters()):
        assert torch.equal(param, other) and torch.equal(copy, param.bfloat16())


def check_adam():
    assert_follows(DeepSpeedCPUAdam, torch.optim.AdamW)


# DeepSpeed asks this in every constructor, and each answer takes a second.
import cpuinfo  # noqa: E402

cpuinfo.get_cpu_info = dict
deepspeed.ops.adam.cpu_adam.get_cpu_info = deepspeed.ops.lion.cpu_lion.get_cpu_info = dict

# torch's own OpenMP threads do not survive a fork.
torch.set_num_threads(1)
check_adam()
assert_follows(DeepSpeedCPUAdam, torch.optim.Adam, adamw_mode=False)
assert_follows(FusedAdam, torch.optim.AdamW)
assert_follows(FusedAdam, torch.optim.Adam, adam_w_mode=False)
assert_follows(DeepSpeedCPUAdagrad, torch.optim.Adagrad if VERSION >= (0, 19, 8) else EarlyAdagrad)
assert_follows(DeepSpeedCPULion, Lion)
assert_follows(FusedLion, Lion)
assert_follows(FusedLamb, Lamb)
if hasattr(DeepSpeedCPUAdam, "copy_supported"):
    check_pieces()

child = multiprocessing.get_context("fork").Process(target=check_adam, daemon=True)
child.start()
child.join(120)
assert child.exitcode == 0

for name in ("cpu_adam", "cpu_adagrad", "cpu_lion", "fused_adam", "fused_lamb", "fused_lion"):
    assert deepspeed.ops.__compatible_ops__[name] is True, name
assert not hasattr(CPUAdamBuilder().load(), "zenflow_adam_ctrl_size")

# What opkiln lacks goes to DeepSpeed's own builder.
OpBuilder.jit_load = lambda builder, verbose: f"its own {builder.name}"
zenflow = {"__name__": "deepspeed.runtime.zenflow.zenflow_utils", "builder": CPUAdamBuilder()}
assert eval("builder.load()", zenflow) == "its own cpu_adam"
if AsyncIOBuilder.NAME == "async_io":
    assert AsyncIOBuilder().load() == "its own async_io"
