"""What is found, and what is chosen for each GPU, as `opkiln doctor` reports it."""

import contextlib
import json
import os
import re
from pathlib import Path

import opkiln
import pytest
from support import toolchains
from support.driver import environment, read_calls
from support.node import wait_until

KERNEL = "__global__ void nothing() {}\n"


@pytest.fixture
def cuda_report(python_with):
    def report(packages=(), status=0, **variables):
        result = python_with(
            packages, "-m", "opkiln", "doctor", "--json", status=status, **variables
        )
        whole = json.loads(result.stdout)
        return {**whole["cuda"], "problems": "\n".join(whole["problems"])}

    return report


def wheels(*versions):
    return [toolchains.site_packages(version) for version in versions]


def choices(report):
    return [(gpu["choice"]["toolchain"], gpu["choice"]["target"]) for gpu in report["gpus"]]


def toolchains_of(node, target):
    return {row["toolchain"] for row in node.report("ls") if row["target"] == target}


def fake_nvcc(node, release):
    script = f"""\
        #!/bin/sh
        case $1 in
          --version) echo "Cuda compilation tools, release {release}, V{release}.1" ;;
          --help) echo "Allowed values for this option:  'compute_30','compute_75'," ;;
          *) exit 1 ;;
        esac
        """
    path = node.write("old/bin/nvcc", script)
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("version", ["11.8", "12.9", "13.0"])
def test_each_wheel_layout_is_found_with_its_own_headers(cuda_report, version):
    others = [each for each in toolchains.WHEELS if each != version]
    report = cuda_report(wheels(*others, version))
    (found,) = [
        each for each in report["toolchains"] if each["path"] == str(toolchains.nvrtc(version))
    ]
    assert (found["name"], found["origin"]) == (f"NVRTC {version}", "pip wheel")
    assert ("7.0" in found["capabilities"]) == (version != "13.0")
    assert ("12.0" in found["capabilities"]) == (version != "11.8")
    assert found["headers"]
    assert all(folder.startswith(str(*wheels(version))) for folder in found["headers"])
    assert not any(".alt." in each["path"] for each in report["toolchains"])


@pytest.mark.parametrize(("version", "folder"), [("13.0", "cu13"), ("12.9", "cuda_nvrtc")])
def test_a_lone_versioned_library_in_the_clients_packages_compiles(
    python_with, node, bare_nvrtc, version, folder
):
    starts_daemon = "import opkiln; opkiln.load_op('cpu_adam')"
    python_with([], "-c", starts_daemon, **environment("8.6", version))
    packages = node.folder / "packages"
    library = bare_nvrtc(version, packages / "nvidia" / folder / "lib")
    assert library.name == f"libnvrtc.so.{version[:2]}"
    assert loaded_targets(python_with, node, [packages], "8.6", version) == ["sm_86"]
    assert toolchains_of(node, "sm_86") == {f"NVRTC {version}"}


def builtins_mapped_below(pid):
    """By a process's descendants, any of which may end at any moment."""
    found = set()
    with contextlib.suppress(OSError):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                maps = Path(f"/proc/{child}/maps").read_text()
                found |= {*re.findall(r"/\S*libnvrtc-builtins\S*", maps)}
                found |= builtins_mapped_below(child)
    return found


@pytest.mark.parametrize("origin", ["wheel", pytest.param("conda", marks=pytest.mark.slow)])
def test_nvrtc_opens_its_own_builtins_with_no_library_path(node, bare_nvrtc, origin):
    if origin == "conda":
        prefix = toolchains.conda_package("cudatoolkit", "11.8")
    else:
        prefix = bare_nvrtc("13.0").parents[1]
    node.write("op/k.cu", "template <int N> __global__ void k(float* x) { *x = powf(*x, x[N]); }")
    op = node.write("op/op.toml", 'sources = ["k.cu"]\nvariants = ["k<{1,2,3,4,5,6}>"]').parent
    command = Path(opkiln.__file__).parent / "bin/opkiln"  # It knows of no Python's packages.
    variables = {"CONDA_PREFIX": prefix, "LD_LIBRARY_PATH": None, "CUDA_HOME": None}
    version = "11.8" if origin == "conda" else "13.0"
    process = node.start(command, "prewarm", op, "--arch=8.0", f"--cuda={version}", **variables)
    mapped = set()
    wait_until(lambda: mapped.update(builtins_mapped_below(process.pid)) or process.poll() == 0)
    assert toolchains_of(node, "sm_80") == {f"NVRTC {version}"}
    assert {Path(path).parent for path in mapped} == {prefix / "lib"}


def test_headers_of_another_version_are_not_used(cuda_report, node, bare_nvrtc):
    packages = node.folder / "packages"
    bare_nvrtc("11.8", packages / "nvidia/cuda_nvrtc/lib")
    for name in ("cuda_runtime", "cuda_cccl"):
        (packages / "nvidia" / name).symlink_to(toolchains.site_packages("12.9") / "nvidia" / name)
    found = cuda_report([packages])["toolchains"][0]
    assert found["name"] == "NVRTC 11.8"
    assert not any(folder.startswith(str(packages)) for folder in found["headers"])


@pytest.mark.parametrize("variable", ["CONDA_PREFIX", "CUDA_HOME", "LD_LIBRARY_PATH"])
def test_the_callers_variables_are_searched(cuda_report, bare_nvrtc, variable):
    library = bare_nvrtc("11.8")
    folder = library.parent if variable == "LD_LIBRARY_PATH" else library.parents[1]
    found = cuda_report(**{variable: folder})["toolchains"][0]
    assert (found["path"], found["origin"], found["problem"]) == (str(library), variable, "")


def test_the_renamed_copy_in_old_torch_wheels_compiles(python_with, node, bare_nvrtc):
    library = bare_nvrtc("11.8", node.folder / "packages/torch/lib")
    library.rename(library.with_name("libnvrtc-672ee683.so.11.2"))
    builtins = library.with_name("libnvrtc-builtins.so.11.8")
    builtins.rename(library.with_name("libnvrtc-builtins-4730a239.so.11.8"))
    source = node.write("k.cu", KERNEL)
    python_with([node.folder / "packages"], "-m", "opkiln", "prewarm", source, "--arch", "3.5")
    assert "NVRTC 11.8" in {row["toolchain"] for row in node.report("ls")}


def test_a_broken_library_is_listed_and_passed_over(cuda_report, node, bare_nvrtc):
    folder = node.folder / "packages/nvidia/cuda_nvrtc/lib"
    bare_nvrtc("11.8", folder).with_name("libnvrtc-builtins.so.11.8").unlink()
    (folder / "libnvrtc.so.12").write_text("cut short")
    report = cuda_report([node.folder / "packages", *wheels("13.0")], **environment("9.0", "13.0"))
    cut_short, lonely = report["toolchains"][:2]
    assert "does not run" in cut_short["problem"]
    assert "libnvrtc-builtins.so.11.8 is not beside it" in lonely["problem"]
    assert choices(report) == [("NVRTC 13.0", "sm_90")]


def test_an_old_nvcc_on_path_does_not_get_in_the_way(cuda_report, node):
    nvcc = fake_nvcc(node, "11.5")
    path = f"{nvcc.parent}:{os.environ['PATH']}"
    report = cuda_report(wheels("12.9"), PATH=path, **environment("8.9", "12.9"))
    assert report["driver"] == "12.9"
    assert choices(report) == [("NVRTC 12.9", "sm_89")]
    (found,) = [each for each in report["toolchains"] if each["path"] == str(nvcc)]
    assert (found["name"], found["capabilities"]) == ("nvcc 11.5", ["3.0", "7.5"])


def test_each_gpu_of_a_box_gets_its_own_compiler(cuda_report):
    # The installed torch may have no code for the older one, which doctor would report.
    report = cuda_report(wheels("13.0", "12.9"), status=None, **environment("7.0,12.0", "13.0"))
    assert choices(report) == [("NVRTC 12.9", "sm_70"), ("NVRTC 13.0", "sm_120")]


def test_when_nothing_fits_the_package_is_named(cuda_report):
    report = cuda_report(wheels("13.0", "12.9"), status=1, **environment("8.6", "11.4"))
    assert "NVRTC 12.9" in report["problems"]
    assert "needs a driver for CUDA 12.0" in report["problems"]
    assert "pip install --upgrade nvidia-cuda-nvrtc-cu11" in report["problems"]


def test_a_named_compiler_is_never_replaced(cuda_report, node):
    report = cuda_report(
        wheels("13.0"), status=1, OPKILN_NVRTC=node.folder / "gone.so", **environment()
    )
    assert report["gpus"][0]["choice"] is None
    assert "OPKILN_NVRTC names" in report["problems"]


def loaded_targets(python_with, node, packages, gpus, version, **variables):
    """Launches a kernel on each GPU, and gives the target of each image that the driver took."""
    source, log = (
        node.write("k.cu", "__global__ void mark(float* x) { *x = 7; }"),
        node.folder / "log",
    )
    log.unlink(missing_ok=True)
    code = f"""if True:
        import sys, opkiln
        sys.path.append({os.path.dirname(os.path.dirname(pytest.__file__))!r})
        from support.devices import SimulatedGpu, open_driver
        sys.path.pop()
        for index in range({len(gpus.split(","))}):
            gpu = SimulatedGpu(open_driver(), index)
            x = gpu.zeros(1)
            opkiln.load_op({str(source)!r}).mark[1, 1](x)
            assert gpu.read(x)[0] == 7
    """
    driver = environment(gpus, version, log=log)
    python_with(packages, "-c", code, **{**driver, **variables})
    return [call["target"] for call in read_calls(log).named("cuModuleLoadData")]


def test_an_old_driver_gets_code_from_the_old_compiler(python_with, node):
    packages = wheels("12.9", "11.8")
    assert loaded_targets(python_with, node, packages, "8.6", "12.9") == ["sm_86"]
    assert loaded_targets(python_with, node, packages, "8.6", "11.4") == ["sm_86"]
    assert toolchains_of(node, "sm_86") == {"NVRTC 12.9", "NVRTC 11.8"}


def test_a_mixed_box_loads_in_either_order(python_with, node):
    arguments = python_with, node, wheels("12.9"), "8.6,7.5", "12.9"
    assert loaded_targets(*arguments) == ["sm_86", "sm_75"]
    compiles = node.stats()["compiles"]
    assert loaded_targets(*arguments, CUDA_VISIBLE_DEVICES="1,0") == ["sm_75", "sm_86"]
    assert node.stats()["compiles"] == compiles


def test_a_gpu_newer_than_the_compiler_loads_ptx(python_with, node):
    pinned = toolchains.nvrtc("11.8")
    targets = loaded_targets(python_with, node, [], "12.0", "12.8", OPKILN_NVRTC=pinned)
    assert targets == ["compute_90"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_first_release_of_a_series_serves_later_gpus(python_with, node):
    conda = toolchains.conda_package("cudatoolkit", "11.0")
    wheel = toolchains.packages("nvrtc-12.0", "--no-deps", "nvidia-cuda-nvrtc-cu12==12.0.140")
    for library, gpu, driver, target in [
        (conda / "lib/libnvrtc.so", "8.6", "11.4", "compute_80"),
        (wheel / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "12.0", "12.8", "compute_90"),
    ]:
        assert loaded_targets(python_with, node, [], gpu, driver, OPKILN_NVRTC=library) == [target]
