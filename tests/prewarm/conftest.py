import pytest
from prewarm.ops import write_op
from prewarm.slurm import Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    slurm = Cluster(tmp_path_factory.mktemp("slurm"))
    yield slurm
    slurm.stop()


@pytest.fixture
def op(node):
    return write_op(node)


@pytest.fixture
def team(node):
    """The settings of a machine that publishes to a shared folder."""
    node.opkiln("keygen", "team")
    (node.folder / "shared").mkdir()
    return {
        "OPKILN_REMOTE": (node.folder / "shared").as_uri(),
        "OPKILN_SIGNING_KEY": node.folder / "team.key",
    }
