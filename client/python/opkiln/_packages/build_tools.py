"""Gets what a build needs and the environment lacks, into folders of its own."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from opkiln._packages.installed import distributions, requirement_name
from opkiln._packages.target import Target
from opkiln._system import processes
from opkiln._system.messages import UserError, say


def _run_installer(
    target: Target, folder: Path, lines: list[str], options: list[str]
) -> str | None:
    """Returns its output if it fails."""
    command = [*target.installer.command_for_folder(str(folder)), "-r", target.write_list(lines)]
    command += [*options, *target.source_options(), *target.installer_options]
    off = ["PIP_REQUIRE_VIRTUALENV", "PIP_REQUIRE_HASHES", "UV_REQUIRE_HASHES", "PIP_NO_DEPS"]
    status, output = processes.run(command, env={**target.variables, **dict.fromkeys(off, "0")})
    return output if status else None


def install_tools(target: Target, requirements: Sequence[str]) -> Path:
    """Into a new folder, from the request's sources, at the versions that the request pins."""
    folder, request = target.new_folder("tools"), target.request
    pins = [line for lines in request.constraints.values() for line in lines]
    pins += [line for lines in request.named.values() for line in lines if line.hashes]
    constraints = target.write_list(pin.text for pin in pins if "[" not in pin.text)
    own = [word for file in request.values("--build-constraint") for word in ("-c", file)]
    failure = _run_installer(target, folder, [*requirements], [*own, "-c", constraints])
    hashed = [pin for pin in pins if pin.hashes]
    names = set(map(requirement_name, requirements))
    if failure and pins and not any(requirement_name(pin.text) in names for pin in hashed):
        # A build may need other versions than the program does, which installers allow.
        failure = _run_installer(target, folder, [*requirements], own)
    present = distributions([folder])
    lines = [
        " ".join([pin.text, *(f"--hash={digest}" for digest in pin.hashes)])
        for pin in hashed
        if requirement_name(pin.text) in present
    ]
    if lines and not failure:  # Installers check hashes for all of a list or for none.
        again = ["--no-deps", "--upgrade", "--force-reinstall", "--require-hashes"]
        failure = _run_installer(target, folder, lines, again)
    if failure:
        tail = "\n".join(failure.strip().splitlines()[-12:])
        raise UserError(f"cannot get {', '.join(requirements)}, which a build needs:\n{tail}")
    return folder


def borrow_torch(target: Target, otherwise: str = "torch") -> None:
    """For a build that must import one before the request is resolved, or that names none."""
    named = [line.text for line in target.request.named.get("torch", ())]
    say("getting a torch to build with, since the environment does not have it yet")
    target.lend(install_tools(target, named or [otherwise]))
