"""Short trainings under the real DeepSpeed and ColossalAI, whose losses must be torch's."""

import os

import pytest
from support import carried

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """tests/gpu/run brings the frameworks along."""
    brought = os.environ.get("CARRIED_FRAMEWORKS")
    return brought or carried.gather_frameworks(tmp_path_factory.mktemp("frameworks"))


@pytest.mark.parametrize("arguments", carried.ZERO_CASES)
def test_zero(shared_node, site, tmp_path, arguments):
    carried.train(shared_node, site, tmp_path, "zero.py", *arguments.split())


@pytest.mark.parametrize("share_on_cpu", [0, 0.5, 1])
def test_gemini_with_hybrid_adam(shared_node, site, tmp_path, share_on_cpu):
    carried.train(shared_node, site, tmp_path, "gemini.py", share_on_cpu)
