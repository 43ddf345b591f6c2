"""Tells whether code uses methods or variables that it never names, as by a computed getattr."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Collection, Iterable, Iterator

_ENVIRONS_OWN = ("os", "collections.abc", "_collections_abc")


class _Tripwire:
    """Stands in a class for one member, and behaves like it."""

    def __init__(self, owner: type, name: str, used: list[str]) -> None:
        self.owner, self.name, self.member = owner, name, vars(owner)[name]
        self._used = used

    def _use(self) -> Any:
        self._used.append(f"{self.owner.__qualname__}.{self.name}")
        return self.member

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        member = self._use()
        return member.__get__(instance, owner) if hasattr(type(member), "__get__") else member

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._use()(*arguments, **named)


class _PropertyTripwire(_Tripwire):
    def __set__(self, instance: Any, value: Any) -> None:
        self._use().__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        self._use().__delete__(instance)


@contextlib.contextmanager
def watching_members(members: Iterable[tuple[type, str]]) -> Iterator[list[str]]:
    """Gives a list that gains the name of each of them that is used meanwhile."""
    used: list[str] = []
    wires = [
        (_PropertyTripwire if isinstance(vars(owner)[name], property) else _Tripwire)(
            owner, name, used
        )
        for owner, name in members
    ]
    try:
        for wire in wires:
            type.__setattr__(wire.owner, wire.name, wire)
        yield used
    finally:
        for wire in wires:
            if vars(wire.owner).get(wire.name) is wire:
                type.__setattr__(wire.owner, wire.name, wire.member)


@contextlib.contextmanager
def watching_variables(modules: Collection[str]) -> Iterator[list[str]]:
    """Gives a list that gains each environment variable that those modules read meanwhile."""
    used: list[str] = []
    kind = type(os.environ)

    def note(name: Any) -> None:
        frame: Any = sys._getframe(2)
        while frame and frame.f_globals.get("__name__") in _ENVIRONS_OWN:
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__") in modules:
            used.append(str(name))

    class Watched(kind):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: Any) -> Any:
            note(name)
            return super().__getitem__(name)

        def __iter__(self) -> Any:
            note("the whole environment")
            return super().__iter__()

    os.environ.__class__ = Watched
    try:
        yield used
    finally:
        os.environ.__class__ = kind
