"""Ranks whose optimizers hold different plain tensors: ZeRO, FSDP1 and pipeline stages.

Unlike a DTensor, such a parameter does not say where the others are. So torch's own wrappers are
looked for among the live objects, and any other division shows when the ranks' norms disagree.
"""

from __future__ import annotations

import gc
import itertools
import math
import sys
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from opkiln.torch._optim.calls import is_recorded
from opkiln.torch._support import HAS_CUSTOM_OPS, is_capturing, is_compiling

_FSDP = "torch.distributed.fsdp._flat_param", "FlatParamHandle"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"
_STAGE = "torch.distributed.pipelining.stage", "_PipelineStageBase"

_SECONDS_TO_AGREE = 10.0
# Norms agree within about one part in this many, which leaves room for other hardware.
_STEPS_PER_E_FOLD = 1e5

_numbers, _comparisons = itertools.count(), itertools.count()
_compared: set[int] = set()


class Ranks(NamedTuple):
    group: Any
    device: str  # Of what they exchange. A rank with no parameters could not tell it from those.

    def sum(self, measures: Tensor) -> Tensor:
        shared = measures.to(self.device, copy=True)
        dist.all_reduce(shared, group=self.group)
        return shared.to(measures.device)


class Partition(NamedTuple):
    """How the model is divided, apart from its DTensors."""

    ranks: tuple[Ranks, ...] = ()  # Within each of these, every rank has other parameters.
    fsdp: Ranks | None = None  # Those among which FSDP1 cuts every tensor.
    hides_tensors: bool = False  # FSDP1 has cut them so that no sum gives a tensor's own norm.
    number: int | None = None  # Set if there may be further divisions. It names this partition.
    is_mixed: bool = False  # FSDP1 has cut some parameters, and ranks may each hold the rest whole.
    piece: int = 0  # Which of ZeRO's or FSDP1's this rank holds. Replicas have the same number.

    def whole_norm(self, norm: Tensor) -> Tensor:
        """Every rank must call this, whether or not it has gradients."""
        if self.is_mixed:
            raise RuntimeError(
                "max_grad_norm cannot count each gradient once, since FSDP shards only some of this"
                " optimizer's parameters. Pass max_grad_norm=None, and call the FSDP model's"
                " clip_grad_norm_() before the step."
            )
        for ranks in self.ranks:
            norm = ranks.sum(norm.square()).sqrt()
        if self.number is not None:
            (torch.ops.opkiln.compare_norms if is_recorded() else _compare_norms)(norm, self.number)
        return norm


class Partitioned:
    """For an optimizer that takes a `shard_group`."""

    _partition: Partition | None = None
    _shard_group: Any = None
    _has_searched = False

    def _set_shard_group(self, group: Any) -> None:
        self._shard_group = group
        if _has_peers():
            # A compiled step cannot look, and makes do with this.
            self._partition = _partition_of(self, group, searches=False)

    def _find_partition(self) -> Partition:
        """At the first step, since a wrapper or a pipeline may be made after the optimizer."""
        if not _has_peers():
            return Partition()
        if not self._has_searched and not is_compiling():
            self._partition = _partition_of(self, self._shard_group, searches=True)
            self._has_searched = True
        return self._partition or Partition()

    def _partition_state(self) -> dict[str, Any]:
        """What a pickle can hold, which a process group is not."""
        group = False if self._shard_group is False else None
        return {"_shard_group": group, "_partition": None, "_has_searched": False}


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _partition_of(optimizer: Any, given: Any, searches: bool) -> Partition:
    """`given` is the optimizer's `shard_group`. FSDP1 is looked for even without `searches`."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    found = _find_fsdp(params)
    zeros = _live(*_ZERO) if searches else []
    groups = [it.process_group for it in zeros if vars(it).get("optim") is optimizer]
    for group in groups:
        found = found._replace(piece=found.piece * group.size() + group.rank())
    if given is False:
        return found._replace(ranks=(), is_mixed=False)
    if given is not None:
        return found._replace(ranks=(_ranks(given),))
    if searches:
        own = set(map(id, params))
        stages = [it for it in _live(*_STAGE) if own & set(map(id, it.submod.parameters()))]
        # One optimizer for each of a rank's stages would see only a part of that rank's norm.
        is_whole = stages and len(stages) * stages[0].group_size == stages[0].num_stages
        groups += [stages[0].group] if is_whole else []
    return found._replace(ranks=(*found.ranks, *map(_ranks, groups)), number=next(_numbers))


def _ranks(group: Any) -> Ranks:
    backend = getattr(dist, "get_backend_config", dist.get_backend)(group)
    return Ranks(group, "cuda" if "nccl" in backend and torch.cuda.is_available() else "cpu")


def _live(module: str, name: str) -> list[Any]:
    """The instances of a class, which each refer to their type."""
    kind = getattr(sys.modules.get(module), name, None)
    if kind is None:
        return []
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [it for it in gc.get_referrers(*kinds) if type(it) in kinds]


def _find_fsdp(params: list[Tensor]) -> Partition:
    if not any(getattr(param, "_fsdp_flattened", False) for param in params):
        return Partition()
    group_of = {
        id(param): handle.process_group
        for handle in _live(*_FSDP)
        if handle.uses_sharded_strategy
        for param in (handle.flat_param, *(handle.flat_param._params or ()))
    }
    groups = {group_of.get(id(param)) for param in params}
    if len(groups) > 1:
        return Partition(hides_tensors=True, is_mixed=None in groups)
    (group,) = groups
    is_joined = any(getattr(param, "_num_params", 1) > 1 for param in params)
    if group is None:
        return Partition(hides_tensors=is_joined)
    ranks = _ranks(group)
    return Partition((ranks,), ranks, is_joined, piece=group.rank())


def _compare_norms(norm: Tensor, number: int) -> None:
    """Raises if the ranks' first usable norms differ, as they do unless each is the whole norm.

    It goes through the store, as a collective would hang where only some ranks have an optimizer.
    """
    if number in _compared or (norm.is_cuda and is_capturing()):
        return
    value = norm.item()
    if not 0 < value < math.inf:
        return
    store, level = dist.distributed_c10d._get_default_store(), math.log(value) * _STEPS_PER_E_FOLD
    alike = [f"opkiln/norm/{round(level) + step}" for step in (0, -1, 1)]
    # A rank counts once for a value, even if the job has restarted with the same store.
    if store.add(f"{alike[0]}/{dist.get_rank()}", 1) == 1:
        store.add(alike[0], 1)
    everyone = f"opkiln/comparison/{next(_comparisons)}"
    store.add(everyone, 1)
    start = time.monotonic()
    while True:
        arrived, agreeing = store.add(everyone, 0), sum(store.add(key, 0) for key in alike)
        waited = time.monotonic() - start
        if agreeing >= dist.get_world_size() or waited > _SECONDS_TO_AGREE:
            break
        time.sleep(0.002 + waited / 4)
    if agreeing < min(arrived, dist.get_world_size()):
        raise RuntimeError(
            f"max_grad_norm needs the norm of all gradients, but this rank's is {value:.6g} and"
            " other ranks' differ. If the ranks hold different parts of one model, pass the process"
            " group that spans those parts as shard_group=. If they also share some, pass"
            " max_grad_norm=None and use your framework's clipping. If each rank is to clip by its"
            " own norm, pass shard_group=False."
        )
    _compared.add(number)


if HAS_CUSTOM_OPS:
    # It claims to write the norm, so that a compiler keeps it, and ahead of the step.
    torch.library.custom_op(
        "opkiln::compare_norms",
        _compare_norms,
        mutates_args=("norm",),
        schema="(Tensor(a!) norm, int number) -> ()",
    )
