"""Handles reach workers that are spawned, and those of earlier releases still open."""

import pickle
import sys
from pathlib import Path

import numpy as np
import opkiln

JOB = """
    import multiprocessing, os
    import opkiln

    def work(op, function):
        return op.value() + function()

    if __name__ == "__main__":
        os.chdir("ops")
        op = opkiln.load_op("./v.cpp", defines={"N": 20}, flags=["-Iinclude"])
        os.chdir("/")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(work, (op, op.value)))
"""


def test_a_spawned_worker_gets_the_op_whatever_its_folder(node):
    node.write("ops/include/one.h", "#define ONE 1")
    node.write("ops/v.cpp", '#include <one.h>\nextern "C" int value() { return N + ONE; }')
    assert node.run(sys.executable, node.write("job.py", JOB)).stdout == "42\n"
    assert node.stats()["compiles"] == 1


def test_a_launch_keeps_its_grid_and_options(driver, tmp_path):
    (tmp_path / "k.cu").write_text("template <int> __global__ void idle() {}")
    launch = opkiln.load_op(tmp_path / "k.cu")["idle<1>"].options(cluster=2)[4, 32]
    with driver.recording() as calls:
        pickle.loads(pickle.dumps(launch))()
    (call,) = calls.named("cuLaunchKernelEx")
    assert [call["grid"], call["block"], call["cluster"]] == [[4, 1, 1], [32, 1, 1], [2, 1, 1]]


def test_a_pickle_of_version_1_opens():
    op, function, launch = pickle.loads(
        (Path(__file__).parent / "fixtures/v1/handles.pickle").read_bytes()
    )
    x = np.ones(1, np.float32)
    function(x)
    op.scale(x)
    assert x == 9 and callable(launch)
