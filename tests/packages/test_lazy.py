"""`opkiln install --lazy`, from the install through first calls to the ordinary package."""

import json
import os
import shutil
import signal
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import pytest
from opkiln._packages.library import Library
from support.driver import SIMULATE
from support.lazy_packages import BINDING, LazyInstall, offer, system_cuda
from support.node import wait_until
from support.numerics import assert_close, rounded
from support.pages import follow

SCALE, SHIFT = "src/scale.cu", "src/shift.cu"
BOTH = "print(lib.scale(2), lib.shift(2), lib.count())"
CAUGHT = """
def attempt(function, value):
    try:
        return function(value)
    except RuntimeError as error:
        return error
"""
INTERRUPTED_TWICE = """
import sys
sys.settrace(debugger := lambda *event: None)
try:
    lib.shift(1)
except KeyboardInterrupt:
    print(sys.gettrace() is debugger)
sys.settrace(None)
lib.shift(1)
"""
# The background build's compiles stop at the gate.
GATED_COMPILER = """
case "$OPKILN_LAZY_JOBS $*" in 1*scale.cudafe1.cpp* | 1*shift.cudafe1.cpp*)
  touch {gate}.reached
  while [ -e {gate} ]; do sleep 0.1; done;;
esac
exec g++ "$@"
"""


@pytest.fixture
def make_lazy(make_venv, index):
    made = []

    def make(tool="uv", **options):
        offer(index, **options)
        made.append(LazyInstall(make_venv(tool, cuda=system_cuda())))
        return made[-1]

    yield make
    for each in made:
        each.stop_background()


def gate_idle_compiles(lazy):
    gate = lazy.venv.write("gate", "")
    compiler = lazy.venv.script("gated/g++", GATED_COMPILER.format(gate=gate))
    lazy.venv.env["NVCC_CCBIN"] = str(compiler)
    return gate, gate.with_suffix(".reached")


def test_files_are_built_at_their_first_call_and_an_install_finishes_the_rest(make_lazy, tool):
    lazy = make_lazy(tool)
    venv = lazy.venv
    assert "attn has 2 files left" in lazy.install()
    assert Library(venv.site / "attn/lib.so").targets() >= {"sm_86"}
    assert "attn" not in [it["op"] for it in venv.report("ls") if it["kind"] == "wheel"]
    # Neither the cache, the source nor the job's own flags matter.
    venv.stop()
    shutil.rmtree(venv.store)
    ranks = [lazy.start("print(lib.scale(2))", NVCC_APPEND_FLAGS="-Dscaled=no") for _ in range(3)]
    printed, said = zip(*(rank.communicate() for rank in ranks))
    assert printed == ("6\n",) * 3, said
    assert "".join(said).count(f"opkiln: building {SCALE} of attn for its first call") == 1
    assert lazy.run("print(lib.scale(3))") == ("9", "")

    doctor = " ".join(venv.own("doctor", status=None).stdout.split())
    assert "1 of its 2 deferred files remain" in doctor
    assert "background build is turned off by OPKILN_LAZY_JOBS" in doctor
    explained = venv.own("explain", "attn", status=1).stdout
    assert SHIFT in explained and SCALE not in explained

    running = lazy.start(f"print('imported'); input()\n{BOTH}")
    running.stdout.readline()
    done = venv.own("install", "attn")
    assert "Installed attn 1.0" in done.stdout and SCALE not in done.stderr
    assert b"opkiln" not in (venv.site / "attn/lib.so").read_bytes()
    assert running.communicate("\n") == ("6 102 2\n", "")
    lazy.assert_whole()
    assert lazy.run(BOTH) == ("6 102 2", "")

    again = lazy.install("--force-reinstall", "--no-deps", OPKILN_NO_COMPILE="1")
    assert "from the local cache" in again and lazy.folder is None
    assert lazy.run(BOTH) == ("6 102 2", "")


def test_uninstalling_leaves_nothing_and_ends_the_background_build(make_lazy, tool):
    lazy = make_lazy(tool)
    venv, (_, reached) = lazy.venv, gate_idle_compiles(lazy)
    before = venv.files()
    venv.own("install", "attn", OPKILN_LAZY="1", OPKILN_LAZY_JOBS="1")
    (idle,) = wait_until(lazy.idle_compiles)
    group = Path(f"/proc/{idle}/autogroup")
    assert os.getsid(idle) == idle and (not group.exists() or "nice 19" in group.read_text())
    lazy.hurry_until(reached.exists)
    # The compile at the gate gets no cycles, so the caller takes its file over.
    running = lazy.start(f"{CAUGHT}print(lib.scale(2)); input(); print(attempt(lib.shift, 2))")
    assert running.stdout.readline() == "6\n"
    background = Path(f"/proc/{lazy.background_process()}/cmdline")
    assert background.exists()
    venv.run(*venv.installer, "uninstall", "attn", *["-y"] * (tool == "pip"))
    wait_until(lambda: not background.exists() or not background.read_bytes())
    assert "Start this program again" in running.communicate("\n")[0]
    assert venv.files() == before


def test_an_import_resumes_the_background_build_with_called_files_first(make_lazy):
    lazy = make_lazy()
    gate, reached = gate_idle_compiles(lazy)
    lazy.install()
    with lazy.claimed(SHIFT):
        interrupted = lazy.start(INTERRUPTED_TWICE)
        for _ in range(2):
            assert "waiting for another process's build" in interrupted.stderr.readline()
            interrupted.send_signal(signal.SIGINT)
        printed, said = interrupted.communicate()
        assert (printed, interrupted.returncode) == ("True\n", -signal.SIGINT), said
        assert said.endswith("in <module>\nKeyboardInterrupt\n") and "Error" not in said
    lazy.run("", OPKILN_LAZY_JOBS="1")
    lazy.hurry_until(reached.exists)
    assert not lazy.file(SCALE, "lock").exists()
    lazy.stop_background()  # As a reboot would.
    gate.unlink()
    lazy.run("", OPKILN_LAZY_JOBS="1")
    lazy.assert_whole()
    assert lazy.run(BOTH) == ("6 102 2", "")
    wheels = [it["op"] for it in lazy.venv.report("ls") if it["kind"] == "wheel"]
    assert wheels == ["attn"]


def test_threads_and_forks_go_on_during_a_first_call(make_lazy):
    lazy = make_lazy()
    lazy.install()
    code = """
        import os, threading
        results = []
        threads = [threading.Thread(target=lambda: results.append(lib.shift(1))) for _ in "ab"]
        for thread in threads:
            thread.start()
        input()
        if (child := os.fork()) == 0:
            os._exit(lib.shift(2))
        print("forked")
        for thread in threads:
            thread.join()
        print(results, os.WEXITSTATUS(os.waitpid(child, 0)[1]), attempt(lib.shift, -1))
    """
    with lazy.claimed(SHIFT):
        job = lazy.start(CAUGHT + textwrap.dedent(code))
        assert all("waiting for another" in job.stderr.readline() for _ in range(2))
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "forked\n"
    assert job.communicate()[0] == "[101, 101] 102 it is negative\n"


def test_a_failed_compile_is_an_exception_and_is_tried_again(make_lazy):
    broken = '#include "api.h"\nlong shifted(long value) { return value + missing; }\n'
    lazy = make_lazy(files={SHIFT: broken})
    lazy.install()
    code = """
        import os
        os.environ["OPKILN_NO_COMPILE"] = "1"
        print(attempt(lib.scale, 2))
        del os.environ["OPKILN_NO_COMPILE"]
        print(lib.scale(2))
        print(attempt(lib.shift, 2))
    """
    printed, _ = lazy.run(CAUGHT + textwrap.dedent(code))
    refused, failed = printed.split("\n6\n")
    assert f"{SCALE} of attn does not compile" in refused and "OPKILN_NO_COMPILE" in refused
    assert f"{SHIFT} of attn does not compile:\n{SHIFT}(2): error" in failed
    assert f"{SHIFT} of attn does not compile" in lazy.venv.own("doctor", status=1).stdout
    assert '"missing" is undefined' in lazy.venv.own("install", "attn", status=1).stderr
    assert lazy.run("print(lib.scale(2))")[0] == "6"


def test_a_recorded_list_has_prewarm_build_the_called_files(make_lazy):
    lazy = make_lazy()
    venv, listed = lazy.venv, lazy.venv.folder / "job.toml"
    lazy.install()
    lazy.run("lib.shift(1)")
    for _ in range(2):
        lazy.run("lib.shift(1)", OPKILN_RECORD=listed)
    assert listed.read_text().endswith(f'1\n\n[[package]]\nname = "attn"\nfiles = ["{SHIFT}"]\n\n')
    venv.run(*venv.installer, "uninstall", "attn")
    assert "is not installed" in venv.own("prewarm", "--file", listed, status=1).stderr
    venv.stop()
    shutil.rmtree(venv.store)
    lazy.install()
    checked = venv.own("prewarm", "--file", listed, "--check", status=1).stdout
    assert f"missing: attn {SHIFT}" in checked
    assert f"built: attn {SHIFT}" in venv.own("prewarm", "--file", listed).stdout
    assert lazy.run("print(lib.shift(1))") == ("101", "")
    assert not lazy.file(SCALE, "o").exists()


def test_a_node_that_may_not_write_to_the_environment_builds_for_itself(make_lazy):
    lazy = make_lazy()
    venv = lazy.venv
    lazy.install()
    before = venv.files()
    node = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", venv.prefix, venv.prefix]
    node += ["--tmpfs", venv.folder / "data", "--unshare-pid", "--die-with-parent"]
    node += ["--proc", "/proc"]
    code = f"from attn import lib\n{BOTH}"
    done = venv.run(*node, venv.interpreter, "-c", code, OPKILN_CACHE_DIR=venv.folder / "other")
    assert done.stdout == "6 102 2\n" and venv.files() == before


def test_another_torch_is_refused_and_a_wheel_is_whole(make_lazy, index):
    lazy = make_lazy()
    venv = lazy.venv
    lazy.install()
    version = venv.site / "torch/version.py"
    text = version.read_text()
    version.write_text(text.replace("'1.0'", "'1.1'"))
    printed, _ = lazy.run(f"{CAUGHT}print(attempt(lib.scale, 2))")
    assert "for torch 1.0, and this environment has torch 1.1. Run `opkiln repair" in printed
    assert "Run `opkiln repair attn`" in venv.own("doctor", status=1).stdout
    version.write_text(text)

    assert "always whole" in venv.own("wheel", "--lazy", "attn", status=2).stderr
    venv.own("wheel", "attn", "-w", "out", OPKILN_LAZY="1")
    (wheel,) = venv.folder.glob("out/*.whl")
    assert b"opkiln" not in zipfile.ZipFile(wheel).read("attn/lib.so")
    assert "from the local cache" in venv.own("install", "attn", OPKILN_NO_COMPILE="1").stderr
    lazy.assert_whole()


def test_a_later_build_reads_the_headers_of_the_install_or_none(make_lazy, index):
    files = {f"{it}/{it}.h": f"#define {it.upper()} 1\n" for it in ("one", "two")}
    files[SHIFT] = "#include <one.h>\n#include <two.h>\n#include <other.h>\n"
    files[SHIFT] += "long shifted(long) { return 100 * ONE + 10 * TWO + OTHER; }"
    setup = """
        site = os.path.dirname(torch.__path__[0])
        os.environ["NVCC_APPEND_FLAGS"] += f" -I{os.getcwd()}/one -I{site}/other"
        os.environ["NVCC_PREPEND_FLAGS"] = f"-DUNUSED -Xcompiler=-I{os.getcwd()}/two"
    """
    lazy = make_lazy(files=files, setup=setup)
    other = lazy.venv.write(f"{lazy.venv.site}/other/other.h", "#define OTHER 1\n")
    upgrade = other.with_name("upgrade")  # Of another package, once the compile has begun.
    compiler = f'case "$*" in *shift.cu*) mv {upgrade} {other} 2>/dev/null;; esac; exec g++ "$@"'
    lazy.venv.env["NVCC_CCBIN"] = str(lazy.venv.script("upgrading/g++", compiler))
    folder = index.folder.with_name(f"{index.folder.name}-sources") / "attn-1.0"
    (folder / "PKG-INFO").unlink()
    lazy.venv.own("install", "--lazy", folder)
    for name in ("one", "two"):
        (folder / name / f"{name}.h").write_text(f"#define {name.upper()} 2\n")
    upgrade.write_text("#define OTHER 2\n")
    printed, _ = lazy.run(f"{CAUGHT}print(attempt(lib.shift, 0))")
    assert "other.h has changed since. Run `opkiln repair attn`" in printed
    other.write_text("#define OTHER 1\n")
    assert lazy.run("print(lib.shift(0))")[0] == "111"


UNSAFE = {
    "registers": "int note(); static int noted = note();",
    "registers_later": "int note(); template <class T> struct R { static int x; };\n"
    "template <class T> int R<T>::x = note(); int use() { return R<int>::x; }",
    "constructor": "__attribute__((constructor)) static void early() {}",
    "data": "int exported = 1;",
    "virtual": "struct Base { virtual void run(); }; void Base::run() {}",
    "c_linkage": 'extern "C" int plain() { return 1; }',
}


def test_only_files_that_are_safe_are_deferred(make_lazy):
    files = {f"src/{name}.cu": f"{text}\nvoid {name}_() {{}}" for name, text in UNSAFE.items()}
    files["src/data.cu"] += "\nint note() { return 1; }"
    files["src/constants.cu"] = """
        static const int table[] = {1, 2};
        static int counter;
        __device__ int on_device;
        struct Plain { int get(); };
        int Plain::get() { return table[counter++]; }
    """
    # Only the compiler that builds it sees this variable.
    files[SHIFT] = "#ifndef __clang__\nint unseen;\n#endif\nlong shifted(long v) { return v; }"
    lazy = make_lazy(files=files)
    said = lazy.install()
    assert set(lazy.deferred()) == {SCALE, SHIFT, "src/constants.cu"}
    assert "registers.cu is compiled now: it runs code to initialise or destroy noted" in said
    printed, _ = lazy.run(f"{CAUGHT}print(attempt(lib.shift, 2))")
    assert f"{SHIFT} exports the variable unseen" in printed
    lazy.venv.own("install", "attn")
    assert lazy.run("print(lib.shift(2))")[0] == "2"
    lazy.assert_whole()


def test_a_weak_default_loses_as_in_a_plain_link_and_no_stub_stays_in_the_source(make_lazy, index):
    weak = "__attribute__((weak)) long shifted(long) { return 0; }"
    setup = 'os.makedirs("build/lib.linux-x86_64", exist_ok=True)'  # As setuptools does.
    lazy = make_lazy(files={"binding.cpp": BINDING + weak}, setup=setup)
    folder = index.folder.with_name(f"{index.folder.name}-sources") / "attn-1.0"
    (folder / "PKG-INFO").unlink()
    said = lazy.venv.own("install", "--lazy", folder).stderr
    assert "another file also defines" in said and set(lazy.deferred()) == {SCALE}
    assert lazy.run("print(lib.shift(2))")[0] == "102"
    assert (folder / "build").exists() and not list(folder.glob("build/lib.*"))


UNDEFERRABLE = {
    "hidden symbols": ("link += ['-Wl,-Bsymbolic']", {}, "its link has -Wl,-Bsymbolic"),
    "an unforeseen function": (
        "",
        {SHIFT: "void other() {}\n#ifndef __clang__\nlong shifted(long v) { return v; }\n#endif"},
        "building all of attn, since with its files deferred lib.so does not load",
    ),
}


@pytest.mark.parametrize("setup, files, reason", UNDEFERRABLE.values(), ids=list(UNDEFERRABLE))
def test_a_library_that_stubs_would_break_is_built_whole(make_lazy, setup, files, reason):
    lazy = make_lazy(setup=setup, files=files)
    assert reason in lazy.install()
    assert lazy.run("print(lib.scale(2))") == ("6", "")
    lazy.assert_whole()


def test_nvtxs_own_table_in_each_library_keeps_no_file_from_being_deferred(make_lazy):
    names = "nvtxGlobals_v3, InitializeInjectionNvtx2_fnptr"
    table = f'__attribute__((weak, visibility("hidden"))) int {names};\n'
    lazy = make_lazy(files={"traced.cpp": table}, setup="sources += ['traced.cpp']")
    assert "is compiled now" not in lazy.install()
    assert lazy.run("print(lib.scale(2))")[0] == "6"


def test_a_builder_that_lags_behind_leaves_a_later_install_alone(make_lazy):
    lazy = make_lazy()
    venv = lazy.venv
    lazy.install()
    lazy.run("lib.scale(1)")
    earlier = shutil.copytree(lazy.folder, venv.folder / "earlier" / lazy.folder.name)
    lazy.install("--force-reinstall", "--no-deps", CMAKE_UNUSED="1")
    library = (venv.site / "attn/lib.so").read_bytes()
    stale = shutil.copytree(earlier, venv.site / earlier.name)
    command = (stale / "command").read_text().split("\0")[:-1]
    (stale / "built/background").write_text("")
    venv.run(*command, "resume", stale, OPKILN_LAZY_JOBS="1")
    number = wait_until((stale / "built/background").read_text).split()[1]
    process = Path(f"/proc/{number}/cmdline")
    lazy.hurry_until(lambda: not process.exists() or not process.read_bytes())
    assert len(list(stale.glob("built/*.code.so"))) == 2
    assert (venv.site / "attn/lib.so").read_bytes() == library


SOFTSIGN = {
    "src/softsign.cu": """
        __global__ void kernel(float* x, int count, float scale) {
          const int index = blockIdx.x * blockDim.x + threadIdx.x;
          if (index < count) x[index] = scale * x[index] / (1 + fabsf(x[index]));
        }
        void softsign(float* x, int count, float scale, cudaStream_t stream) {
          kernel<<<(count + 63) / 64, 64, 0, stream>>>(x, count, scale);
        }
    """,
    "src/graph.cu": """
        void softsign(float* x, int count, float scale, cudaStream_t stream);
        extern "C" int replay_twice(float* values, int count) {
          float* x; cudaStream_t stream; cudaGraph_t graph; cudaGraphExec_t replay;
          cudaMalloc(&x, 4 * count);
          cudaMemcpy(x, values, 4 * count, cudaMemcpyHostToDevice);
          cudaStreamCreate(&stream);
          cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
          softsign(x, count, 2.5f, stream);
          cudaStreamEndCapture(stream, &graph);
          cudaGraphInstantiate(&replay, graph, 0);
          cudaGraphLaunch(replay, stream);
          cudaGraphLaunch(replay, stream);
          cudaStreamSynchronize(stream);
          cudaMemcpy(values, x, 4 * count, cudaMemcpyDeviceToHost);
          return cudaGetLastError();
        }
    """,
}


def test_a_kernel_is_first_called_during_a_capture_on_the_simulator(make_lazy):
    lazy = make_lazy(files=SOFTSIGN)
    lazy.install()
    expected = rounded(np.linspace(-9, 9, 300), "float32")
    code = "import ctypes; from attn import lib\n"
    code += f"x = (ctypes.c_float * 300)(*{expected.tolist()})\n"
    code += "assert lib.replay_twice(x, 300) == 0\nprint(list(x))"
    done = lazy.venv.run(SIMULATE, lazy.venv.interpreter, "-c", code)
    assert "building src/softsign.cu of attn for its first call" in done.stderr
    for _ in range(2):
        expected = 2.5 * expected / (1 + abs(expected))
    assert_close(np.array(json.loads(done.stdout)), expected, "float32")


CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.18)
project(attn CXX CUDA)
add_library(kernels SHARED version.cu)
set_target_properties(kernels PROPERTIES SOVERSION 1 CUDA_ARCHITECTURES 86)
add_library(base SHARED base.cpp)
target_link_libraries(kernels PRIVATE base)
add_library(front SHARED front.cpp)
target_link_libraries(front PRIVATE kernels)
set_target_properties(kernels front PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS base kernels front DESTINATION attn)
"""
WITH_CMAKE = """
import subprocess
sources = []
del os.environ["NVCC_APPEND_FLAGS"]
def before():
    for words in ("-G Ninja -B made", "--build made", "--install made --strip --prefix ."):
        subprocess.run(["cmake", *words.split()], check=True)
"""
CMAKE_FILES = {
    "CMakeLists.txt": CMAKE_LISTS,
    "version.cu": """
        __global__ void fill(float* values) { values[0] = 1; }
        int major_of(int version);
        int runtime_version() { int it; cudaRuntimeGetVersion(&it); return major_of(it); }
    """,
    "base.cpp": "int major_of(int version) { return version / 1000; }",
    "front.cpp": 'int runtime_version();\nextern "C" int major() { return runtime_version(); }',
    "attn/__init__.py": "import ctypes\nlib = ctypes.PyDLL(__path__[0] + '/libfront.so')",
}


def test_a_library_of_cmake_keeps_its_soname_and_its_one_static_runtime(make_lazy):
    lazy = make_lazy(files=CMAKE_FILES, setup=WITH_CMAKE)
    said, major = lazy.install(), system_cuda().partition(".")[0]
    assert "attn has 1 files left" in said, said
    assert lazy.run("print(lib.major())")[0] == major
    twin = shutil.copy(lazy.venv.site / "attn/libkernels.so", lazy.venv.site / "attn/twin")
    second = f"import ctypes; ctypes.CDLL('{twin}')._Z15runtime_versionv()"
    assert "has the soname of" in lazy.run(second, status=-signal.SIGABRT)[1]
    library, driver = lazy.venv.site / "attn/libkernels.so.1", b"libcuda.so.1"
    assert driver in library.read_bytes()
    assert driver not in lazy.file("version.cu", "code.so").read_bytes()
    lazy.venv.own("install", "attn")
    assert lazy.folder is None and lazy.run("print(lib.major())") == (major, "")
    for copy in (library, library.with_suffix("")):
        assert Library(copy).raw_run_path == ["$ORIGIN"] and "sm_86" in Library(copy).targets()
        assert b"opkiln" not in copy.read_bytes()
        assert "no symbols" in lazy.venv.run("nm", copy).stderr


def test_an_install_of_version_1_is_finished_with_another_toolkit(make_venv):
    """Its environment was /venv, and neither its toolkit nor its opkiln is here."""
    lazy = LazyInstall(venv := make_venv(cuda=system_cuda()))
    zipfile.ZipFile(Path(__file__).parent / "fixtures/v1/lazy_install.zip").extractall(venv.site)
    for file in (lazy.folder / "plan.json", lazy.folder / "command"):
        text = file.read_text().replace("/venv/lib/python3.11/site-packages", "SITE")
        text = text.replace("/venv", str(venv.prefix)).replace("SITE", str(venv.site))
        file.write_text(text.replace("/package/opkiln", str(venv.folder / "own/opkiln")))
    assert lazy.run("print(lib.scale(2))")[0] == "6"
    venv.own("install", "attn")
    lazy.assert_whole()
    assert lazy.run(BOTH) == ("6 102 2", "")


def test_the_manuals_lazy_install(make_lazy, marked_samples):
    lazy = make_lazy()
    venv = lazy.venv
    venv.script("venv/bin/opkiln", f'exec {venv.interpreter} -m opkiln "$@"')
    venv.write("train.py", "from attn import lib\nlib.shift(1)")
    samples = [it._replace(text=it.text.replace("flash-attn", "attn")) for it in marked_samples]
    follow(venv, samples, PATH=f"{venv.prefix}/bin:{os.environ['PATH']}")
    lazy.assert_whole()


def test_bad_settings_and_later_formats_are_refused(make_lazy):
    lazy = make_lazy()
    assert "must be true or false" in lazy.install(status=1, OPKILN_LAZY="maybe")
    assert "must be a number" in lazy.install(status=1, OPKILN_LAZY_JOBS="many")
    lazy.install()
    plan = lazy.folder / "plan.json"
    text = json.dumps({**json.loads(plan.read_text()), "version": 2})
    for damaged, message in ((text, "Upgrade opkiln"), (text[:99], "is damaged")):
        plan.write_text(damaged)
        assert message in lazy.run(f"{CAUGHT}print(attempt(lib.scale, 2))")[0]
