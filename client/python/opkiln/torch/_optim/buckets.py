"""Sorts a group's parameters into buckets, each of which is one call of fused_optim."""

from __future__ import annotations

from typing import Any, Dict, Mapping, NamedTuple

import torch
from torch import Tensor

from opkiln.torch._optim.shards import Spread, is_distributed, spread_of

Group = Dict[str, Any]
State = Mapping[Tensor, Dict[str, Any]]

MASTER = "master_param"
NARROW = (torch.float16, torch.bfloat16)


class Needs(NamedTuple):
    """All about a group's options that decides which tensors a step takes, and where."""

    keys: tuple[str, ...]  # Of the state that is shaped like the parameter.
    starts_apart: bool  # The step that makes this state differs from the later ones.
    masters: bool
    rounds_at_random: bool
    counts: bool
    counts_on_gpu: bool

    def state_keys(self, has_masters: bool) -> tuple[str, ...]:
        masters = (MASTER,) if has_masters else ()
        return (("step",) if self.counts else ()) + masters + self.keys


class Kind(NamedTuple):
    """What the parameters of a bucket have in common."""

    device: torch.device
    has_masters: bool
    is_distributed: bool
    spread: Spread | None
    is_starting: bool
    turn: int  # A parameter that a group lists twice is stepped twice, as in torch.


class Bucket(NamedTuple):
    """`tensors` has a list, or a plan's column, under "param", "grad" and each key of the state."""

    options: Group
    kind: Kind
    tensors: dict[str, Any]
    is_checked: bool  # The op has accepted tensors of these layouts before.
    places: tuple[list[Tensor], list[int]]  # A list of parameters, and where this bucket's may be.

    def params(self) -> list[Tensor]:
        params, places = self.places
        return [params[place] for place in places if params[place].grad is not None]


def _is_starting(param: Tensor, needs: Needs, state: State) -> bool:
    return needs.starts_apart and (param not in state or state[param].get(needs.keys[0]) is None)


def _kind_of(param: Tensor, needs: Needs, state: State, turn: int) -> Kind:
    has_master = needs.masters and param.dtype in NARROW
    sharding = is_distributed(param), spread_of(param)
    return Kind(param.device, has_master, *sharding, _is_starting(param, needs, state), turn)


def _are_alike(params: list[Tensor], needs: Needs, state: State) -> bool:
    """The usual group passes in a few tight loops."""
    return (
        len({(type(param), param.device, param.dtype) for param in params}) == 1
        and not is_distributed(params[0])
        and len({id(param) for param in params}) == len(params)
        and not (needs.starts_apart and any(_is_starting(it, needs, state) for it in params))
    )


def sort_into_kinds(
    params: list[Tensor], needs: Needs, state: State
) -> list[tuple[Kind, list[int]]]:
    """The places of each kind's parameters. The order is the same on every rank."""
    if _are_alike(params, needs, state):
        return [(_kind_of(params[0], needs, state, 0), list(range(len(params))))]
    kinds: list[tuple[Kind, list[int]]] = []
    turns: dict[int, int] = {}
    for place, param in enumerate(params):
        turns[id(param)] = turns.get(id(param), -1) + 1
        kind = _kind_of(param, needs, state, turns[id(param)])
        known = [members for other, members in kinds if other == kind]
        if known:
            known[0].append(place)
        else:
            kinds.append((kind, [place]))
    return kinds
