"""The simulator reports the chosen machine, and refuses the images that it would."""

import json

import pytest
from support.driver import DriverError, environment

GPUS = ["7.5", "8.0", "8.6", "9.0", "10.0", "10.3", "12.0"]

LOAD_ON_EACH_GPU = """
    import json
    from support.driver import Driver, DriverError

    driver, results = Driver(), []
    for index in range(driver.get("cuDeviceGetCount")):
        with driver.current(index):
            try:
                module = driver.get("cuModuleLoadData", open("image", "rb").read())
                function = driver.get("cuModuleGetFunction", module, b"_Z7reverseILb0EEvPf5Fault")
                assert driver.get("cuFuncGetAttribute", 1, function) == 256
                results.append("loads")
            except DriverError as error:
                results.append(str(error).partition(":")[0])
    print(json.dumps(results))
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("target", "toolkit", "driver_version", "loads_on", "error"),
    [
        ("sm_80", "11.8", "11.4", "8.0 8.6", "NO_BINARY_FOR_GPU"),
        ("sm_80", "11.8", "13.0", "8.0 8.6", "NO_BINARY_FOR_GPU"),
        ("sm_86", "12.9", "12.0", "8.6", "NO_BINARY_FOR_GPU"),
        ("sm_86", "12.9", "11.8", "", "INVALID_IMAGE"),
        ("sm_90", "13.0", "12.9", "", "INVALID_IMAGE"),
        ("sm_90a", "12.9", "12.9", "9.0", "NO_BINARY_FOR_GPU"),
        ("sm_100a", "12.9", "12.8", "10.0", "NO_BINARY_FOR_GPU"),
        ("sm_100f", "13.0", "13.0", "10.0 10.3", "NO_BINARY_FOR_GPU"),
        ("compute_86", "11.8", "11.8", "8.6 9.0 10.0 10.3 12.0", "INVALID_PTX"),
        ("compute_86", "11.8", "11.7", "", "UNSUPPORTED_PTX_VERSION"),
        ("compute_90a", "12.9", "12.9", "9.0", "INVALID_PTX"),
        ("compute_90a", "12.9", "12.8", "", "UNSUPPORTED_PTX_VERSION"),
    ],
)
def test_which_image_loads(make_node, image, target, toolkit, driver_version, loads_on, error):
    node = make_node(**environment(",".join(GPUS), driver_version))
    (node.folder / "image").write_bytes(image(target, toolkit))
    expected = ["loads" if gpu in loads_on.split() else f"CUDA_ERROR_{error}" for gpu in GPUS]
    assert json.loads(node.python(LOAD_ON_EACH_GPU).stdout) == expected


@pytest.mark.parametrize("junk", [b"not an image", b"\x7fELF" + bytes(60)])
def test_junk_is_no_image(gpu, junk):
    with pytest.raises(DriverError, match="INVALID_IMAGE"):
        gpu.driver.get("cuModuleLoadData", junk)


def test_old_driver_lacks_new_functions(make_node):
    code = """
        import ctypes

        library = ctypes.c_void_p(ctypes.CDLL("libcuda.so.1")._handle)
        print(ctypes.CDLL(None).dlsym(library, b"cuMemAllocAsync") != 0)
    """
    for version, expected in (("11.1", "False\n"), ("11.2", "True\n")):
        assert make_node(**environment("8.0", version)).python(code).stdout == expected


def test_cuda_does_not_survive_fork(make_node):
    result = make_node(**environment()).python("""
        import os
        from support.driver import Driver, DriverError

        driver = Driver()
        if os.fork() == 0:
            try:
                driver.call("cuInit", 0)
            except DriverError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        assert driver.get("cuDeviceGetCount") == 1
    """)
    assert "NOT_INITIALIZED" in result.stdout


@pytest.mark.extended
@pytest.mark.filterwarnings("error:CUDA initialization")
def test_torch_sees_no_gpu(driver):
    import torch

    assert driver.get("cuDeviceGetCount") == 2
    assert not torch.cuda.is_available()
