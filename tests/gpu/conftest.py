"""Every test in this folder needs a real GPU, and is skipped without one."""

from pathlib import Path

import pytest
from support.devices import has_real_driver


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session", autouse=True)
def real_gpu():
    if not (has_real_driver() and __import__("torch").cuda.is_available()):
        pytest.skip("there is no GPU")
