"""Lets a step over the same tensors as the last one skip the sorting, gathering and checking."""

from __future__ import annotations

import array
from typing import Any, NamedTuple

from torch import Tensor

from opkiln._native import Roster

from ._buckets import Group, Kind, Needs, State, sort_into_kinds
from ._fused_calls import needs_copies
from ._shards import is_placed_like, local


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
    tensors = [param, param.grad, *(own[key] for key in keys if key != "step")]
    return all(is_placed_like(tensor, param) for tensor in tensors) and not needs_copies(
        [local(tensor, param, "state") for tensor in tensors]
    )


class Plan:
    """Made after a step that succeeded. It is bound once the next finds the same tensors."""

    def __init__(self, groups: list[Group], state: State, needs: list[Needs]) -> None:
        self.is_checked = False
        self._needs = needs
        self._keys = tuple({key for each in needs for key in each.state_keys(each.masters)})
        self._roster = Roster(groups, state, self._keys)
        self._parts: list[Part] | None = None
        self._wanted: list[tuple[bytes, tuple[str, ...]]] = []

    def follow(
        self, groups: list[Group], state: State, needs: list[Needs], writes_grads: bool
    ) -> tuple[list[Part], list[dict[str, Any]]] | None:
        """The parts of this step and the columns of the bound ones, or None if the plan is stale."""
        if needs != self._needs:
            return None
        columns = self._roster.confirm(groups, state, writes_grads, self._wanted)
        if columns is None:
            return None
        if self._parts is None:
            self._bind(groups, state)
            return self.follow(groups, state, needs, writes_grads)
        return self._parts, columns

    def _bind(self, groups: list[Group], state: State) -> None:
        # A sparse gradient, which the roster does not follow, may have become a dense one.
        self._roster = Roster(groups, state, self._keys)
        parts, wanted, first_row = [], [], 0
        for number, (group, needs) in enumerate(zip(groups, self._needs)):
            params = group["params"]
            for kind, places in sort_into_kinds(params, needs, state):
                bound = [place for place in places if _can_bind(params[place], kind, needs, state)]
                # Ranks exchange numbers bucket by bucket, so one rank must not split a bucket.
                if kind.spread is not None and bound != places:
                    bound = []
                if bound:
                    parts.append(Part(number, bound, kind))
                    rows = array.array("q", [first_row + place for place in bound]).tobytes()
                    wanted.append((rows, ("param", "grad", *needs.state_keys(kind.has_masters))))
                if bound != places:
                    parts.append(Part(number, sorted({*places} - {*bound}), None))
            first_row += len(params)
        self._parts, self._wanted = parts, wanted
