"""Keeps the scripts of tests/gpu/test_training.py, and the file that it carries, working."""

import sys

import pytest
from support import carried

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("carried")
    archive = carried.pack("{}.{}".format(*sys.version_info), folder / "frameworks.tar.xz")
    assert archive.stat().st_size < 24 << 20
    return carried.unpack(archive, folder)


@pytest.mark.parametrize("arguments", carried.ZERO_CASES)
def test_zero(shared_node, site, tmp_path, arguments):
    carried.train(shared_node, site, tmp_path, "zero.py", *arguments.split())


def test_gemini_with_hybrid_adam(shared_node, site, tmp_path):
    carried.train(shared_node, site, tmp_path, "gemini.py", 1)
