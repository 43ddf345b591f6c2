import pytest
from support.devices import open_device


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.extended])])
def device(request):
    """The quick tests launch only one kernel of each family, in test_kernel_families.py."""
    return open_device(request.param)
