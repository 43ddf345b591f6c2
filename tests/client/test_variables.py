"""__device__ and __constant__ variables, which all of an op's kernels share."""

import itertools

import numpy as np
import opkiln
import pytest
from support import toolchains
from support.devices import SimulatedGpu
from support.driver import KEEPING_PTX, environment, read_calls

COUNTING = """
    // What the kernels have added.
    __device__ int count = 5;
    namespace inner { static __device__ unsigned long long spare[2]; }
    __device__ const int fixed = 1;
    template <int N> __global__ void add(float*) { count += N * fixed; }
    __global__ void report(float* x) { *x = count + inner::spare[0]; }
"""
WEIGHING = """
    __constant__ float weights[2] = {1, 1};
    template <int N> __global__ void weigh(float* x) { *x = N * weights[0] + weights[1]; }
"""
_names = itertools.count()


@pytest.fixture
def load(cuda_device, tmp_path):
    def load_fresh(source):
        path = tmp_path / f"variables{next(_names)}.cu"
        path.write_text(source)
        return opkiln.load_op(path)

    return load_fresh


def test_instantiations_and_plain_kernels_share_a_variable(load, cuda_device):
    op, x = load(COUNTING), cuda_device.zeros(1)
    assert dir(op) == ["add", "count", "inner::spare", "report"]
    assert "What the kernels have added" in op.count.__doc__
    for kernel in ("add<1>", "add<10>", "add< 1 >", "add<100>"):
        op[kernel][1, 1](x)
    op.report[1, 1](x)
    assert cuda_device.read(x) == op.count.get() == 117
    op.count.set(-20)
    op["inner::spare"].set(np.uint64([1000, 7]))
    op["add<2>"][1, 1](x)
    op.report[1, 1](x)
    assert cuda_device.read(x) == 982
    assert np.frombuffer(op["inner::spare"].get(), np.uint64).tolist() == [1000, 7]


def test_a_constant_reaches_kernels_loaded_before_and_after_it_is_set(load, cuda_device):
    op, x = load(WEIGHING), cuda_device.zeros(1)

    def weigh(number):
        op[f"weigh<{number}>"][1, 1](x)
        return cuda_device.read(x)

    assert weigh(2) == 3
    op.weights.set(np.float32([10, 0.5]))
    assert [weigh(2), weigh(3)] == [20.5, 30.5]
    for wrong, error in [(np.float32([1]), ValueError), (np.float64([1]), TypeError)]:
        with pytest.raises(error, match=r"weights.set\(\) argument 'value' must have"):
            op.weights.set(wrong)
    with pytest.raises(TypeError, match="weights is a variable"):
        op.weights[1, 1]()
    assert weigh(3) == 30.5


def test_each_gpu_has_its_own(driver):
    op = opkiln.load_op("per_gpu.cu", source=COUNTING)
    op.count.set(9, gpu=1)
    with driver.current(1):
        assert [op.count.get(gpu=0), op.count.get()] == [5, 9]


def test_variables_that_cannot_move_are_refused_by_name(driver, tmp_path):
    (tmp_path / "pinned.cu").write_text(COUNTING)
    op, gpu = opkiln.load_op(tmp_path / "pinned.cu"), SimulatedGpu(driver)
    x = gpu.zeros(1)
    with driver.recording() as calls:
        op["add<1>"][0, 1](x)
    op["inner::spare"].set(np.uint64([0, calls.named("cuModuleGetGlobal_v2")[0]["address"]]))
    with pytest.raises(opkiln.Error, match=r"add<2> now.*inner::spare holds the address"):
        op["add<2>"][1, 1](x)
    assert op.count.get() == 5


def test_a_variable_stays_where_a_graph_or_a_tensor_may_point_at_it(driver, tmp_path):
    exporting = "__global__ void export_it(unsigned long long* x) { *x = (size_t)&count; }"
    for name, more in [("graph", ""), ("address", exporting)]:
        (tmp_path / f"{name}.cu").write_text(f"// {name}\n{COUNTING}{more}")
    op, stream = opkiln.load_op(tmp_path / "graph.cu"), driver.stream()
    op["add<10>"][0, 1](None), op["add<1>"][1, 1](None)
    with driver.current(0), driver.capturing(stream) as replay:
        op["add<1>"][1, 1, 0, stream](None)
    with pytest.raises(opkiln.Error, match=r"add<2> now.*a CUDA graph uses them"):
        op["add<2>"][1, 1](None)
    replay(), op["add<10>"][1, 1](None)
    assert op.count.get() == 17

    op, x = opkiln.load_op(tmp_path / "address.cu"), SimulatedGpu(driver).zeros(1, "uint64")
    op.export_it[0, 1](x), op["add<1>"][0, 1](None), op.export_it[1, 1](x)
    with pytest.raises(opkiln.Error, match=r"add<2> now.*export_it may have written the address"):
        op["add<2>"][1, 1](None)


@pytest.mark.parametrize(
    "store", ["x[0] = (size_t)&count, x[1] = (size_t)&count >> 32", "*(int**)x = &count"]
)
def test_a_variable_stays_where_a_narrow_tensor_may_hold_its_address(driver, tmp_path, store):
    (tmp_path / "narrow.cu").write_text(f"{COUNTING}__global__ void hide(int* x) {{ {store}; }}")
    op, x = opkiln.load_op(tmp_path / "narrow.cu"), SimulatedGpu(driver).zeros(2, "int32")
    assert dir(op) == ["add", "count", "hide", "inner::spare", "report"]
    op.hide[1, 1](x)
    with pytest.raises(opkiln.Error, match=r"add<2> now.*hide may have written the address"):
        op["add<2>"][1, 1](None)


ADDING = "template <int N> __global__ void add(int* x) { *x = atomicAdd(&counter(), N); }"
UNNAMED = {
    "static": "__device__ int& counter() { static int n = 5; return n; }",
    "in a macro": "#define KEPT static\n__device__ int& counter() { KEPT int n(5); return n; }",
    "in a method": "struct S { __device__ int& get() { static int n = 5; return n; } };"
    "__device__ int& counter() { return S().get(); }",
    "deduced": "__device__ auto& counter() { static int n = 5; return n; }",
    "template": "template <class T> __device__ T n = 5;"
    "__device__ int& counter() { return n<int>; }",
}
NO_STATE = """
    static __device__ int twice(int x) { static const int two[] = {2, 2}; return x * two[x & 1]; }
    struct Sizes { static constexpr int size = 4; static __device__ int get() { return size; } };
    template <class T> static __device__ T same(T x) { static constexpr int k = 1; return x * k; }
    template <int N> __global__ void add(int* x) { static __shared__ int s; *x = s = twice(N); }
"""


@pytest.mark.parametrize("kind", [*UNNAMED, None])
def test_only_writable_statics_and_variable_templates_need_one_image(node, kind):
    path = node.write("k.cu", f"{UNNAMED[kind]}\n{ADDING}" if kind else NO_STATE)
    node.opkiln("prewarm", path, "--arch", "9.0", "--kernel", "add<{1,10}>")
    assert sum("add<" in row["variant"] for row in node.report("ls")) == (1 if kind else 2)


def test_an_unnamed_variable_stays_where_a_graph_uses_it(driver):
    op = opkiln.load_op("captured.cu", source=f"{UNNAMED['static']}\n{ADDING}")
    x, stream = SimulatedGpu(driver).zeros(1, "int32"), driver.stream()
    with driver.current(0), driver.capturing(stream):
        op["add<1>"][1, 1, 0, stream](x)
    with pytest.raises(opkiln.Error, match=r"add<100> now.*a CUDA graph uses them"):
        op["add<100>"][1, 1](x)


@pytest.mark.parametrize("kind", UNNAMED)
def test_instantiations_share_an_unnamed_variable(load, cuda_device, kind):
    op, x = load(f"{UNNAMED[kind]}\n{ADDING}"), cuda_device.zeros(1, "int32")
    for number in (1, 10, 1, 100):
        op[f"add<{number}>"][1, 1](x)
    assert cuda_device.read(x) == 17


def test_a_variable_with_a_constructor(load):
    op = load("""
        struct Pair { float a, b; __host__ __device__ Pair() {} };
        __constant__ Pair pairs[2];
        __global__ void first(float* x) { *x = pairs[0].a; }
    """)
    op.pairs.set(np.float32([1, 2, 3, 4]))
    assert op.pairs.get() == np.float32([1, 2, 3, 4]).tobytes()


@pytest.mark.parametrize("compiler", ["NVRTC", "NVCC"])
def test_prewarm_builds_one_image_that_serves_any_order(node, compiler):
    path = node.write("k.cu", COUNTING)
    node.env.update(KEEPING_PTX)
    chosen = toolchains.nvcc() if compiler == "NVCC" else toolchains.nvrtc("13.0")
    node.opkiln(
        "prewarm",
        path,
        "--arch",
        "9.0",
        "--kernel",
        "add<{1..3}>",
        **{f"OPKILN_{compiler}": chosen},
    )
    code = f"""
        import opkiln
        op = opkiln.load_op({str(path)!r})
        for number in (3, 1, 2):
            op[f"add<{{number}}>"][1, 1](None)
        print(op.count.get(), len(op["inner::spare"].get()))
    """
    gpu = environment(log=node.folder / "calls")
    assert node.python(code, OPKILN_NO_COMPILE=1, **gpu).stdout == "11 16\n"
    assert len(read_calls(node.folder / "calls").named("cuModuleLoadData")) == 1
