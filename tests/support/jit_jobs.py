"""Jobs that compile with Triton or Inductor, and the nodes of a team that run them."""

import json
import sys
from pathlib import Path

from support.node import COMMAND

SCRIPTS = Path(__file__).parents[1] / "compilers/scripts"


def private_folders(folder):
    """What a node of its own would have, where Triton and Inductor keep their files."""
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    unset = dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"])
    return {"TMPDIR": folder / "tmp", "TRITON_HOME": folder, **unset}


def start(node, script, *arguments, hooks=True, wrapper=(), **variables):
    front = [COMMAND, "run", "--", *wrapper] if hooks else []
    variables = {**private_folders(node.folder), **variables}
    return node.start(*front, sys.executable, SCRIPTS / script, *arguments, **variables)


def finish(job):
    """What it reported, with its `errors`."""
    printed, errors = job.communicate()
    assert job.returncode == 0, errors
    return {**json.loads(printed.splitlines()[-1]), "errors": errors}


def run(node, script, *arguments, **options):
    return finish(start(node, script, *arguments, **options))


def together(jobs):
    """Lets jobs go on at one moment, which have each printed a line and wait for one."""
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        job.stdin.write("\n")
        job.stdin.flush()
    return [finish(job) for job in jobs]
