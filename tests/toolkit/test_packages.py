"""`opkiln doctor` on installed packages, whose code it must never run."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import toolchains
from support.driver import environment

TORCH_LIB = Path(find_spec("torch").origin).parent / "lib"
PRESENT = "_ZN3c1012GetAllocatorERKNS_10DeviceTypeE"
REMOVED = "_ZN3c104cuda9SetDeviceEa"  # torch 2.4 had it.


@pytest.fixture
def package(user):
    def install(name, *files):
        user.write(f"site/{name}/__init__.py", "raise SystemExit('the package was imported')")
        user.write(f"site/{name}-1.0.dist-info/METADATA", f"Name: {name}\nVersion: 1.0\n")
        user.write(f"site/{name}-1.0.dist-info/RECORD", "".join(f"{name}/{f},,\n" for f in files))
        return user.folder / "site" / name

    return install


@pytest.fixture
def library(user):
    def build(path, calls=(), needs=(), code=""):
        """`needs` are names of libraries, which are there only while it is linked."""
        for name in needs:
            user.run("gcc", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{name}", "-o", name)
        source = "".join(
            f"void {name}(void); void use{name}(void) {{ {name}(); }}" for name in calls
        )
        source += "void _exit(int); __attribute__((constructor)) void run(void) { _exit(9); }"
        user.write("library.c", source + code)
        path.parent.mkdir(exist_ok=True)
        user.run("gcc", "-shared", "-fPIC", "library.c", "-Wl,--no-as-needed", *needs, "-o", path)

    return build


def examine(user, *folders, **variables):
    """The fault of each package, and doctor's problems."""
    variables["PYTHONPATH"] = ":".join(map(str, [user.folder / "site", *folders]))
    result = user.opkiln("doctor", "--json", status=None, **variables)
    report = json.loads(result.stdout)
    assert result.returncode == bool(report["problems"])
    faults = {each["name"]: each["fault"] for each in report["frameworks"]["packages"]}
    assert faults.pop("torch") is None
    return faults, "\n".join(report["problems"])


def test_another_torch_and_another_cuda(user, package, library):
    library(package("fine", "_C.so") / "_C.so", [PRESENT], ["libc10.so", "libcuda.so.1"])
    library(package("old", "_C.so") / "_C.so", [PRESENT, REMOVED], ["libc10.so"])
    library(package("split", "_C.so") / "_C.so", needs=["libtorch_cuda_cu.so"])
    library(package("cu11", "_C.so") / "_C.so", needs=["libcudart.so.11.0"])
    faults, problems = examine(user)
    assert faults["fine"] is None
    assert f"another torch: _C.so needs {REMOVED}, which torch" in faults["old"]
    assert "another torch: _C.so needs libtorch_cuda_cu.so" in faults["split"]
    assert "needs libcudart.so.11.0, and this environment has libcudart.so.13" in faults["cu11"]
    assert "`opkiln repair old`" in problems

    faults, _ = examine(user, toolchains.site_packages("11.8"))
    assert faults["cu11"] is None


def test_an_environment_without_opkiln_is_examined(user, package, library):
    library(package("split", "_C.so") / "_C.so", needs=["libtorch_cuda_cu.so"])
    user.pretend_torch("12.1")
    user.run(sys.executable, "-m", "venv", "--without-pip", "venv")
    code = "from opkiln._cli.doctor import broken_packages; print(broken_packages())"
    assert user.python(code, _OPKILN_PYTHON="venv/bin/python").stdout == "['split']\n"


def test_what_a_package_can_do_without_is_no_fault(user, package, library):
    weak = f"__attribute__((weak)) void {REMOVED}(void); void* maybe = {REMOVED};"
    library(package("weak", "_C.so") / "_C.so", needs=["libc10.so"], code=weak)
    folder = package("own", "a.so", "b.so")
    library(folder / "a.so", ["_ZN2at3ownEv"], ["libc10.so"])
    library(folder / "b.so", needs=["libc10.so"], code="void _ZN2at3ownEv(void) {}")
    folder = package("variants", "cuda118.so", "cuda130.so")
    library(folder / "cuda118.so", needs=["libcudart.so.11.0"])
    library(folder / "cuda130.so", needs=["libcudart.so.13"])
    folder = package("bundler", "_C.so", "libcudart.so.10.2")
    library(folder / "_C.so", needs=["libcudart.so.10.2"])
    library(folder / "libcudart.so.10.2")
    library(package("optional", "_C.so") / "_C.so", needs=["libnppig.so.9"])
    folder = package("damaged", "gone.so", "empty.so", "text.so", "cut.so")
    (folder / "empty.so").write_text("")
    (folder / "text.so").write_text("INPUT(-lc)")
    (folder / "cut.so").write_bytes((TORCH_LIB / "libc10.so").read_bytes()[:5000])
    faults, problems = examine(user)
    assert faults == dict.fromkeys(["weak", "own", "variants", "bundler", "optional"])
    assert problems == ""


def test_an_editable_package_is_examined_where_its_sources_are(user, package, library):
    library(package("mine") / "csrc/_C.so", [REMOVED], ["libc10.so"])
    user.write("site/mine-1.0.dist-info/top_level.txt", "mine\n")
    origin = {"url": "file:///my%20fork", "dir_info": {"editable": True}}
    user.write("site/mine-1.0.dist-info/direct_url.json", json.dumps(origin))
    faults, problems = examine(user)
    assert REMOVED in faults["mine"]
    assert "`opkiln repair mine`" in problems


def test_another_gpu(user, package):
    user.write("k.cu", "__global__ void k() {}")
    codes = {"cubin": ["80,code=sm_80"], "ptx": ["86,code=compute_86"]}
    codes["extra"] = ["90a,code=sm_90a"]
    for name, targets in codes.items():
        nvcc = [toolchains.nvcc(), *(f"-gencode=arch=compute_{each}" for each in targets)]
        user.run(*nvcc, "-c", "-Xcompiler=-fPIC", "k.cu")
        user.run("g++", "-shared", "k.o", "-o", package(name, "_C.so") / "_C.so")

    def misfits(gpus):
        faults, problems = examine(user, **environment(gpus))
        assert faults.keys() == codes.keys()
        return [name for name in faults if faults[name]], problems

    assert misfits("8.9") == ([], "")
    assert misfits("8.0")[0] == ["ptx"]
    names, problems = misfits("8.6,9.0")
    assert names == ["cubin"]
    assert "cubin 1.0 was built for another GPU: it has code for sm_80, and none" in problems
    assert "compute capability 9.0" in problems


@pytest.mark.slow
def test_real_packages(user):
    def wheels(name, *names):
        return toolchains.packages(name, "--python", sys.executable, "--no-deps", *names)

    names = ["bitsandbytes", "torch_c_dlpack_ext", "torchao", "torchaudio", "torchvision"]
    healthy = wheels("doctor-healthy", *names)
    assert examine(user, healthy, **environment("8.0")) == (dict.fromkeys(names), "")
    old = wheels("doctor-torch-2.4", "torchvision==0.19.1", "xformers==0.0.28.post1")
    faults, _ = examine(user, old)
    assert faults.keys() == {"torchvision", "xformers"}
    assert all("another torch" in fault for fault in faults.values())
    # The loader agrees.
    load = "import ctypes, torch; ctypes.CDLL({!r})".format
    user.python(load(str(healthy / "torchaudio/lib/libtorchaudio.so")))
    assert "OSError" in user.python(load(str(old / "torchvision/_C.so")), status=1).stderr
