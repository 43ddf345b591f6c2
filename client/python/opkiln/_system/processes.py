"""Programs that end when the command that started them does, however it ends."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
from typing import Any, Iterator, Sequence

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


@contextlib.contextmanager
def uninterrupted() -> Iterator[Any]:
    """Holds back the signals that end a command. Gives the mask that it has replaced."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
    try:
        yield earlier
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextlib.contextmanager
def child(
    command: Sequence[str], ending: int = signal.SIGKILL, **options: Any
) -> Iterator[subprocess.Popen[Any]]:
    """It gets the signal `ending` if it still runs when the block is left, or this process dies."""
    parent = os.getpid()

    def tie_to_parent() -> None:
        _prctl(_PR_SET_PDEATHSIG, int(ending))
        if os.getppid() != parent:  # It died before that took effect.
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    with contextlib.ExitStack() as stack:
        # A Ctrl-C within Popen would leave it running, with nobody to stop it.
        with uninterrupted() as mask:
            process = subprocess.Popen(command, preexec_fn=tie_to_parent, **options)
            stack.callback(stop, process, ending)
        yield process


def stop(process: subprocess.Popen[Any], ending: int = signal.SIGKILL) -> None:
    process.send_signal(ending)
    process.wait()


def run(command: Sequence[str], **options: Any) -> tuple[int, str]:
    """Its exit status, and all that it printed."""
    with child(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as process:
        output = process.communicate()[0].decode(errors="replace")
    return process.returncode, output
