"""A DLPack producer for any dtype and device, which NumPy is not."""

import ctypes

CPU, CUDA = 1, 2
LEGACY_STREAM = 1
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}

_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_CAPSULE_NAME = b"dltensor"  # A capsule keeps the pointer, not a copy.


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


class Tensor:
    """A view of `memory`, which has an `address`. The offset and strides count elements.

    Its capsules own nothing, so it must outlive whatever consumes them.
    """

    def __init__(self, memory, device, dtype, shape, strides, offset, stream=None):
        if stream is not None:
            self.__cuda_array_interface__ = {"stream": stream}
        self.memory, self.device, self.dtype = memory, device, dtype
        self.shape, self.strides, self.offset = shape, strides, offset
        family = dtype.rstrip("0123456789")
        size = int(dtype[len(family) :] or 8) // 8
        axes = ctypes.c_int64 * len(shape)
        self._managed = _ManagedTensor(
            memory.address + offset * size,
            *device,
            len(shape),
            _TYPE_CODES[family],
            8 * size,
            1,
            axes(*shape),
            axes(*strides),
        )

    def set_type(self, code, bits):
        self._managed.code, self._managed.bits = code, bits

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **_options):
        return _new_capsule(ctypes.addressof(self._managed), _CAPSULE_NAME, None)
