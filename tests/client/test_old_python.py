"""One module serves every Python from 3.8 and every torch from 1.10."""

from pathlib import Path

import opkiln
import pytest
from support.toolchains import packages, python_38

pytestmark = pytest.mark.extended

HERE = Path(__file__).parent
OPTIONS = ["-q", "--noconftest", "-p", "no:cacheprovider"]


def test_a_torch_that_can_only_be_asked_through_methods(shared_node):
    shared_node.python(
        f"""
        import sys, pytest, torch
        del torch.Tensor.__dlpack_c_exchange_api__
        torch.Tensor._cdata = 1
        sys.exit(pytest.main([*{OPTIONS}, {str(HERE / "test_torch_tensors.py")!r}]))
        """
    )


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_python_38_with_torch_110(node):
    python = python_38()
    site = packages("torch-1.10", "--python", python, "torch==1.10.2", "numpy", "pytest")
    files = [HERE / "test_calls.py", HERE / "test_torch_tensors.py"]
    path = f"{site}:{Path(opkiln.__file__).parents[1]}:{HERE.parent}"
    node.run(python, "-m", "pytest", *OPTIONS, *files, PYTHONPATH=path)
    # The other optimizer tests lean on a torch.optim that is newer.
    layer = HERE.parent / "torch_layer"
    names = "Lion and not (scaler or graph) or own_steps or sparse and not bfloat16"
    chosen = ["-m", "not gpu", "-k", names]
    options = [*OPTIONS, "-p", "support.devices", *chosen]
    node.run(python, "-m", "pytest", *options, layer / "test_optimizers.py", PYTHONPATH=path)
    norms = layer / "test_norms_on_any_torch.py"
    node.run(python, "-m", "pytest", *OPTIONS, norms, PYTHONPATH=path)
    node.run(python, HERE.parent / "extensions/on_any_torch.py", PYTHONPATH=path)
