"""Lets a step over the same tensors as the last one skip the sorting, gathering and checking."""

from __future__ import annotations

import array
from typing import Any, NamedTuple

from torch import Tensor

from opkiln._native import TensorLayoutCache
from opkiln.torch._optim.buckets import Group, Kind, Needs, State, sort_into_kinds
from opkiln.torch._optim.calls import needs_copies
from opkiln.torch._optim.shards import is_distributed, is_placed_like, local


class Part(NamedTuple):
    """Parameters of one group. Without a kind they are loose, and are gathered at every step."""

    group: int
    places: list[int]
    kind: Kind | None


def _can_bind(param: Any, kind: Kind, needs: Needs, state: State) -> bool:
    """Whether the op can take the parameter's own tensors as they are."""
    keys = needs.state_keys(kind.has_masters)
    own = state.get(param, {})
    if not all(isinstance(own.get(key), Tensor) for key in keys):
        return False
    if needs.counts and own["step"].is_cuda != (needs.counts_on_gpu and kind.device.type == "cuda"):
        return False
    tensors = [
        param,
        param if param.grad is None else param.grad,
        *(own[key] for key in keys if key != "step"),
    ]
    return all(is_placed_like(tensor, param) for tensor in tensors) and not needs_copies(
        [local(tensor, param, "state") for tensor in tensors]
    )


class StepPlan:
    """Made after a step that succeeded. It is bound once the next finds the same tensors.

    Parameters may go without a gradient at some steps, as a mixture's experts do. Sets of them are
    integers with a byte for each, as the layout cache reports them.
    """

    def __init__(self, groups: list[Group], state: State, needs: list[Needs]) -> None:
        self._needs = needs
        self._keys = tuple({key for each in needs for key in each.state_keys(each.masters)})
        self._layouts = TensorLayoutCache(groups, state, self._keys)
        self._parts: list[Part] | None = None
        self._wanted: list[tuple[bytes, tuple[str, ...]]] = []
        self._covered = self._required = self._present = self._accepted = 0

    @property
    def is_checked(self) -> bool:
        """Whether the op has accepted every tensor of this step before."""
        return self._present != 0 and not self._present & ~self._accepted

    def note_success(self) -> None:
        self._accepted |= self._present

    def follow(
        self, groups: list[Group], state: State, needs: list[Needs], writes_grads: bool
    ) -> tuple[list[Part], list[dict[str, Any]]] | None:
        """This step's parts and the columns of the bound ones, or None if the plan is stale."""
        if needs != self._needs:
            return None
        found = self._layouts.confirm(groups, state, writes_grads, self._wanted)
        if found is None:
            return None
        if self._parts is None:
            self._bind(groups, state)
            return self.follow(groups, state, needs, writes_grads)
        self._present = int.from_bytes(found[0], "little")
        if self._present & ~self._covered or self._required & ~self._present:
            return None
        return self._parts, found[1]

    def _bind(self, groups: list[Group], state: State) -> None:
        # A sparse gradient, which the layout cache does not follow, may have become a dense one.
        self._layouts = TensorLayoutCache(groups, state, self._keys)
        # Ranks exchange numbers bucket by bucket, so each must have the buckets that it would have
        # without a plan, in the same order.
        is_shared = any(is_distributed(param) for group in groups for param in group["params"])
        self._parts, first_row = [], 0
        for number, (group, needs) in enumerate(zip(groups, self._needs)):
            params = group["params"]
            places = [i for i, it in enumerate(params) if not is_shared or it.grad is not None]
            for kind, members in sort_into_kinds([params[i] for i in places], needs, state):
                own = [places[member] for member in members]
                bound = [place for place in own if _can_bind(params[place], kind, needs, state)]
                bound = [] if kind.spread is not None and bound != own else bound
                loose = sorted(i for i in {*own} - {*bound} if params[i].grad is not None)
                if bound:
                    self._parts.append(Part(number, bound, kind))
                    rows = array.array("q", [first_row + place for place in bound]).tobytes()
                    keys = "param", "grad", *needs.state_keys(kind.has_masters)
                    self._wanted.append((rows, keys))
                if loose:
                    self._parts.append(Part(number, loose, None))
                self._covered += sum(1 << 8 * (first_row + place) for place in bound + loose)
            first_row += len(params)
        self._required = self._covered if is_shared else 0
