"""Ranks that hold different plain tensors, each judged by one float64 optimizer with all of them.

divided_optimizers.py FOLDER CASE...
"""

import copy
import pickle
import sys
import warnings

import opkiln.torch
import pytest
import torch
import torch.distributed as dist
from opkiln._frameworks.apex import optimizers as apex
from opkiln.torch._optim import partition
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage

# With this eps, a wrong clipping factor shows in the steps.
CLIPPING = [
    (opkiln.torch.AdamW, dict(lr=0.05, eps=0.1, max_grad_norm=0.5)),
    (opkiln.torch.LAMB, dict(lr=0.05, eps=0.1)),
    (apex.FusedLAMB, dict(lr=0.05, eps=0.1)),
    (apex.FusedMixedPrecisionLamb, dict(lr=0.05, eps=0.1)),
]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))


def backward(model, number, dtype=torch.float32):
    model.zero_grad()
    x = torch.randn(4, 3, generator=torch.Generator().manual_seed(number)) * (1 + number)
    model(x.to(dtype)).square().sum().backward()


def train(model, step, dtype=torch.float32):
    for number in range(4):
        backward(model, number, dtype)
        step()
    return model


def judge(kind, options, model):
    model = copy.deepcopy(model).double()
    kind = opkiln.torch.LAMB if kind.__module__.startswith(apex.__name__) else kind
    optimizer = kind(model.parameters(), **options, shard_group=False)
    return train(model, optimizer.step, torch.float64)


def assert_close(model, expected):
    for param, other in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(param.double(), other, rtol=1e-5, atol=1e-5)


def zero():
    """With one parameter, the second rank has none."""
    for kind, options in CLIPPING:
        for model in (network(), nn.Linear(3, 2, bias=False)):
            expected = judge(kind, options, model)
            optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, **options)
            assert_close(train(model, optimizer.step), expected)


def fsdp1():
    def sharded(original):
        place = torch.device("cpu")
        return FullyShardedDataParallel(network(), device_id=place, use_orig_params=original)

    for kind in (apex.FusedLAMB, apex.FusedMixedPrecisionLamb, apex.FusedNovoGrad):
        model = sharded(True)
        with pytest.raises(RuntimeError, match="FSDP1 gives it pieces"):
            train(model, kind(model.parameters()).step)
        train(model, kind(model.parameters(), shard_group=False).step)
    for kind, options in [*CLIPPING[:2], (apex.FusedLAMB, dict(eps=0.1, weight_decay=0))]:
        for original in (True, False):
            model = sharded(original)
            optimizer = kind(model.parameters(), **options)
            if kind is opkiln.torch.LAMB and not original:
                with pytest.raises(RuntimeError, match="use_orig_params=True"):
                    train(model, optimizer.step)
                continue
            train(model, optimizer.step)
            with FullyShardedDataParallel.summon_full_params(model):
                assert_close(model, judge(kind, options, network()))


def train_stages(kind, options, wrap=lambda layer: None, compiles=False, **more):
    """Each rank steps one layer, and then sends it to the other."""
    model, rank = network(), dist.get_rank()
    optimizer = kind(model[rank].parameters(), **options, **more)
    _stage = wrap(model[rank])
    own_step = optimizer.step
    if compiles:
        torch.compiler.reset()
        own_step = torch.compile(lambda: optimizer.step(), backend="aot_eager", fullgraph=True)

    def step():
        own_step()
        for owner, layer in enumerate(model):
            for param in layer.parameters():
                dist.broadcast(param.data, owner)

    assert_close(train(model, step), judge(kind, options, network()))
    pickle.dumps(optimizer)


def pipeline():
    def stage(layer):
        return PipelineStage(layer, dist.get_rank(), 2, torch.device("cpu"))

    for kind, options in CLIPPING:
        train_stages(kind, options, stage)
        train_stages(kind, options, shard_group=dist.group.WORLD)


def unknown():
    for kind, options in CLIPPING:
        model = network()[dist.get_rank()]
        before, optimizer = copy.deepcopy(model).double(), kind(model.parameters(), **options)
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        for _ in range(2):
            dist.barrier()
            with pytest.raises(RuntimeError, match="shard_group="):
                optimizer.step()
        assert_close(model, before)
        kind(model.parameters(), **options, shard_group=False).step()
        kind(model.parameters(), **{**options, "max_grad_norm": None}).step()


def replicas():
    """They need no option, and neither does an optimizer that only one rank has."""
    cases = [(nn.parallel.DistributedDataParallel(network()), *it) for it in CLIPPING]
    cases += [(nn.Linear(3, 1), *CLIPPING[0])] if dist.get_rank() == 0 else []
    for model, kind, options in cases:
        expected = judge(kind, options, getattr(model, "module", model))
        assert_close(train(model, kind(model.parameters(), **options).step), expected)


def partly_sharded():
    """Summing over the ranks would count the layer that both hold twice."""
    for more in ({}, {"shard_group": dist.group.WORLD}):
        model = network()
        options = {"device_id": torch.device("cpu"), "ignored_modules": [model[0]]}
        model = FullyShardedDataParallel(model, use_orig_params=True, **options)
        optimizer = opkiln.torch.SGD(model.parameters(), max_grad_norm=0.5, **more)
        with pytest.raises(RuntimeError, match="clip_grad_norm_"):
            train(model, optimizer.step)


def rounding():
    params = [nn.Parameter(torch.ones(4096, dtype=torch.bfloat16)) for _ in range(2)]
    optimizer = ZeroRedundancyOptimizer(params, opkiln.torch.SGD, stochastic_rounding=True)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert all((param < 1).any() for param in params) and not torch.equal(*params)


def compiled():
    train_stages(*CLIPPING[0], compiles=True, shard_group=dist.group.WORLD)
    param = torch.ones(3)
    param.grad, optimizer = torch.zeros(3), opkiln.torch.SGD([param], max_grad_norm=1.0)
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager", fullgraph=True)
    # A norm of zero says nothing, so this only compiles.
    step(), step()
    param.grad += 1 + dist.get_rank()
    dist.barrier()
    with pytest.raises(RuntimeError, match="shard_group="):
        step()
    assert (param == 1).all()


def work(rank, folder, cases):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    partition._SECONDS_TO_AGREE = 1.5
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    for case in cases:
        globals()[case]()
        dist.barrier()
        if rank == 0:
            print(case, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (sys.argv[1], sys.argv[2:]), 2, start_method="fork")
