"""The norms on two ranks, against torch's: sequence parallel, tensor parallel and FSDP2."""

import os
import sys
import tempfile

import opkiln.torch
import torch
import torch._dynamo  # Once, before the ranks are forked.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module


def rows_of_this_rank():
    return torch.randn(2, 2, 3, 8, dtype=torch.float64)[dist.get_rank()]


def sequence_parallel(norm, mesh):
    return parallelize_module(norm, mesh, SequenceParallel()), rows_of_this_rank()


def whole_rows(norm, _):
    return norm, torch.randn(3, 8, dtype=torch.float64)


def split_rows(norm, mesh):
    """No rank has a whole row, so a kernel on the local tensor would be wrong."""
    x = distribute_tensor(whole_rows(norm, mesh)[1], mesh, [Shard(1)])
    return distribute_module(norm, mesh), x


def sharded_weights(norm, mesh):
    return fully_shard(norm, mesh=mesh), rows_of_this_rank()


def results_of(kind, arrange, mesh, backend):
    torch.manual_seed(0)
    torch.compiler.reset()
    norm = kind(8, eps=1e-5, dtype=torch.float64)
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    norm, x = arrange(norm, mesh)
    y = (torch.compile(norm, backend=backend) if backend else norm)(x.requires_grad_())
    y.sin().sum().backward()
    results = [y, x.grad, *(parameter.grad for parameter in norm.parameters())]
    return [it.full_tensor() if isinstance(it, DTensor) else it for it in results]


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/ranks", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for name in ("LayerNorm", "RMSNorm"):
        for arrange in (sequence_parallel, split_rows, sharded_weights):
            # torch's RMSNorm cannot take split rows on the CPU, so it is given whole ones.
            judged = whole_rows if arrange is split_rows else arrange
            expected = results_of(getattr(nn, name), judged, mesh, None)
            for backend in (None, sys.argv[1]):
                actual = results_of(getattr(opkiln.torch, name), arrange, mesh, backend)
                torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as meeting_place:
        torch.multiprocessing.start_processes(run_rank, (meeting_place,), 2, start_method="fork")
