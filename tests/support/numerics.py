"""Rounding to a dtype, and element-wise comparison with a float64 reference."""

import numpy as np

# The spacing of each dtype's values just above 1.
EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}

# One step of a 16-bit format, and room for a short float32 or float64 calculation.
TOLERANCE = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2e-6, "float64": 1e-13}


def storage_type(dtype):
    """The NumPy type that holds a dtype's bits."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def encode(values, dtype):
    """Rounds to nearest, ties to even, into an array of `storage_type(dtype)`."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype != "bfloat16":
            return np.asarray(values).astype(dtype)
        # Rounding to float32 first would round twice.
        values = np.asarray(values, np.float64)
        step = np.maximum(np.frexp(values)[1], -125) - 8
        nearest = np.ldexp(np.rint(np.ldexp(values, -step)), step)
        return np.asarray(np.asarray(nearest, np.float32).view(np.uint32) >> 16, np.uint16)


def decode(stored, dtype):
    if dtype == "bfloat16":
        stored = np.asarray(stored.astype(np.uint32) << 16, np.uint32).view(np.float32)
    with np.errstate(invalid="ignore"):
        return stored.astype(np.float64)


def rounded(values, dtype):
    """The float64 values that a tensor of that dtype would hold."""
    return decode(encode(values, dtype), dtype)


def assert_close(actual, expected, dtype, *, scale=0.0, rtol=None, what="values"):
    """Requires |actual - expected| <= rtol * (|expected| + scale) of every element.

    `rtol` defaults to the dtype's tolerance, and to 0 for integers. `scale`, a number or an array,
    is the size of the terms that cancel in the result. NaN never passes, on either side, and an
    infinity passes only against itself.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    rtol = TOLERANCE.get(dtype, 0.0) if rtol is None else rtol
    smallest_step = 2.0**-24 if dtype == "float16" else 0.0
    with np.errstate(invalid="ignore"):
        allowed = rtol * (np.abs(expected) + scale) + smallest_step
        error = np.abs(actual - expected)
        wrong = ~((actual == expected) | (np.isfinite(error) & (error <= allowed)))
    if wrong.any():
        first = tuple(int(axis) for axis in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{what}: {wrong.sum()} of {wrong.size} {dtype} elements differ; the first, at {first},"
            f" is {actual[first]:.17g}, not {expected[first]:.17g} within {allowed[first]:.3g}"
        )
