"""`opkiln toolkit install` and `path`. The binary has `ls`."""

from __future__ import annotations

import argparse
import re
import sys

from opkiln import _native
from opkiln._cli.context import UsageError, use_environment
from opkiln._system.messages import UserError
from opkiln._system.torch_build import find_torch
from opkiln._toolkit import commands


def _version(text: str | None) -> str | None:
    if text is None:
        return None
    if "." not in text:
        raise UsageError(f"--cuda takes a version such as 12.8, not '{text}'")
    if not (found := re.fullmatch(r"(\d+\.\d+)(\.\d+)?", text)):
        raise UserError(f"'{text}' is not a CUDA version. Give one such as 12.8.")
    return found[1]


def toolkit(arguments: list[str]) -> None:
    if arguments[:1] not in (["install"], ["path"]):
        return
    parser = argparse.ArgumentParser(f"opkiln toolkit {arguments[0]}")
    parser.add_argument("--cuda")
    cuda = _version(parser.parse_args(arguments[1:]).cuda)
    torch = find_torch(use_environment().paths)
    try:
        if arguments[0] == "install":
            commands.install(torch, cuda, bool(_native.switches()["verbose"]))
        else:
            commands.path(torch, cuda)
    except OSError as error:
        remedy = "Set XDG_DATA_HOME to a folder of yours with 2 GB of room."
        raise UserError(f"{error}. {remedy}") from None
    sys.exit()
