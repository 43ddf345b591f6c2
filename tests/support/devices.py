"""Runs one set of kernel tests on the CPU and on a GPU, which is the real one or the simulator.

    def test_scale(device):
        values = rounded(np.linspace(0, 1, 1000), "bfloat16")
        x = device.tensor(values, "bfloat16", offset=1)
        opkiln.load_op("fused_optim").scale(...)
        assert_close(device.read(x), 2 * values, "bfloat16")

`device` runs a test on both, and `cuda_device` on the GPU. `-m gpu` and `-m "not gpu"` select among
them, and `device.name` is "cpu", "simulator" or "gpu".
"""

import numpy as np
import pytest

from support import dlpack
from support.driver import has_real_driver, open_driver, torch_is_simulated
from support.numerics import assert_close, decode, encode, rounded, storage_type

__all__ = ["assert_close", "cuda_device", "device", "driver", "place", "rounded"]

# NaN in every float format.
POISON = 0xFF


def _contiguous_strides(shape):
    return tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape)))


def _view(raw, dtype, shape, strides, offset):
    items = raw.view(storage_type(dtype))[offset:]
    return np.lib.stride_tricks.as_strided(items, shape, [s * items.itemsize for s in strides])


class Device:
    """Makes tensors from NumPy values and reads them back. Dtypes are named as in torch."""

    def tensor(self, values, dtype="float32", *, offset=0, strides=None):
        """Rounds `values` to `dtype`, and puts them `offset` elements after a 256-byte boundary.

        `strides` count elements; what lies between the elements is NaN.
        """
        stored = encode(values, dtype)
        shape = stored.shape
        strides = _contiguous_strides(shape) if strides is None else tuple(strides)
        span = 1 + sum((n - 1) * s for n, s in zip(shape, strides)) if stored.size else 0
        raw = np.full((offset + span) * stored.itemsize, POISON, np.uint8)
        _view(raw, dtype, shape, strides, offset)[...] = stored
        return self._wrap(raw, dtype, shape, strides, offset)

    def empty(self, shape, dtype="float32", **layout):
        """An output, full of NaN or -1, so that an element left unwritten shows."""
        return self.tensor(np.full(shape, np.nan if "float" in dtype else -1), dtype, **layout)

    def zeros(self, shape, dtype="float32", **layout):
        return self.tensor(np.zeros(shape), dtype, **layout)

    def read(self, tensor):
        """A float64 copy, once all queued work has finished."""
        raw = np.frombuffer(tensor.memory.read(), np.uint8)
        view = _view(raw, tensor.dtype, tensor.shape, tensor.strides, tensor.offset)
        return decode(view, tensor.dtype)


class _HostMemory:
    """Bytes between two margins, which `read` requires to be untouched."""

    MARGIN = 256

    def __init__(self, raw):
        self._whole = np.full(raw.size + 3 * self.MARGIN, POISON - 1, np.uint8)
        self._start = self.MARGIN + -self._whole.ctypes.data % self.MARGIN
        self._end = self._start + raw.size
        self._whole[self._start : self._end] = raw
        self.address = self._whole.ctypes.data + self._start

    def read(self):
        before, inside, after = np.split(self._whole, [self._start, self._end])
        assert (before == POISON - 1).all(), "something wrote before the tensor's start"
        assert (after == POISON - 1).all(), "something wrote past the tensor's end"
        return inside


class Cpu(Device):
    name, is_cuda = "cpu", False

    def _wrap(self, raw, *layout):
        return dlpack.Tensor(_HostMemory(raw), (dlpack.CPU, 0), *layout)


class SimulatedGpu(Device):
    """Its tensors need no torch. They name `stream` as their library's, as CuPy's do."""

    name, is_cuda = "simulator", True

    def __init__(self, driver, index=0, stream=dlpack.LEGACY_STREAM):
        self.driver, self.index, self.stream = driver, index, stream

    def _wrap(self, raw, *layout):
        memory = self.driver.upload(raw.tobytes(), self.index)
        return dlpack.Tensor(memory, (dlpack.CUDA, self.index), *layout, stream=self.stream)


class TorchGpu(Device):
    is_cuda = True

    def __init__(self):
        self.name = "gpu" if has_real_driver() else "simulator"

    def _wrap(self, raw, dtype, shape, strides, offset):
        import torch

        items = torch.empty(raw.size, dtype=torch.uint8, device="cuda")
        items.copy_(torch.from_numpy(raw))
        return items.view(getattr(torch, dtype)).as_strided(shape, strides, offset)

    def read(self, tensor):
        return tensor.double().cpu().numpy()


def _require_simulator():
    if has_real_driver():
        pytest.skip("the simulator would hide this machine's real driver")
    return open_driver()


def require_torch_gpu():
    if not (has_real_driver() or torch_is_simulated()):
        pytest.skip("torch sees no GPU; start pytest with tests/simulator/run")
    import torch

    if not torch.cuda.is_available():
        assert has_real_driver(), "torch does not see the simulator"
        pytest.skip("torch cannot use this machine's driver")


def require_hardware(reason):
    if not has_real_driver():
        pytest.skip(f"needs a real GPU: {reason}")


def open_device(name):
    if name == "cpu":
        return Cpu()
    if has_real_driver() or torch_is_simulated():
        require_torch_gpu()
        return TorchGpu()
    return SimulatedGpu(open_driver())


_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", _CUDA])
def device(request):
    return open_device(request.param)


@pytest.fixture(params=[_CUDA])
def cuda_device(request):
    return open_device(request.param)


@pytest.fixture(params=["cpu", _CUDA])
def place(request):
    """The name of a torch device, for tests that need torch's own tensors."""
    if request.param == "cuda":
        require_torch_gpu()
    return request.param


@pytest.fixture
def driver():
    """The simulator in this process, with GPUs 9.0 and 8.6."""
    return _require_simulator()
