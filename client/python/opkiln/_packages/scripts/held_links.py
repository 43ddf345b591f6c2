"""Has setuptools link all of a project's extensions at once, after the last one's compile step.

With placeholders the compiling happens at the link, so the extensions then share the cores.
"""

from __future__ import annotations

import copy
import importlib
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable


class _HeldLink:
    """Its library is a placeholder meanwhile, so a build that reads it is run again."""

    def __init__(self, compiler: Any, objects: list[str], library: str, **named: Any) -> None:
        folder = os.environ["_OPKILN_PLACEHOLDERS"]
        self._surroundings = os.getcwd(), dict(os.environ)
        self._library = os.path.abspath(library)
        name = os.path.basename(library)
        self._draft = os.path.join(tempfile.mkdtemp(prefix=f"{name}-", dir=folder), name)
        # The next extension may reuse the objects' names, and change the compiler or the flags.
        own = [os.path.realpath(each) if _is_placeholder(each) else each for each in objects]
        self._compiler = copy.copy(compiler)
        vars(self._compiler).update(
            (name, list(value)) for name, value in vars(compiler).items() if type(value) is list
        )
        self._arguments, self._named = copy.deepcopy(((own, self._draft), named))
        self._placeholder = f"{folder}/watched/{os.path.basename(os.path.dirname(self._draft))}"
        with open(self._draft, "w") as file:
            file.write('ASSERT(0, "opkiln has not linked this library yet")\n')
        os.rename(self._draft, self._placeholder)
        os.makedirs(os.path.dirname(self._library), exist_ok=True)
        if os.path.lexists(self._library):
            os.unlink(self._library)
        os.symlink(self._placeholder, self._library)

    def _is_in_place(self) -> bool:
        return os.path.realpath(self._library) == self._placeholder

    def run(self) -> None:
        if not self._is_in_place() or self._surroundings != (os.getcwd(), dict(os.environ)):
            open(self._placeholder).close()
            raise RuntimeError(f"the build has moved on since it asked for {self._library}")
        type(self._compiler).link_shared_object(self._compiler, *self._arguments, **self._named)

    def finish(self, has_succeeded: bool) -> None:
        if self._is_in_place():
            os.unlink(self._library)
            if has_succeeded:
                shutil.move(self._draft, self._library)


def _is_placeholder(path: str) -> bool:
    return os.path.realpath(path).startswith(os.environ["_OPKILN_PLACEHOLDERS"] + "/watched/")


def _with_held_links(build_in_turn: Callable[[Any], None]) -> Callable[[Any], None]:
    def build(command: Any) -> None:
        compiler, held = command.compiler, []
        # A link that the project has customised, or that is allowed to fail, keeps its turn.
        is_plain = not any(name.startswith(("link_s", "spawn", "call")) for name in vars(compiler))
        is_plain &= "link" not in vars(compiler) and "_OPKILN_PLACEHOLDERS" in os.environ
        extensions = command.extensions
        if not is_plain or len(extensions) < 2 or any(each.optional for each in extensions):
            return build_in_turn(command)

        def link(objects: list[str], library: str, *rest: Any, **named: Any) -> None:
            if any(map(_is_placeholder, objects)) and not rest and not named.get("output_dir"):
                held.append(_HeldLink(compiler, objects, library, **named))
            else:
                type(compiler).link_shared_object(compiler, objects, library, *rest, **named)

        compiler.link_shared_object, has_succeeded = link, False
        try:
            build_in_turn(command)
            with ThreadPoolExecutor(len(extensions)) as pool:
                list(pool.map(_HeldLink.run, held))
            has_succeeded = True
        finally:
            del compiler.link_shared_object
            for each in held:
                each.finish(has_succeeded)

    return build


def hold_links() -> None:
    """setuptools must have been imported, since it brings its own distutils."""
    command = importlib.import_module("distutils.command.build_ext").build_ext
    if hasattr(command, "_build_extensions_serial"):
        command._build_extensions_serial = _with_held_links(command._build_extensions_serial)
