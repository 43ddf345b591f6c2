"""The .cu files of a link are compiled together, and the library is what it would have been."""

import json
import shutil
import sys

import numpy as np
import pytest
from support import toolchains
from support.driver import SIMULATE
from support.kernel_code import kernel_code

pytestmark = pytest.mark.extended

HEADERS = {
    "torch/include/tensor.h": """
        #pragma once
        namespace at { struct Tensor { float* data; }; inline int rank(long) { return 1; } }
    """,
    "torch/include/more.h": "#pragma once\n#define ONLY_WITH_MORE 5\n",
    "package/guarded.h": """
        #pragma once
        #include <tensor.h>
        inline int next_number() { static int number; return ++number; }
        inline int total = 0;
        static int calls;
        static int count_call() { return ++calls; }
        template <class Op> __global__ void apply(at::Tensor t) {
          float x = t.data[threadIdx.x];
          #pragma unroll
          for (int i = 0; i < ROUNDS; ++i) x = Op()(x);
          t.data[threadIdx.x] = x;
        }
    """,
}
# Everything that each of them names differs, or must not be shared.
SOURCE = """
    #define ROUNDS {number}
    #include "guarded.h"
    #ifdef LEAKED
    #error a macro has leaked
    #endif
    #define LEAKED
    struct Step {{
      __device__ float operator()(float x) const {{
    #if __CUDA_ARCH__ >= 900
        x = __sinf(x);
    #endif
        return x * {number}.5f + __LINE__;
      }}
    }};
    static int pick({parameter}) {{ return sizeof({parameter}); }}
    extern "C" const char* file_{number}() {{ return __FILE__; }}
    extern "C" int value_{number}(float* data) {{
      if (data) apply<Step><<<1, 32>>>(at::Tensor{{data}});
      total += next_number();
      return 10000 * total + 1000 * count_call() + 100 * pick('x') + 10 * __COUNTER__ + at::rank(0);
    }}
"""
CALLS = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
for number in sys.argv[2:]:
    file = getattr(library, f"file_{number}")
    file.restype = ctypes.c_char_p
    print(library[f"value_{number}"](None), file().decode().rpartition("/package/")[2].lstrip("./"))
"""
TARGETS = [f"-gencode=arch=compute_{it},code=sm_{it}" for it in (80, 90)]


class Package:
    def __init__(self, builder):
        self.builder, self.root = builder, builder.folder / "package"
        for name, text in HEADERS.items():
            builder.write(name, text)
        self.flags = [f"-I{builder.folder}/torch/include", "-std=c++17", "-Xcompiler", "-fPIC"]
        self.flags += ["-Xfatbin", "-compress=false", TARGETS[1]]
        self.sources = []

    def add(self, name, text):
        self.sources.append(self.builder.write(f"package/{name}.cu", text).name)

    def add_numbered(self, *numbers, more=""):
        for number in numbers:
            parameter = ["char", "short", "int", "long"][number % 4]
            self.add(f"k{number}", SOURCE.format(number=number, parameter=parameter) + more)

    def build(self, jobs=None, status=0):
        """With `jobs` there are placeholders. Returns the library."""
        folder = self.builder.folder / "placeholders"
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "watched").mkdir(parents=True)
        journal = self.builder.write("journal", "")
        variables = {"_OPKILN_JOURNAL": journal, "_OPKILN_PACKAGE_ROOT": self.root}
        variables.update(_OPKILN_PACKAGE="sample", _OPKILN_PLACEHOLDERS=folder, MAX_JOBS=str(jobs))
        run = self.builder.cc if jobs else self.builder.run
        options = {"cwd": self.root, **(variables if jobs else {})}
        for source in self.sources:
            run(toolchains.nvcc(), *self.flags, "-c", source, "-o", f"{source}.o", **options)
        library = self.builder.folder / f"lib{jobs}.so"
        runtime = next(toolchains.nvcc().parents[1].rglob("libcudart_static.a"))
        link = ["g++", "-shared", "-Wl,-z,defs", *(f"{it}.o" for it in self.sources), runtime]
        self.said = run(*link, "-o", library, status=status, **options).stderr
        for source in self.sources:
            (self.root / f"{source}.o").unlink()
        self.events = [json.loads(line) for line in journal.read_text().splitlines()]
        return library

    def groups(self):
        groups, latest = {}, {it["done"].split("/")[-1]: it for it in self.events if "done" in it}
        for event in latest.values():
            if "merged into" in event:
                groups.setdefault(event["merged into"], []).append(event["done"].split("/")[-1])
        return sorted(" ".join(group).replace(".cu", "") for group in groups.values())

    def compiled(self):
        return sorted(it["done"].split("/")[-1] for it in self.events if it.get("hit") is False)

    def apart(self):
        return {it["apart"]: it["because"] for it in self.events if "apart" in it}

    def results(self, library, *numbers):
        return self.builder.run(sys.executable, "-c", CALLS, library, *numbers).stdout


@pytest.fixture
def package(builder):
    return Package(builder)


def test_kernels_and_results_are_those_of_a_plain_build(package):
    package.flags.append(TARGETS[0])
    package.add_numbered(1, 2, 3, 4)
    plain, merged = package.build(), package.build(jobs=2)
    assert package.groups() == ["k1 k2", "k3 k4"], package.apart()
    codes = kernel_code(plain)
    assert sum(map(len, codes.values())) == 8 and kernel_code(merged) == codes
    assert package.results(merged, 1, 2, 3, 4, 1) == package.results(plain, 1, 2, 3, 4, 1)

    # With other cores and in another folder, the same groups are found.
    package.root = package.root.rename(package.root.with_name("moved"))
    package.build(jobs=8)
    assert package.groups() == ["k1 k2", "k3 k4"] and package.compiled() == []
    with (package.root / "k4.cu").open("a") as source:
        source.write("int added;\n")
    package.build(jobs=1)
    assert package.compiled() == ["k3.cu", "k4.cu"]


def test_files_that_would_change_are_compiled_apart(package):
    package.add_numbered(1, 2)
    package.add_numbered(3, more="static int start = total += 7;")
    package.add_numbered(4, more="int four() { int ONLY_WITH_MORE = 4; return ONLY_WITH_MORE; }")
    package.add("more", "#include <more.h>\nint five() { return ONLY_WITH_MORE; }")
    library = package.build(jobs=1)
    assert package.groups() == ["k1 k2 more"]
    assert "static initialiser" in package.apart()["./k3.cu"]
    assert "make a macro of ONLY_WITH_MORE" in package.apart()["./k4.cu"]
    assert package.results(library, 1, 3).split() == ["81201", "k1.cu", "101801", "k3.cu"]


def test_an_error_is_that_of_the_file_alone_and_the_rest_is_kept(package):
    package.add_numbered(1, 2)
    package.add_numbered(3, more="int three() { return undeclared; }")
    package.build(jobs=1, status=2)
    assert 'k3.cu(23): error: identifier "undeclared" is undefined' in package.said
    assert "_more.cu" not in package.said and package.groups() == ["k1 k2"]
    package.sources.pop()
    package.add_numbered(3)
    package.build(jobs=1)
    assert package.compiled() == ["k3.cu"]


def test_a_kernel_that_another_file_launches_keeps_its_name(package):
    package.add("first", "#include <tensor.h>\n__global__ void fill(int* x) { *x = 1; }")
    package.add("second", "#include <tensor.h>\n__global__ void fill(long* x) { *x = 2; }")
    launch = "__global__ void fill(long*);\nvoid start() { fill<<<1, 1>>>(nullptr); }"
    package.add("third", f"#include <tensor.h>\n{launch}")
    assert set(kernel_code(package.build(jobs=1))) == {"fill(int*)", "fill(long*)"}


# Without -O the linker has one of them to choose, while each kernel keeps its own.
TWO_MEANINGS = """
    #include <tensor.h>
    struct Value {{ static constexpr int is = {0}; }};
    template <class T> __host__ __device__ int get() {{ return T::is; }}
    __global__ void store_{1}(int* x) {{ *x = get<Value>(); }}
    extern "C" int value_{1}() {{ return {2}; }}
    extern "C" const char* file_{1}() {{ return ""; }}
"""


def test_only_a_file_whose_function_the_linker_would_replace_is_compiled_apart(package):
    for number, (value, result) in enumerate([(1, "get<Value>()"), (2, "get<Value>()"), (3, "0")]):
        package.add(f"k{number}", TWO_MEANINGS.format(value, number, result))
    plain, merged = package.build(), package.build(jobs=1)
    assert package.results(merged, 0, 1, 2) == package.results(plain, 0, 1, 2)
    assert kernel_code(merged) == kernel_code(plain) and package.groups() == ["k0 k2"]
    assert list(package.apart()) == ["./k1.cu"] and "get<Value>()" in package.apart()["./k1.cu"]


def test_a_merged_file_does_not_overtake_an_earlier_definition(package):
    package.add("k0", "#include <tensor.h>\nvoid first() {}")
    package.add("k1", TWO_MEANINGS.format(1, 1, "get<Value>()") + "static int start = value_1();")
    package.add("k2", TWO_MEANINGS.format(2, 2, "get<Value>()"))
    assert package.results(package.build(jobs=1), 1).split() == ["1"]
    assert "may define int get<Value>() otherwise" in package.apart()["./k2.cu"]


RUNS = """
    extern "C" int run_{number}(float* values) {{
      float* copy;
      cudaMalloc(&copy, 128);
      cudaMemcpy(copy, values, 128, cudaMemcpyHostToDevice);
      apply<Step><<<1, 32>>>(at::Tensor{{copy}});
      return cudaMemcpy(values, copy, 128, cudaMemcpyDeviceToHost);
    }}
"""
RUN_ALL = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
for number in sys.argv[2:]:
    values = (ctypes.c_float * 32)(*range(32))
    assert library[f"run_{number}"](values) == 0
    print(*values)
"""


def test_a_merged_library_computes_on_the_simulator(package):
    package.flags[-1] = "-gencode=arch=compute_80,code=compute_80"  # It runs the PTX.
    for number in (2, 3):
        package.add_numbered(number, more=RUNS.format(number=number))
    library = package.build(jobs=1)
    assert package.groups() == ["k2 k3"]
    printed = package.builder.run(SIMULATE, sys.executable, "-c", RUN_ALL, library, 2, 3).stdout
    for number, line in zip((2, 3), printed.splitlines(), strict=True):
        expected = np.arange(32.0)
        for _ in range(number):
            expected = expected * (number + 0.5) + 13  # That is its line.
        np.testing.assert_allclose(np.array(line.split(), float), expected, rtol=1e-6)
