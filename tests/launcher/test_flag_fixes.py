"""Flags that a package fixed for another torch or nvcc, with the real nvcc."""

import pytest
from opkiln._packages.library import Library
from support import toolchains

KERNEL = "__global__ void fill(int* x) { *x = 1; }\n"
NEEDS_20 = "#if __cplusplus < 202002L\n#error C++20 or later is required\n#endif\n"


def gencode(*targets):
    pairs = [(f"compute_{name.partition('_')[2]}", name) for name in targets]
    return [word for arch, code in pairs for word in ("-gencode", f"arch={arch},code={code}")]


def targets_built(builder, *flags, **options):
    builder.write("kernel.cu", KERNEL)
    said = builder.cc(toolchains.nvcc(), "-c", "kernel.cu", *flags, **options).stderr
    return Library(str(builder.folder / "kernel.o")).targets(), said


def test_a_refused_target_is_dropped_and_that_is_said_once(builder):
    flags = gencode("sm_70", "sm_80")
    builder.write("kernel.cu", KERNEL)
    bare = builder.run(toolchains.nvcc(), "-c", "kernel.cu", *flags, status=1)
    assert "compute_70" in bare.stderr
    targets, said = targets_built(builder, *flags)
    assert (targets, said) == (
        {"sm_80"},
        "opkiln: leaving out sm_70, which nvcc 13.0 cannot build\n",
    )
    assert targets_built(builder, *flags) == ({"sm_80"}, "")
    assert builder.counts() == (1, 1)
    # Also where nothing is cached, and from nvcc's own variable.
    variables = {"NVCC_APPEND_FLAGS": " ".join(flags)}
    assert targets_built(builder, "--keep", **variables)[0] == {"sm_80"}
    only = builder.cc(toolchains.nvcc(), "-c", "kernel.cu", *gencode("sm_70"), status=1)
    assert only.stderr == bare.stderr


@pytest.mark.parametrize(
    "gpus, kept",
    [
        ("sm_86", {"sm_80", "compute_90"}),  # sm_87 is a Tegra's.
        ("sm_89 sm_75", {"sm_75", "sm_80", "compute_90"}),
        ("sm_120", {"sm_120", "compute_90"}),
        ("sm_90 compute_90", {"sm_90", "sm_90a", "compute_90"}),
    ],
)
def test_an_install_keeps_the_ptx_and_what_each_gpus_driver_would_pick(builder, gpus, kept):
    flags = [
        *gencode("sm_75", "sm_80", "sm_87", "sm_90a"),
        "-gencode=arch=compute_90,code=[sm_90,compute_90]",
    ]
    assert targets_built(builder, *flags, _OPKILN_GPUS=gpus)[0] == kept


def test_a_list_that_loses_nothing_keeps_its_key(builder):
    flags = [*gencode("sm_90", "sm_80"), "-O2"]
    targets_built(builder, *flags)
    assert targets_built(builder, *flags, _OPKILN_GPUS="sm_86 sm_90") == ({"sm_80", "sm_90"}, "")
    assert builder.counts() == (1, 1)


@pytest.mark.parametrize(
    "listed, built, notice",
    [
        (gencode("sm_70", "sm_75"), "sm_86", "also building for sm_86"),
        (gencode("sm_70", "sm_90"), "sm_86", "also building for sm_86"),
        (["-arch=sm_35"], "sm_86 compute_86", "also building for sm_86"),
        (["-arch", "compute_60", "-code=sm_60,sm_61"], "sm_86", "also building for sm_86"),
        (["--gpu-architecture=sm_75"], "sm_86 compute_75", "also building for sm_86"),
        (["-arch=compute_80", "-code=sm_80,sm_90"], "sm_80", "building only sm_80"),
        (gencode("sm_70", "sm_80", "sm_90"), "sm_80", "building only sm_80 of 3 targets"),
        (gencode("sm_89"), "sm_89", "none of that runs on sm_86"),
        (gencode("sm_90a"), "sm_90a", "none of that runs on sm_86"),
    ],
)
def test_the_gpu_is_added_only_to_older_generic_targets(builder, listed, built, notice):
    targets, said = targets_built(builder, *listed, _OPKILN_GPUS="sm_86")
    assert targets == set(built.split())
    assert notice in said and said.count("\n") == 1


def test_code_for_8_6_is_built_for_8_0(builder):
    assert targets_built(builder, *gencode("sm_86"), _OPKILN_GPUS="sm_80")[0] == {"sm_80"}


def test_a_cubin_that_is_added_to_ptx_has_the_ptxs_meaning(builder):
    builder.write("old.cu", f"#if __CUDA_ARCH__ > 750\n#error too new\n#endif\n{KERNEL}")
    builder.cc(toolchains.nvcc(), "-c", "old.cu", "-arch=sm_75", _OPKILN_GPUS="sm_90")
    assert Library(str(builder.folder / "old.o")).targets() == {"sm_90", "compute_75"}


@pytest.mark.parametrize("flags", [[], ["-arch=native"], ["-arch", "all-major"]])
def test_a_command_that_leaves_its_targets_open_gets_the_gpus(builder, flags):
    built = targets_built(builder, *flags, _OPKILN_GPUS="sm_80 sm_90")
    assert built == ({"sm_80", "sm_90", "compute_90"}, "")


def test_a_device_link_is_for_the_gpus_that_its_objects_got(builder):
    targets_built(builder, "-rdc=true", "-arch=sm_35", _OPKILN_GPUS="sm_90")
    link = [toolchains.nvcc(), "-dlink", "-arch=sm_35", "kernel.o", "-o", "linked.o"]
    builder.cc(*link, _OPKILN_GPUS="sm_90")
    assert "sm_90" in Library(str(builder.folder / "linked.o")).targets()


@pytest.mark.parametrize("flag, target", [("-arch=sm_35", "sm_80"), ("-arch=sm_75", "sm_75")])
def test_a_command_that_makes_one_image_keeps_one_target(builder, flag, target):
    builder.write("kernel.cu", KERNEL)
    variables = {"_OPKILN_GPUS": "sm_80 sm_90", "_OPKILN_JOURNAL": builder.write("journal", "")}
    builder.cc(toolchains.nvcc(), "-ptx", "kernel.cu", flag, **variables)
    assert f".target {target}".encode() in builder.read("kernel.ptx")


def test_the_code_that_is_kept_is_the_same(builder):
    def cubin():
        image = builder.read("kernel.o")
        start = image.index(b"\x7fELF", 4)
        return image[start : start + 2048]

    flags = [*gencode("sm_80", "sm_90"), "--no-compress"]
    targets_built(builder, *flags)
    whole = cubin()
    assert targets_built(builder, *flags, _OPKILN_GPUS="sm_86")[0] == {"sm_80"}
    assert cubin() == whole


@pytest.mark.parametrize("compiler, source", [("g++", "a.cpp"), ("nvcc", "a.cu")])
def test_the_standard_is_raised_for_torchs_headers(builder, compiler, source):
    builder.write("site/torch/include/ATen/ATen.h", NEEDS_20)
    builder.write(source, "#include <ATen/ATen.h>\n")
    program = toolchains.nvcc() if compiler == "nvcc" else compiler
    command = [program, "-Isite/torch/include", "-std=c++17", "-c", source]
    assert "C++20 or later" in builder.run(*command, status=1).stderr
    assert "-std=c++20 takes the place of -std=c++17" in builder.cc(*command).stderr
    builder.write(source, "int concept;\n")  # Which only C++17 accepts.
    assert builder.cc(*command).stderr == ""


def test_nvcc_gets_a_host_compiler_that_it_accepts(builder):
    for name in ("gcc", "g++"):
        builder.script(f"new/{name}", f'exec /usr/bin/{name} -U__GNUC__ -D__GNUC__=99 -w "$@"')
    path = f"{builder.folder}/new:/usr/bin:/bin"
    builder.write("kernel.cu", KERNEL)
    bare = builder.run(toolchains.nvcc(), "-c", "kernel.cu", status=1, PATH=path)
    assert "unsupported GNU version" in bare.stderr
    targets, said = targets_built(builder, *gencode("sm_80"), PATH=path)
    assert targets == {"sm_80"}
    assert "so its host compiler is /usr/bin/" in said


def test_line_tables_keep_no_folder_in_a_packages_object(builder):
    source = builder.write("kernel.cu", KERNEL)

    def holds_folder(**variables):
        builder.cc(toolchains.nvcc(), "-lineinfo", "-no-compress", "-c", source, **variables)
        return bytes(builder.folder) in (builder.folder / "kernel.o").read_bytes()

    package = {"_OPKILN_PACKAGE": "scan", "_OPKILN_PACKAGE_ROOT": builder.folder}
    assert holds_folder() and not holds_folder(**package)
    assert holds_folder(**package, NVCC_APPEND_FLAGS="-lineinfo")
