import os
import shutil
import sys
from pathlib import Path

import opkiln
import pytest
from support import toolchains
from support.driver import TESTS

SEARCHED = ["CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "NVCC_CCBIN", "CXX"]


@pytest.fixture(scope="session")
def bare_nvrtc(tmp_path_factory):
    """Copies an NVRTC, with no header, into `folder` or a folder of its own."""

    def copy(version, folder=None):
        source = toolchains.nvrtc(version)
        folder = folder or tmp_path_factory.getbasetemp() / f"bare-{version}" / "lib"
        if not (folder / source.name).exists():
            folder.mkdir(parents=True, exist_ok=True)
            for file in [source, *source.parent.glob("libnvrtc-builtins.so*")]:
                shutil.copy(file, folder)
        return folder / source.name

    return copy


@pytest.fixture
def python_with(node):
    """Runs a Python that has those packages only, and so not torch's NVRTC."""

    def run(packages, *arguments, **options):
        folders = [Path(opkiln.__file__).parents[1], TESTS, *packages]
        variables = {**dict.fromkeys(SEARCHED), **options}
        variables["PYTHONPATH"] = os.pathsep.join(map(str, folders))
        return node.run(sys.executable, "-S", *arguments, **variables)

    return run
