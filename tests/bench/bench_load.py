"""From load to result, cold and warm, against DeepSpeed's builder and torch's cpp_extension.

Every load is in a new process, and imports are outside the timed part on both sides.
"""

import itertools
import os
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from harness import duration, interleave, report
from peers import deepspeed_environment
from support.node import COMMAND, Node, wait_until

COLD_ROUNDS = 3
# torch uses ccache wherever it is installed, and then no build would be cold twice.
os.environ["CCACHE_DISABLE"] = "1"

# A process's peak starts at its parent's size, so a small one stands between us and it.
PEAK_MIB = """
    import resource, subprocess, sys
    subprocess.run(sys.argv[1:], check=True, capture_output=True)
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)
"""

OUR_STEP = """
    import numpy, opkiln, time
    p, g, m, v = (numpy.ones(1024, "float32") for _ in range(4))
    start = time.perf_counter()
    opkiln.load_op("cpu_adam").step(p, g, m, v, step=1)
    print(time.perf_counter() - start)
"""
DEEPSPEED_STEP = """
    import time, torch
    from deepspeed.ops.op_builder import CPUAdamBuilder
    p, g, m, v = (torch.ones(1024) for _ in range(4))
    start = time.perf_counter()
    op = CPUAdamBuilder().load(verbose=False)
    op.create_adam(0, 1e-3, 0.9, 0.999, 1e-8, 0, True, False)
    op.adam_update(0, 1, 1e-3, 0.9, 0.999, 1e-8, 0, True, p, g, m, v)
    print(time.perf_counter() - start)
"""
OUR_LOAD = """
    import opkiln, time
    start = time.perf_counter()
    opkiln.load_op({!r})
    print(time.perf_counter() - start)
"""

OUR_SOURCE = (
    'extern "C" void scale(float* x, long n) {{ for (long i = 0; i < n; ++i) x[i] *= {}; }}'
)
TORCH_SOURCE = """
    #include <torch/extension.h>
    void scale(torch::Tensor t, long n) {{
      float* x = t.data_ptr<float>();
      for (long i = 0; i < n; ++i) x[i] *= {};
    }}
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("scale", &scale); }}
"""
OUR_SCALE = """
    import numpy, opkiln, time
    x = numpy.ones(8, "float32")
    start = time.perf_counter()
    opkiln.load_op("ours.cpp").scale(x, 8)
    print(time.perf_counter() - start)
"""
TORCH_SCALE = """
    import time, torch.utils.cpp_extension
    x = torch.ones(8)
    start = time.perf_counter()
    torch.utils.cpp_extension.load("theirs", ["theirs.cpp"]).scale(x, 8)
    print(time.perf_counter() - start)
"""


def seconds(node, code, **variables):
    return float(node.python(code, **variables).stdout.split()[-1])


def cold_ours():
    with tempfile.TemporaryDirectory() as folder:
        node = Node(folder)
        taken = seconds(node, OUR_STEP)
        node.stop()
    return taken


def cold_deepspeed():
    with tempfile.TemporaryDirectory() as folder:
        return seconds(Node(folder), DEEPSPEED_STEP, **deepspeed_environment(folder))


def cold_deepspeed_served():
    with tempfile.TemporaryDirectory() as folder:
        node = Node(folder, **deepspeed_environment(folder))
        command = sys.executable, "-c", textwrap.dedent(DEEPSPEED_STEP)
        taken = float(node.opkiln("run", "--", *command).stdout.split()[-1])
        node.stop()
    return taken


def show_cold_memory(node):
    """The daemon's figure covers the workers that it waited for."""
    measure = [sys.executable, "-c", textwrap.dedent(PEAK_MIB)]
    daemon = node.start(*measure, COMMAND, "daemon", "run")
    wait_until(lambda: node.opkiln("daemon", "status", status=None).returncode == 0)
    client = int(node.run(*measure, sys.executable, "-c", textwrap.dedent(OUR_STEP)).stdout)
    node.stop()
    peak = int(daemon.communicate()[0])
    print(f"cold peak memory: client {client} MiB, daemon or worker {peak} MiB (target 300)")


def show_edits(node):
    factors = itertools.count(2)

    def edit_then(name, source, code):
        node.write(name, source.format(next(factors)))
        return seconds(node, code)

    contenders = {
        "ours": lambda: edit_then("ours.cpp", OUR_SOURCE, OUR_SCALE),
        "torch": lambda: edit_then("theirs.cpp", TORCH_SOURCE, TORCH_SCALE),
    }
    contenders["ours"]()
    taken = interleave(contenders, COLD_ROUNDS, warmup=0)
    report("edit to result, header-free op", taken["ours"], "cpp_extension", taken["torch"], 200)


def show_warm_loads(node):
    contenders = {
        "ours": lambda: seconds(node, OUR_LOAD.format("cpu_adam")),
        "torch": lambda: seconds(node, TORCH_SCALE),
    }
    taken = interleave(contenders, 9)
    report("warm cpu_adam", taken["ours"], "cpp_extension", taken["torch"], 15)


def show_headers(node):
    contenders = {}
    for count in (0, 300, 3000):
        for index in range(count):
            node.write(
                f"h{count}/inc/h{index}.h",
                f"constexpr int k{index} = {index};\n" + "// text\n" * 100,
            )
        includes = "".join(f'#include "inc/h{index}.h"\n' for index in range(count))
        source = node.write(f"h{count}/op.cpp", includes + OUR_SOURCE.format(2))
        contenders[count] = lambda source=source: seconds(node, OUR_LOAD.format(str(source)))
    time.sleep(0.2)
    taken = interleave(contenders, 25)
    for count in (300, 3000):
        each = (taken[count] - taken[0]) / count
        more = f"{duration(each)} more for each (target 5 us)"
        print(f"warm op with {count} headers: {duration(taken[count])}, {more}")


def show_awkward_ops(node):
    small = node.write("small.cpp", OUR_SOURCE.format(2))
    table = 'extern "C" int at(int i) {{ static char table[{} << 20] = {{1}}; return table[i]++; }}'
    large = node.write("large.cpp", table.format(200))
    wrapped = node.write("wrapped.cpp", "#include <vector>\n" + OUR_SOURCE.format(2))
    contenders = {
        "small": lambda: seconds(node, OUR_LOAD.format(str(small))),
        "a 200 MB library": lambda: seconds(node, OUR_LOAD.format(str(large))),
        "CXX='ccache g++'": lambda: seconds(node, OUR_LOAD.format(str(wrapped)), CXX="ccache g++"),
    }
    taken = interleave(contenders, 15, warmup=2)
    for case in list(contenders)[1:]:
        report(f"warm, {case}", taken[case], "a small op", taken["small"], 1 / 3)

    load = OUR_LOAD.format(str(node.write("medium.cpp", table.format(30))))
    seconds(node, load)
    peaks = []
    for ranks in (1, 16):
        node.stop()
        for rank in [node.start_python(load) for _ in range(ranks)]:
            rank.communicate()
        status = Path(f"/proc/{node.report('daemon', 'status')['pid']}/status").read_text()
        peaks.append(int(status.partition("VmHWM:")[2].split()[0]) >> 10)
    print(f"the daemon's peak for a 30 MB op: {peaks[0]} MiB for one rank, {peaks[1]} MiB for 16")


def main():
    cold = {"ours": cold_ours, "served": cold_deepspeed_served, "theirs": cold_deepspeed}
    taken = interleave(cold, COLD_ROUNDS, warmup=0)
    report(
        "cold CPUAdamBuilder under opkiln run", taken["served"], "DeepSpeed", taken["theirs"], 100
    )
    report("cold cpu_adam and first step", taken["ours"], "DeepSpeed", taken["theirs"], 100)
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        node = Node(folder, TORCH_EXTENSIONS_DIR=folder, PATH=path, OPKILN_IDLE_TIMEOUT="600")
        show_cold_memory(node)
        show_edits(node)
        show_warm_loads(node)
        show_headers(node)
        show_awkward_ops(node)
        node.stop()


if __name__ == "__main__":
    main()
