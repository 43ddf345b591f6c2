"""Calls on the real CuPy's arrays keep to its streams."""

import importlib.util
import os
from pathlib import Path

import pytest
from support import toolchains
from support.driver import has_real_driver

LAUNCHER = Path(__file__).parents[1] / "client/ops/launcher"

PROGRAM = f"""
    import ctypes, cupy, opkiln

    op = opkiln.load_op({str(LAUNCHER)!r})
    by_address = opkiln.load_op("address.cu", source='''
        struct Address {{ float* x; }};
        __global__ void twice(Address it) {{ it.x[threadIdx.x] *= 2; }}
    ''')
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.arange(64, dtype="float32")
        y = x + 1
        op.saxpy[1, 64](x, y, 64, 3.0)
        op.add_twelve(y, 64)
        by_address.twice[1, 64](ctypes.c_void_p(y.data.ptr))
        assert (y - 8 * x).tolist() == [26] * 64

        stream.begin_capture()
        op.saxpy[1, 64](x, y, 64, -4.0)
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
        assert y.tolist() == [26] * 64

        # torch's tensor chooses the stream, and CuPy's is ordered before and after it.
        import torch
        ones = torch.ones(64, device="cuda")
        y += 1
        op.saxpy[1, 64](ones, y, 64, 3.0)
        assert (2 * y).tolist() == [60] * 64
"""


@pytest.mark.unsanitized
def test_calls_launches_and_graphs_on_a_side_stream(shared_node, tmp_path):
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if not importlib.util.find_spec("cupy"):
        if has_real_driver():
            pytest.skip("this GPU's machine has no CuPy")
        paths.append(str(toolchains.packages("cupy", "--no-deps", "cupy-cuda13x==14.2.0")))
    shared_node.python(PROGRAM, PYTHONPATH=os.pathsep.join(paths), CUPY_CACHE_DIR=tmp_path)
