"""Two ranks train swapped norms under ZeRO-3, judged by the unswapped model in float64."""

import contextlib
import os
import warnings

import deepspeed
import opkiln.torch
import torch
from torch import nn
from training import OPTIONS, STEPS, assert_close, loss_of, train


class LlamaRMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class GemmaRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1.0 + self.weight)


def make_model(library):
    """Its width does not divide among the ranks. The last two norms are made by `library`."""
    norms = [nn.LayerNorm(33), nn.RMSNorm(33, 1e-6), LlamaRMSNorm(33), GemmaRMSNorm(33)]
    options = {"memory_efficient": True} if library is opkiln.torch else {}
    norms += [library.LayerNorm(33, **options), library.RMSNorm(33, 1e-6, **options)]
    layers = [it for norm in norms for it in (norm, nn.Tanh())]
    return nn.Sequential(nn.Linear(9, 33), *layers, nn.Linear(33, 3))


def whole_state(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: value.detach().clone() for name, value in model.named_parameters()}


def check(rank, partitioned_at_birth, swaps_last):
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
        },
    }
    torch.manual_seed(0)
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=partitioned_at_birth):
        model = make_model(opkiln.torch)
    expected = make_model(nn).double()
    expected.load_state_dict(whole_state(model))
    if not swaps_last:
        opkiln.torch.swap_norms(model)
    # With this eps, a gradient's size shows in the step.
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS, eps=0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    opkiln.torch.swap_norms(model)
    for norm in model[1:-1:2]:
        assert isinstance(norm, (opkiln.torch.LayerNorm, opkiln.torch.RMSNorm))
        assert norm.weight.numel() == 0

    for step in range(STEPS):
        with torch.profiler.profile() if step == 0 else contextlib.nullcontext() as profile:
            engine.backward(loss_of(engine, step * 2 + rank))
        if profile:
            operators = {event.name for event in profile.events()}
            assert not operators & {"aten::layer_norm", "aten::rms_norm", "aten::rsqrt"}
        engine.step()
    train(expected, torch.optim.AdamW(expected.parameters(), **OPTIONS, eps=0.1), ranks=2)
    for name, value in whole_state(model).items():
        assert_close(value, expected.get_parameter(name))
    with torch.no_grad():
        assert_close(loss_of(engine, 99), loss_of(expected, 99))


def work(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    warnings.filterwarnings("error", "swap_norms")
    # It would compile for a minute to reduce through shared memory.
    deepspeed.ops.__compatible_ops__ = {}
    meeting = f"file://{os.path.abspath('meeting')}"
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    for partitioned_at_birth, swaps_last in [(True, False), (False, False), (False, True)]:
        check(rank, partitioned_at_birth, swaps_last)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (), 2, start_method="fork")
