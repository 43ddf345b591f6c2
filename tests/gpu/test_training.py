"""Short trainings under the real DeepSpeed and ColossalAI, whose losses must be torch's."""

import pytest
from support import carried


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    if not carried.ARCHIVE.exists():
        pytest.skip("run `tests/gpu/run --pack-frameworks` first, on a machine with a network")
    return carried.unpack(carried.ARCHIVE, tmp_path_factory.mktemp("frameworks"))


@pytest.mark.parametrize("arguments", carried.ZERO_CASES)
def test_zero(shared_node, site, tmp_path, arguments):
    carried.train(shared_node, site, tmp_path, "zero.py", *arguments.split())


@pytest.mark.parametrize("share_on_cpu", [0, 0.5, 1])
def test_gemini_with_hybrid_adam(shared_node, site, tmp_path, share_on_cpu):
    carried.train(shared_node, site, tmp_path, "gemini.py", share_on_cpu)
