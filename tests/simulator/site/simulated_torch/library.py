"""The simulator's functions, and its memory as CPU tensors."""

import ctypes
import traceback

import torch

CPU = torch.device("cpu")

_simulator = ctypes.CDLL("libcuda.so.1")
_simulator.simulatorHostViewOffset.restype = ctypes.c_uint64
_simulator.simulatorWatchTorchAllocator.restype = ctypes.c_bool
_simulator.cudaGetErrorString.restype = ctypes.c_char_p
_HOST_VIEW_OFFSET = _simulator.simulatorHostViewOffset()
_Replay = ctypes.CFUNCTYPE(ctypes.c_bool)
_replays = []


def watch_allocator():
    assert _simulator.simulatorWatchTorchAllocator(), "this torch hides its allocator"


def _check(code):
    if code:
        _simulator.cudaGetLastError()
        raise RuntimeError(f"CUDA error: {_simulator.cudaGetErrorString(code).decode()}")


def _current_stream():
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))


def sleep():
    torch.cuda.init()
    _check(_simulator.simulatorSleep(_current_stream()))


def _dense_parts(tensor):
    return (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)


def sparse_like(tensor, convert):
    options = {"is_coalesced": tensor.is_coalesced(), "check_invariants": False}
    return torch.sparse_coo_tensor(*map(convert, _dense_parts(tensor)), tensor.shape, **options)


def host_view(tensor):
    """It does not keep the memory alive. A sparse tensor is copied."""
    if tensor.is_sparse:
        return sparse_like(tensor, lambda part: host_view(part).clone())
    storage = tensor.untyped_storage()
    address, size = storage.data_ptr() + _HOST_VIEW_OFFSET, storage.nbytes()
    raw = torch._C._construct_storage_from_data_pointer(address, CPU, size)
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    view.set_(raw, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        torch._C._set_conj(view, True)
    if tensor.is_neg():
        torch._C._set_neg(view, True)
    return view


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _as_callback(action):
    def replay():
        try:
            with torch.inference_mode(), torch._C.DisableTorchFunction():
                action()
        except Exception:
            traceback.print_exc()
            return False
        return True

    _replays.append(_Replay(replay))
    return _replays[-1]


def enqueue(name, read, written, replay=None):
    """Puts an operator in the current stream's order. During a capture, `replay` computes it."""
    ranges = [
        number
        for is_written, tensors in enumerate((read, written))
        for tensor in tensors
        for part in _dense_parts(tensor)
        if part.is_cuda and part.numel()
        for number in (*_extent(part), is_written)
    ]
    words = (ctypes.c_uint64 * len(ranges))(*ranges)
    callback = replay and _as_callback(replay)
    _check(
        _simulator.simulatorOperator(_current_stream(), name.encode(), words, len(words), callback)
    )
