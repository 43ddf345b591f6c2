import pytest
from support.extensions import Project


@pytest.fixture
def project(node):
    return Project(node)
