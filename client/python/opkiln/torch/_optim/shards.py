"""DTensors as their local shards, and sums over the ranks that hold the other shards.

Importing DTensor takes a second and its module has moved, so it is known by its attributes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Spread(NamedTuple):
    """The dimensions of a mesh along which a tensor is cut. Along the others it is copied."""

    mesh: Any
    dims: tuple[int, ...]


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, torch.nn.Parameter) and hasattr(tensor, "device_mesh")


def spread_of(param: Any) -> Spread | None:
    """None if this rank has all of the parameter."""
    if not is_distributed(param):
        return None
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(
            f"a parameter is placed as {param.placements}, so no rank has its values;"
            " redistribute it to Shard or Replicate"
        )
    dims = tuple(dim for dim, it in enumerate(param.placements) if not it.is_replicate())
    return Spread(param.device_mesh, dims) if dims else None


def is_placed_like(tensor: Any, param: Any) -> bool:
    if not is_distributed(tensor) or not is_distributed(param):
        return is_distributed(tensor) == is_distributed(param)
    return bool(tensor.placements == param.placements and tensor.device_mesh == param.device_mesh)


def _placement(tensor: Any) -> str:
    if not is_distributed(tensor):
        return "a plain tensor"
    return f"a DTensor placed as {tensor.placements} on {tensor.device_mesh}"


def local(tensor: Any, param: Tensor, name: str) -> Any:
    """The part of a parameter, or of its state `name`, that this rank holds."""
    if not is_distributed(tensor) and not is_distributed(param):
        return tensor
    if not is_placed_like(tensor, param):
        raise ValueError(
            f"a parameter is {_placement(param)}, but its {name} is {_placement(tensor)}. Load"
            " sharded state with torch.distributed.checkpoint.state_dict.set_optimizer_state_dict"
        )
    return tensor.to_local()


def local_grad(param: Any) -> Any:
    """Every rank must call this for the same parameters in the same order."""
    grad = param.grad
    if is_distributed(grad) and is_distributed(param) and grad.placements != param.placements:
        # As under sequence parallelism, where each rank has one term of a norm's gradient.
        grad = grad.redistribute(placements=param.placements)
    return local(grad, param, "gradient")


def combine(measures: Tensor, spread: Spread | None, largest: bool = False) -> Tensor:
    """The sum, or the largest, of all shards' measures. It does not wait for the GPU."""
    if spread is None or spread.mesh.get_coordinate() is None:
        return measures
    kinds = torch.distributed.ReduceOp
    # Shards that are offloaded to the CPU may belong to a mesh that talks only between GPUs.
    shared = measures.to(spread.mesh.device_type, copy=True)
    for dim in spread.dims:
        group = spread.mesh.get_group(dim)
        torch.distributed.all_reduce(shared, kinds.MAX if largest else kinds.SUM, group=group)
    return shared.to(measures.device)


def shard_number(spread: Spread | None) -> int:
    """Which of a tensor's shards this rank holds. Replicas have the same number."""
    if spread is None or (coordinate := spread.mesh.get_coordinate()) is None:
        return 0
    number = 0
    for dim in spread.dims:
        number = number * spread.mesh.size(dim) + coordinate[dim]
    return number


def total_norm(norms: list[tuple[Tensor, Spread | None]]) -> Tensor:
    """Turns the norms of this rank's tensors into the norm of the whole tensors together."""
    first, first_spread = norms[0]
    if len(norms) == 1 and first_spread is None:
        return first
    spreads: list[Spread | None] = []
    for _, spread in norms:
        spreads += [] if spread in spreads else [spread]
    sums = []
    for spread in spreads:
        own = torch.stack([norm.to(first.device) for norm, it in norms if it == spread])
        sums.append(combine(own.square().sum(0), spread))
    return torch.stack(sums).sum(0).sqrt()
