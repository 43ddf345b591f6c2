"""Every test in this folder needs a torch that sees a GPU, real or simulated."""

from pathlib import Path

import pytest
from support.devices import require_torch_gpu


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session", autouse=True)
def torch_gpu():
    require_torch_gpu()
