import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("scripts")


class User:
    """Runs a file of scripts/ as it is, or under opkiln. All share one store."""

    def __init__(self, node, folder):
        self._node, self._folder = node, folder

    def fails(self, script, *arguments, python=sys.executable, **variables):
        command = python, SCRIPTS / script, *arguments
        return self._node.run(*command, status=1, cwd=self._folder, **variables).stderr

    def succeeds(self, script, *arguments, apex=False, python=sys.executable, **variables):
        command = "run", *["--apex"] * apex, "--", python, SCRIPTS / script, *arguments
        result = self._node.opkiln(*command, cwd=self._folder, **variables)
        assert "opkiln does not recognise" not in result.stderr
        return result.stdout


@pytest.fixture
def user(shared_node, tmp_path):
    return User(shared_node, tmp_path)


@pytest.fixture
def build_binary():
    """Makes an extension module from C, which may need a library that is then removed."""

    def build(path, source="", needs=None):
        path = Path(f"{path}{sysconfig.get_config_var('EXT_SUFFIX')}")
        path.parent.mkdir(parents=True, exist_ok=True)
        compiler = ["clang-19", "-shared", "-fPIC", "-I", sysconfig.get_path("include")]
        libraries = [path.with_name(needs)] if needs else []
        for library in libraries:
            link = [f"-Wl,-soname,{needs}", "-o", library, "-xc", "/dev/null"]
            subprocess.run([*compiler, *link], check=True)
        link = ["-Wl,--no-as-needed", *libraries, "-o", path, "-xc", "-"]
        subprocess.run([*compiler, *link], input=source, text=True, check=True)
        for library in libraries:
            library.unlink()

    return build


@pytest.fixture
def toolkit(node):
    nvcc = node.write("cuda/bin/nvcc", "#!/bin/sh\necho 'Cuda tools, release 11.7, V11.7.99'\n")
    nvcc.chmod(0o755)
    return nvcc.parents[1]
