"""Trains DTensors on gloo ranks, and judges each rank by float64 steps on the whole tensors.

sharded_optimizers.py RANKS FOLDER CASE...
"""

import sys
import warnings
from pathlib import Path

import opkiln.torch
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from opkiln._frameworks.apex import optimizers as apex
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

RATES = dict(lr=0.05, weight_decay=0.1)
CLIPS = dict(max_grad_norm=0.5)
# With this eps, a wrong clipping factor shows in Adam's steps.
OURS = [
    (opkiln.torch.AdamW, dict(CLIPS, eps=0.1, amsgrad=True)),
    (opkiln.torch.SGD, dict(CLIPS, momentum=0.9, dampening=0.5)),
    (opkiln.torch.Adagrad, dict(CLIPS, eps=0.1)),
    (opkiln.torch.Lion, {}),
    (opkiln.torch.LAMB, dict(CLIPS, eps=0.1)),
]
APEX = [
    (apex.FusedAdam, {}),
    (apex.FusedAdam, dict(capturable=True, master_weights=True)),
    (apex.FusedSGD, dict(momentum=0.9)),
    (apex.FusedAdagrad, {}),
    (apex.FusedLAMB, dict(CLIPS, eps=0.1)),
    (apex.FusedMixedPrecisionLamb, dict(CLIPS, eps=0.1, reduced_precision_dtype=torch.float32)),
    (apex.FusedNovoGrad, {}),
    (apex.FusedNovoGrad, dict(norm_type=0)),
]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def assert_close(tensors, expected, what, tolerance=1e-5):
    for tensor, wanted in zip(tensors, expected, strict=True):
        pair = whole(tensor).double(), whole(wanted).double()
        torch.testing.assert_close(
            *pair, rtol=tolerance, atol=tolerance, msg=lambda it: f"{what}: {it}"
        )


def judge(kind, options, params):
    """torch's class in float64 where there is one. Ours are judged on whole tensors elsewhere."""
    theirs = getattr(torch.optim, kind.__name__, None)
    dtype = torch.float32 if kind is apex.FusedAdam else torch.float64
    twins = [whole(param).to(dtype, copy=True) for param in params]
    plain = {name: value for name, value in options.items() if name not in CLIPS}
    optimizer = theirs(twins, **RATES, **plain) if theirs else kind(twins, **RATES, **options)

    def step(grads):
        for twin, grad in zip(twins, grads):
            twin.grad = whole(grad).to(dtype, copy=True)
        norm = torch.cat([twin.grad.flatten() for twin in twins]).norm()
        if theirs and "max_grad_norm" in options:
            nn.utils.clip_grad_norm_(twins, options["max_grad_norm"])
        optimizer.step()
        return twins, norm

    return step


def follow(kind, options, params, backward, step=None):
    optimizer = kind(params, **RATES, **options)
    expect, step = judge(kind, options, params), step or (lambda it: it.step())
    for number in range(4):
        optimizer.zero_grad()
        backward(number)
        twins, norm = expect([param.grad for param in params])
        step(optimizer)
        assert_close(params, twins, f"{kind.__name__} {options}, step {number}")
        if getattr(optimizer, "grad_norm", None) is not None:
            assert_close([optimizer.grad_norm], [norm], f"the norm in {kind.__name__}")
    return optimizer


def network():
    """Five rows split unevenly, and one row leaves shards empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 1))


def loss(model, number, replica):
    batch = torch.randn(4, 3, generator=torch.Generator().manual_seed(10 * number + replica))
    return (model(batch.to(next(model.parameters()).dtype)) - 2).square().sum()


def train_each(shard, replica):
    for kind, options in OURS + APEX:
        model = shard(network())
        params = list(model.parameters())
        trained = follow(kind, options, params, lambda n, it=model: loss(it, n, replica).backward())
        if (kind, options) in OURS:
            assert all(part.kind for part in trained._plan._parts), "some shards are not bound"


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def split_layers(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def fsdp(_):
    mesh = line()
    train_each(lambda model: fully_shard(model, mesh=mesh), dist.get_rank())


def hsdp(_):
    mesh = square()
    train_each(lambda model: fully_shard(model, mesh=mesh), dist.get_rank())


def tensor_parallel(_):
    """The last layer stays plain."""
    mesh = line()
    train_each(lambda model: split_layers(model, mesh), 0)


def fsdp_over_tensor_parallel(_):
    mesh = square()
    outer, inner = mesh["outer"], mesh["inner"]
    train_each(lambda it: fully_shard(split_layers(it, inner), mesh=outer), outer.get_local_rank())


def odd_gradients(_):
    """Partial sums, another placement, and a layout that only one rank must copy."""
    mesh, rank = line(), dist.get_rank()

    def backward(params, number):
        torch.manual_seed(100 * number + rank)
        params[0].grad = DTensor.from_local(torch.randn(3, 4), mesh, [Partial()])
        params[1].grad = distribute_tensor(torch.randn(3, 4), mesh, [Shard(1)])
        for param in params[2:]:
            param.grad = distribute_tensor(torch.randn(3, 4), mesh, [Shard(1)])
        if rank == 0:
            params[3].grad._local_tensor = params[3].grad._local_tensor.t().contiguous().t()

    for kind, options in OURS + APEX:
        for places in (
            [Replicate(), Shard(0), *[Shard(1)] * 3],
            [Replicate()] * 2 + [Shard(1)] * 3,
        ):
            params = [
                nn.Parameter(distribute_tensor(torch.randn(3, 4), mesh, [it])) for it in places
            ]
            follow(kind, options, params, lambda n, params=params: backward(params, n))


def compiled(_):
    mesh = line()
    for kind, options in (OURS[0], OURS[4]):
        torch.compiler.reset()
        model = fully_shard(network(), mesh=mesh)
        step = torch.compile(lambda optimizer: optimizer.step(), backend="aot_eager")
        params = list(model.parameters())
        follow(
            kind, options, params, lambda n, it=model: loss(it, n, dist.get_rank()).backward(), step
        )


def sixteen_bits(_):
    """Replicas that round at random stay equal, and masters notice weights that are loaded."""
    mesh = square()
    model = fully_shard(network().bfloat16(), mesh=mesh)
    for options in (dict(stochastic_rounding=True), dict(master_weights=True)):
        optimizer = opkiln.torch.AdamW(model.parameters(), **options)
        for number in range(4):
            optimizer.zero_grad()
            loss(model, number, dist.get_rank()).backward()
            optimizer.step()
        mine = torch.cat([param.to_local().detach().flatten() for param in model.parameters()])
        replicas = [torch.empty_like(mine) for _ in range(2)]
        dist.all_gather(replicas, mine, group=mesh.get_group("outer"))
        assert torch.equal(*replicas)
    model.load_state_dict({name: torch.full_like(it, 5) for name, it in model.state_dict().items()})
    optimizer.step()
    assert all((whole(param) == 5).all() for param in model.parameters())

    # Even shards that start alike and get the same gradients are rounded independently.
    ones = torch.ones(2, 4096, dtype=torch.bfloat16)
    param = nn.Parameter(distribute_tensor(ones, mesh, [Replicate(), Shard(0)]))
    param.grad = param.detach().clone()
    opkiln.torch.SGD([param], lr=2**-9, stochastic_rounding=True).step()
    assert torch.corrcoef(whole(param).double())[0, 1].abs() < 4 / 64


def overflow(_):
    """One rank's overflow skips the step on all."""
    mesh, rank = line(), dist.get_rank()
    for scaler, fused, make in [
        (ShardedGradScaler("cpu", 4.0), None, lambda it: it),
        (
            torch.amp.GradScaler("cpu", 4.0),
            None,
            lambda it: DTensor.from_local(it, mesh, [Shard(0)]),
        ),
        (
            torch.amp.GradScaler("cpu", 4.0),
            True,
            lambda it: DTensor.from_local(it, mesh, [Shard(0)]),
        ),
    ]:
        param = nn.Parameter(make(torch.ones(2)))
        optimizer = opkiln.torch.SGD([param], lr=0.25, fused=fused)
        for factor in (1, 1, float("inf") if rank == 1 else 1, 1):
            param.grad = make(scaler.scale(torch.full((2,), float(factor))))
            scaler.step(optimizer)
            scaler.update()
        assert (whole(param) == 0.25).all() and scaler.get_scale() == 2


def refusals(_):
    mesh = line()
    partial = nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    partial.grad = partial.detach().clone()
    with pytest.raises(ValueError, match="redistribute it"):
        opkiln.torch.SGD([partial]).step()
    param = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
    param.grad = torch.ones_like(param)
    optimizer = opkiln.torch.AdamW([param])
    for _ in range(3):
        optimizer.step()
    before, optimizer.state[param]["exp_avg"] = whole(param), torch.zeros(4)
    with pytest.raises(ValueError, match=r"exp_avg is a plain tensor.*set_optimizer_state_dict"):
        optimizer.step()
    assert torch.equal(whole(param), before)


# The writer, the reader, and whether the state is flattened. Clipping at 1e9 changes nothing.
OWN_OPTIONS = dict(max_grad_norm=1e9, stochastic_rounding=True)
RESUMES = [
    (lambda it: torch.optim.AdamW(it), lambda it: opkiln.torch.AdamW(it, **OWN_OPTIONS), False),
    (lambda it: torch.optim.Adagrad(it), lambda it: opkiln.torch.Adagrad(it), True),
    (lambda it: opkiln.torch.AdamW(it, **OWN_OPTIONS), lambda it: torch.optim.AdamW(it), True),
    (
        lambda it: opkiln.torch.SGD(it, momentum=0.9),
        lambda it: torch.optim.SGD(it, momentum=0.5),
        False,
    ),
    (*[lambda it: opkiln.torch.LAMB(it, master_weights=True)] * 2, False),
    (*[lambda it: apex.FusedLAMB(it)] * 2, False),
]


def run_steps(model, optimizer, numbers):
    """Every rank has the same batch, so that the number of ranks does not matter."""
    for number in numbers:
        loss(model, number, 0).backward()
        optimizer.step()
        optimizer.zero_grad()


def checkpoint_of(model, optimizer, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer, options=options))), options


def save(folder):
    for index, (writer, _, flat) in enumerate(RESUMES):
        model = fully_shard(network(), mesh=line())
        optimizer = writer(model.parameters())
        run_steps(model, optimizer, range(3))
        dcp.save(checkpoint_of(model, optimizer, flat)[0], checkpoint_id=folder / str(index))


def resume(folder):
    for index, (writer, reader, flat) in enumerate(RESUMES):
        model, unbroken = fully_shard(network(), mesh=line()), network().double()
        optimizer = reader(model.parameters())
        state, options = checkpoint_of(model, optimizer, flat)
        dcp.load(state, checkpoint_id=folder / str(index))
        parts = dict(model_state_dict=state["model"], optim_state_dict=state["optim"])
        set_state_dict(model, optimizer, **parts, options=options)
        run_steps(model, optimizer, range(3, 6))
        run_steps(unbroken, writer(unbroken.parameters()), range(6))
        assert_close(model.parameters(), unbroken.parameters(), f"resume {index}", 2e-6)


def work(rank, ranks, folder, cases):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    meeting = f"file://{folder}/meeting-of-{ranks}"
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks)
    for case in cases:
        globals()[case](folder)
        if rank == 0:
            print(case, flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = int(sys.argv[1])
    # Forking saves each rank the seconds that importing takes.
    arguments = ranks, Path(sys.argv[2]), sys.argv[3:]
    torch.multiprocessing.start_processes(work, arguments, ranks, start_method="fork")
