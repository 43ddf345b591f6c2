"""`opkiln install`, `wheel`, `repair` and `explain PACKAGE`."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from opkiln._cli.context import UsageError, end_on_signals, use_environment
from opkiln._packages import install as installing
from opkiln._packages import transaction
from opkiln._packages.request import Request
from opkiln._system import BINARY
from opkiln._system.environment import Environment
from opkiln._system.installer import Installer, find_installer
from opkiln._system.messages import UserError, say

# What the binary says of a name or a folder that is no op.
_NO_OP = ("there is no built-in op", "has no op.toml", "there is no file", "is neither C++")
_OPTIONS_FOR_OPS = (
    "--jits",
    "--file",
    "--define",
    "--include",
    "--flag",
    "--kernel",
    "--cpu",
    "--json",
)


def start(
    request: Request, installer: Installer | None = None
) -> tuple[Environment, Installer, Request]:
    end_on_signals()
    environment = use_environment(installer.python if installer else request.last("--python"))
    if environment.prefix != sys.prefix and not installer and not request.has("--python"):
        say(f"using the environment {environment.prefix}")
    # The install that was cut short may have been replacing pip.
    prefixes = map(Path, request.values("--prefix"))
    others = [str(site) for it in prefixes for site in it.glob("lib*/*/site-packages")]
    transaction.recover([*environment.sites, *request.values("--target"), *others])
    return environment, installer or find_installer(environment), request


def _request(command: str, arguments: list[str]) -> Request:
    request = Request(arguments[arguments[:1] == ["--"] :])
    if not request.without(*installing.OWN_OPTIONS):
        raise UsageError(f"name a package, as in: opkiln {command} causal-conv1d")
    return request


def install(arguments: list[str]) -> None:
    installing.install(*start(_request("install", arguments)))
    sys.exit()


def wheel(arguments: list[str]) -> None:
    request = _request("wheel", arguments)
    if request.has("--lazy"):
        raise UsageError("a wheel is always whole, so only `opkiln install` takes --lazy")
    installing.write_wheels(*start(request))
    sys.exit()


def repair(arguments: list[str]) -> None:
    from opkiln._cli.doctor import broken_packages
    from opkiln._packages.repair import repair

    request = Request(arguments)
    known = {*request.source_options(), *request.only("", "--arch", "--python", "--verbose")}
    for word in (word for word in request.without() if word not in known):
        raise UsageError(f"repair takes names, --arch, --python and index options, but not {word}")
    repair(*start(request), request.values("") or broken_packages())
    sys.exit()


def explain(arguments: list[str]) -> None:
    """A name is an op's or an extension's if the binary knows it, and else a package's."""
    from opkiln._packages.explain import explain, write_timeline
    from opkiln._packages.progress.logs import built_packages

    request = Request(arguments)
    if request.has("--timeline"):
        file = request.last("--timeline")
        if not file or not request.has("", "--editable") or request.has(*_OPTIONS_FOR_OPS):
            raise UsageError(
                "name a package and a file, as in: opkiln explain apex --timeline a.html"
            )
        write_timeline(request, Path(file))
        sys.exit()
    if request.has(*_OPTIONS_FOR_OPS) or not request.has("", "--requirement"):
        return
    complaint = ""
    if request.without("", "--arch") == [] and len(request.values("")) == 1:
        use_environment()
        asked = subprocess.run([BINARY, "explain", *arguments], capture_output=True)
        complaint = os.fsdecode(asked.stdout + asked.stderr)
        if not any(text in complaint for text in _NO_OP) or arguments[0].endswith((".cpp", ".cu")):
            sys.stdout.buffer.write(asked.stdout)
            sys.stderr.buffer.write(asked.stderr)
            sys.exit(asked.returncode)
    try:
        sys.exit(0 if explain(*start(request)) else 1)
    except UserError:
        if not set(request.named) & set(built_packages()):
            print(complaint, end="")
        raise
