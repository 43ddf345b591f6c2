"""What builds get is whole and proved, also where environments and nodes share it."""

import platform
import shutil
import struct
from pathlib import Path

from support.archive_site import NVCC, PARTS, install

TOOLS = ["bin/cuobjdump", "include/nvml.h", "lib64/stubs/libcuda.so", "lib64/stubs/libnvidia-ml.so"]


def unpack(user, home, without=()):
    """A toolkit that was not downloaded here. It has no cuobjdump, NVML or stubs."""
    for part in PARTS.keys() - {"cuda_cuobjdump", "cuda_nvdisasm", "cuda_nvml_dev"}:
        for name, content in PARTS[part].items():
            if name not in without:
                user.write(home / name, str(content)).chmod(0o755)
    (home / "lib64").symlink_to("lib")
    return home


def home_of_builds(user, **variables):
    nvcc = user.opkiln("run", "--", "sh", "-c", "readlink $CUDA_HOME/real/nvcc", **variables).stdout
    return Path(nvcc).parents[1]


def test_a_toolkit_of_the_first_release_works_offline_and_is_completed_in_place(user, site):
    unpack(user, user.toolkits / "packages/cuda-11.8")
    home = user.toolkits / "cuda-11.8"
    home.symlink_to("packages/cuda-11.8")
    user.pretend_torch("11.8")
    code = f"""
        from opkiln._system.torch_build import find_torch
        from opkiln._toolkit import archives, commands
        archives.SITE = {site.url!r}
        print(commands.ensure_for(find_torch(["site"]))["CUDA_HOME"])
    """
    site.files = {}
    for _ in range(2):
        assert user.python(code).stdout == f"{home}\n"
    assert site.asked == ["redistrib_11.8.0.json"]
    assert (home / "lib64/stubs/libcuda.so").exists()

    site.publish(PARTS)
    assert user.run(*install(site.url)).stdout == f"export CUDA_HOME={home}\n"
    assert all((home / name).exists() for name in TOOLS)
    assert "cuda_nvcc.tar.xz" not in site.asked


def test_each_torch_gets_its_own_libraries_with_the_machines_toolkit(user, site):
    machines = unpack(user, user.folder / "cuda")
    for name in ("include/nccl.h", "include/cudnn_ops_infer.h", "lib/libnccl.so"):
        user.write(machines / name, "the machine's")
    before = sorted(machines.rglob("*"))
    for name in ("first", "second"):
        packages = user.pretend_torch("11.8").rename(user.folder / name)
        for file in ("nccl/include/nccl.h", "nccl/lib/libnccl.so.2", "cudnn/include/cudnn.h"):
            user.write(packages / "nvidia" / file, name)
        variables = {"PYTHONPATH": packages, "CUDA_HOME": user.env["CUDA_HOME"] or machines}
        printed = user.run(*install(site.url), **variables).stdout
        home = home_of_builds(user, **variables)
        assert printed == f"export CUDA_HOME={home}\n"
        for file in ("include/nccl.h", "include/cudnn.h", "lib64/libnccl.so", "lib/libnccl.so.2"):
            assert (home / file).read_text() == name
        assert not (home / "include/cudnn_ops_infer.h").exists()
        assert all((home / file).exists() for file in [*TOOLS, "include/cublas_v2.h"])
        user.env["CUDA_HOME"] = home  # As in a shell that goes on to the next environment.
    assert sorted(machines.rglob("*")) == before
    assert "cuda_nvcc.tar.xz" not in site.asked


def test_a_toolkit_that_cannot_build_a_kernel_is_not_used_and_none_is_tried_twice(user, site):
    user.pretend_torch("11.8")
    broken = unpack(user, user.folder / "cuda", without=["bin/ptxas"])
    user.env.update(CUDA_HOME=broken, PROOFS=user.folder / "proofs")
    own = user.toolkits / "cuda-11.8"
    assert user.run(*install(site.url)).stdout == f"export CUDA_HOME={own}\n"
    assert home_of_builds(user) == own.resolve()
    assert "link a kernel: sh: 1: ptxas: not found" in user.opkiln("toolkit", "ls").stdout
    assert str(own.resolve()) in (user.folder / "proofs").read_text()

    (user.folder / "proofs").unlink()
    user.run(*install(site.url))
    assert not (user.folder / "proofs").exists()

    user.write(broken / "bin/ptxas", "")
    assert f"{broken} (CUDA_HOME), chosen" in user.opkiln("toolkit", "ls", "--prove").stdout


def test_a_proof_of_version_1_is_read(user, site):
    user.run(*install(site.url, "11.8"), PATH="/usr/bin:/bin")
    (proof,) = user.folder.glob("data/opkiln/proofs/v1/*/*")
    shutil.copy(Path(__file__).with_name("fixtures") / "v1/proof.json", proof)
    assert "link a kernel: sh: 1: cicc: not found" in user.opkiln("toolkit", "ls").stdout


def test_a_compiler_whose_headers_nvcc_refuses_is_passed_over(user, site):
    clash = "/usr/include/bits/mathcalls.h(79): error: exception specification is incompatible"
    newest = user.script("bin/g++", f"[ $1 = --version ] || {{ echo '{clash}'; exit 2; }}")
    older = user.script("bin/g++-24", 'exec /usr/bin/g++ "$@"')
    user.env["PATH"] = f"{newest.parent}:/usr/bin:/bin"
    assert user.run(*install(site.url, "11.8")).stdout.endswith(f" CXX={older}\n")
    assert clash in user.run(*install(site.url, "11.8"), status=1, NVCC_CCBIN=newest).stderr


def test_a_toolkit_whose_libraries_failed_to_download_is_never_seen(user, site):
    user.pretend_torch("11.8")
    del site.files["libcusparse.tar.xz"]
    user.run(*install(site.url), status=1)
    assert "cuda_nvcc.tar.xz" in site.asked
    assert "11.8" not in [each["cuda"] for each in user.report("toolkit", "ls")["toolkits"]]


def test_a_node_on_which_nvcc_does_not_start_leaves_it_alone(user, site):
    nvcc = NVCC.replace("\n", '\n[ -z "$OTHER_NODE" ] || { echo no GLIBC_2.28; exit 1; }\n', 1)
    site.publish({**PARTS, "cuda_nvcc": {**PARTS["cuda_nvcc"], "bin/nvcc": nvcc}})
    user.run(*install(site.url, "11.8"))
    site.files = {}
    error = user.run(*install(site.url, "11.8"), status=1, OTHER_NODE=1).stderr
    assert "cannot be used on this machine: it does not run: no GLIBC_2.28" in error
    user.run(*install(site.url, "11.8"))


def test_each_kind_of_cpu_gets_a_toolkit_of_its_own(user, site):
    theirs = unpack(user, user.toolkits / "packages/cuda-11.8") / "bin/nvcc"
    (user.toolkits / "cuda-11.8").symlink_to("packages/cuda-11.8")
    program = bytearray(Path(shutil.which("true")).read_bytes())
    struct.pack_into("H", program, 18, 183 if platform.machine() == "x86_64" else 62)  # e_machine
    theirs.write_bytes(program)
    ours = user.toolkits / platform.machine() / "cuda-11.8"
    assert user.run(*install(site.url, "11.8")).stdout == f"export CUDA_HOME={ours}\n"
    assert theirs.read_bytes() == program
