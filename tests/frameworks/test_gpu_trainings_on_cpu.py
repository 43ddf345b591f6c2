"""The trainings of tests/gpu/test_training.py, on a machine with no GPU."""

import pytest
from support import carried

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return carried.gather_frameworks(tmp_path_factory.mktemp("frameworks"))


@pytest.mark.parametrize("arguments", carried.ZERO_CASES)
def test_zero(shared_node, site, tmp_path, arguments):
    carried.train(shared_node, site, tmp_path, "zero.py", *arguments.split())


def test_gemini_with_hybrid_adam(shared_node, site, tmp_path):
    carried.train(shared_node, site, tmp_path, "gemini.py", 1)
