import pytest
from prewarm.ops import write_op


@pytest.fixture
def op(node):
    return write_op(node)


@pytest.fixture
def team(node):
    """The settings of a machine that publishes to a shared folder."""
    node.opkiln("keygen", "team")
    return {
        "OPKILN_REMOTE": (node.folder / "shared").as_uri(),
        "OPKILN_SIGNING_KEY": node.folder / "team.key",
    }
