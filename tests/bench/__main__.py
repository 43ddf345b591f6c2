"""Runs each bench_NAME.py beside this file, or the named ones, in a process of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support.node import Node  # noqa: E402


def main():
    known = sorted(path.stem[len("bench_") :] for path in HERE.glob("bench_*.py"))
    names = sys.argv[1:] or known
    if unknown := set(names) - set(known):
        sys.exit(f"no benchmark named {', '.join(unknown)}; there are {', '.join(known)}")
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        search = [str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        node = Node(folder, PYTHONPATH=os.pathsep.join(search))
        for name in names:
            print(f"\n## {name}", flush=True)
            if subprocess.call([sys.executable, HERE / f"bench_{name}.py"], env=node.env):
                failed.append(name)
        node.stop()
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
