"""The optimizer classes of any DeepSpeed, on a machine that has no compiler and no GPU."""

import multiprocessing
import re

import deepspeed_setting  # noqa: F401

# isort: split
import deepspeed
import torch
from deepspeed.ops import op_builder
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.op_builder.builder import OpBuilder
from training import OPTIONS, assert_follows, assert_trained_as, make_model, train

VERSION = tuple(map(int, re.findall(r"\d+", deepspeed.__version__)[:3]))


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


def check_utils():
    utils, tensors = op_builder.UtilsBuilder().load(), [torch.randn(2, 3), torch.randn(4)]
    flat = utils.flatten(tensors)
    assert torch.equal(flat, torch.cat([tensors[0].view(-1), tensors[1]]))
    assert all(map(torch.equal, utils.unflatten(flat, tensors), tensors))
    assert bytes(utils.cast_to_byte_tensor(flat).tolist()) == flat.numpy().tobytes()


# torch's own OpenMP threads do not survive a fork.
torch.set_num_threads(1)
check_adam()
assert_follows(DeepSpeedCPUAdam, torch.optim.Adam, adamw_mode=False)
assert_follows(FusedAdam, torch.optim.AdamW)
assert_follows(FusedAdam, torch.optim.Adam, adam_w_mode=False)
assert_follows(FusedLamb, Lamb)
served = ["cpu_adam", "fused_adam", "fused_lamb"]
if VERSION >= (0, 5, 5):
    from deepspeed.ops.adagrad.cpu_adagrad import DeepSpeedCPUAdagrad

    judge = torch.optim.Adagrad if VERSION >= (0, 19, 8) else EarlyAdagrad
    assert_follows(DeepSpeedCPUAdagrad, judge)
    served += ["cpu_adagrad"]
if VERSION >= (0, 11):
    from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion

    assert_follows(DeepSpeedCPULion, Lion)
    assert_follows(FusedLion, Lion)
    served += ["cpu_lion", "fused_lion"]
if not (0, 9, 5) <= VERSION < (0, 17, 1):
    check_utils()
if hasattr(DeepSpeedCPUAdam, "copy_supported"):
    check_pieces()

child = multiprocessing.get_context("fork").Process(target=check_adam, daemon=True)
child.start()
child.join(120)
assert child.exitcode == 0

if VERSION >= (0, 3, 9):
    assert all(deepspeed.ops.__compatible_ops__[name] is True for name in served)
assert not hasattr(op_builder.CPUAdamBuilder().load(), "zenflow_adam_ctrl_size")

# What opkiln lacks goes to DeepSpeed's own builder.
OpBuilder.jit_load = lambda builder, verbose: f"its own {builder.name}"
zenflow = {"__name__": "deepspeed.runtime.zenflow.zenflow_utils"}
assert eval("it.load()", zenflow, {"it": op_builder.CPUAdamBuilder()}) == "its own cpu_adam"
if op_builder.TransformerBuilder.NAME == "transformer":
    assert op_builder.TransformerBuilder().load() == "its own transformer"
