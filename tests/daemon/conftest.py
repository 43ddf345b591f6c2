import pytest


@pytest.fixture(params=["auto", "system"])
def compiler(request):
    """The embedded Clang, then $CXX."""
    return request.param
