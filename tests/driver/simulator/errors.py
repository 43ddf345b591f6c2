"""The driver's result codes."""

import enum


class Result(enum.IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_PTX = 218
    UNSUPPORTED_PTX_VERSION = 222
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_IMPLICIT = 906
    INVALID_CLUSTER_SIZE = 912
    UNKNOWN = 999


class DriverError(Exception):
    """Ends a call with `result`. cuGetErrorString then gives the reason."""

    def __init__(self, result, reason):
        super().__init__(reason)
        self.result = result


def require(condition, result, reason):
    if not condition:
        raise DriverError(result, reason)
