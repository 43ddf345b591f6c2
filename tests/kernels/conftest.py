import pytest
from support.devices import open_device


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("driver", marks=[pytest.mark.driver, pytest.mark.extended]),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """The test driver takes over a second to build each kernel, so its cases are extended ones.

    The quick tests launch one kernel of each family, in test_kernel_families.py.
    """
    return open_device(request.param)
