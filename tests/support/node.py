"""A machine of its own for a test: a store, a daemon and an environment."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from support.driver import KEEPING_PTX

COMMAND = str(Path(sys.executable).with_name("opkiln"))


def clean_environment():
    ours = ("OPKILN_", "AWS_")
    # Images with CUDA set these, and a build then finds what a user's machine lacks.
    hiding_faults = ("LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(ours)
        and name not in hiding_faults
        and KEEPING_PTX.get(name) != value
    }


def wait_until(condition, seconds=60, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


class Node:
    """Keyword arguments in capitals are environment variables, and None unsets one."""

    def __init__(self, folder, **variables):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.store = self.folder / "store"
        self.env = {
            **clean_environment(),
            "AWS_EC2_METADATA_DISABLED": "true",
            "OPKILN_CACHE_DIR": str(self.store),
            "OPKILN_IDLE_TIMEOUT": "60",
            "XDG_CONFIG_HOME": str(self.folder / "config"),
            "XDG_DATA_HOME": str(self.folder / "data"),
            "XDG_STATE_HOME": str(self.folder / "state"),
            **variables,
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), "utf-8")
        return path

    def start(self, *command, cwd=None, **variables):
        merged = {**self.env, **variables}
        return subprocess.Popen(
            [str(word) for word in command],
            env={name: str(value) for name, value in merged.items() if value is not None},
            cwd=cwd or self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    def run(self, *command, status=0, **options):
        """Runs a program to its end, and checks its exit status unless `status` is None."""
        process = self.start(*command, **options)
        stdout, stderr = process.communicate()
        assert status in (None, process.returncode), f"{process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def start_python(self, code, **options):
        return self.start(sys.executable, "-c", textwrap.dedent(code), **options)

    def python(self, code, **options):
        return self.run(sys.executable, "-c", textwrap.dedent(code), **options)

    def opkiln(self, *arguments, **options):
        return self.run(COMMAND, *arguments, **options)

    def report(self, *arguments, **options):
        return json.loads(self.opkiln(*arguments, "--json", **options).stdout)

    def stats(self):
        return self.report("stats")

    def stop(self):
        self.opkiln("daemon", "stop", status=None)
