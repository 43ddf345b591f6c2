"""A wheel's compiles are put off until the link, and no build can tell."""

import re
import shutil
import signal
import textwrap
from pathlib import Path

import pytest
from support.installs import wheels
from support.node import wait_until

# Only files with torch's headers are worth putting off.
WITH_HEADERS = "flags += [f'-I{torch.__path__[0]}/include', '-fPIC']\n"
HELPERS = """
import os, pathlib, subprocess
def sh(*command):
    return subprocess.run(command, capture_output=True, text=True)
def cc(source, made):
    return sh("gcc", *flags, "-c", source, "-o", made).returncode
"""
FILES = {"extra.c": '#include "value.h"\nint extra(void) { return VALUE; }\n'}
FILES["value.h"] = "#define VALUE 7\n"
# Says that it has begun, and succeeds only if `count` of its like run at the same time.
MEETING_COMPILER = """
case "$*" in *" -c "*meet*)
  touch {folder}/$$
  for i in $(seq 300); do [ $(ls {folder} | wc -l) -ge {count} ] && exec gcc "$@"; sleep 0.1; done
  exit 1;;
esac
exec gcc "$@"
"""


@pytest.fixture
def build(make_venv, index, tmp_path):
    """Installs a package whose setup.py does `steps` first. Returns the number of its runs."""
    venv, runs = make_venv(), tmp_path / "runs"

    def install(steps, files=(), **options):
        steps = f"open('{runs}', 'a').write('x')\n{textwrap.dedent(steps)}"
        setup = f"{WITH_HEADERS}{HELPERS}def before():\n{textwrap.indent(steps, '    ')}\n"
        index.sdist("scan", setup=setup, files={**FILES, **dict(files)})
        install.said = venv.own("install", "-v", "scan", **options).stderr
        return len(runs.read_text())

    install.venv = venv
    return install


def test_a_plain_build_runs_once_and_its_objects_are_cached(build):
    steps = "cc('extra.c', 'extra.o'); assert os.path.islink('extra.o'); link.append('extra.o')"
    assert build(steps) == 1
    assert "2 of 2 files done, 0 from the cache" in build.said
    assert build.venv.value("scan.lib.extra()") == "7"
    again = build.venv.own("install", "--reinstall-package", "scan", "scan", CMAKE_UNUSED="1")
    assert "2 of 2 files done, 2 from the cache" in again.stderr


WAYS_TO_THE_LINK = {
    "an archive": """
        sh("ar", "rcs", "libextra.a", "extra.o")
        link.extend(["-Wl,-u,extra", "libextra.a"])""",
    "a link without the launcher": "sh('ld', '-r', 'extra.o', '-o', 'r.o'); link.append('r.o')",
    "a copy": "sh('cp', 'extra.o', 'copy.o'); link.append('copy.o')",
    "a look at its symbols": """
        link.append("extra.o")
        flags.append(f"-DOPTION={int('T extra' not in sh('nm', 'extra.o').stdout)}")""",
    "a changed header": "open('value.h', 'w').write('#define VALUE 8'); link.append('extra.o')",
    "a changed source": "open('extra.c', 'w').write('int extra() {}'); link.append('extra.o')",
    "a deleted source": "os.unlink('extra.c'); link.append('extra.o')",
}
HARMLESS_WAYS = {
    "a new name": "os.rename('extra.o', 'moved.o'); link.append('moved.o')",
    "a response file": "open('objects', 'w').write('extra.o'); link.append('@objects')",
    "a partial link": "sh('gcc', '-r', 'extra.o', '-o', 'r.o'); link.append('r.o')",
    "a program that is run": """
        open("main.c", "w").write("int extra(void); int main() { return extra(); }")
        sh("gcc", "main.c", "extra.o", "-o", "main")
        flags.append(f"-DOPTION={sh('./main').returncode - 7}")
        link.append("extra.o")""",
}


@pytest.mark.parametrize("way", [*WAYS_TO_THE_LINK, *HARMLESS_WAYS])
def test_the_library_gets_the_object_that_was_asked_for(build, way):
    steps = textwrap.dedent({**WAYS_TO_THE_LINK, **HARMLESS_WAYS}[way])
    runs = build(f"cc('extra.c', 'extra.o')\n{steps}")
    assert build.venv.value("scan.lib.extra(), scan.lib.option()") == "7 0"
    assert runs == (1 if way in HARMLESS_WAYS else 2)
    is_edit = way.endswith(("header", "source"))
    reason = "failed at its link" if is_edit else "has an object that the build read"
    assert (f"building scan again, since extra.c {reason}" in build.said) == (runs == 2)


def test_a_changed_header_that_a_macro_names(build):
    source = '#define NAME "value.h"\n#include NAME\nint extra(void) { return VALUE; }\n'
    steps = "cc('extra.c', 'extra.o'); sh('sleep', '0.05'); " + WAYS_TO_THE_LINK["a changed header"]
    build(steps, {"extra.c": source})
    assert build.venv.value("scan.lib.extra()") == "7"
    assert "since extra.c failed at its link: header value.h changed after" in build.said


def test_a_header_that_was_just_written_causes_no_second_run(build):
    source = '#define NAME "made.h"\n#include NAME\nint extra(void) { return VALUE; }\n'
    steps = "sh('cp', 'value.h', 'made.h'); os.stat('made.h'); os.utime('made.h')\n"
    assert (
        build(f"{steps}cc('extra.c', 'extra.o'); link.append('extra.o')", {"extra.c": source}) == 1
    )


@pytest.mark.parametrize("effect", ["-DOPTION=5", "-Dint=wrong"])
def test_a_probe_gets_the_compilers_answer(build, effect):
    steps = f"flags.extend(['{effect}'] * (cc('probe.c', 'probe.o') == 0))"
    build(steps, {"probe.c": "#include <no_such_feature.h>\n"})
    assert build.venv.value("scan.lib.option()") == "0"
    assert "building scan again, since probe.c " in build.said


def test_an_error_is_the_compilers_own_and_comes_at_its_step(build):
    build("sources.append('bad.c')", {"bad.c": "int bad = undeclared;\n"}, status=1)
    assert "bad.c:1:11: error:" in build.said and "undeclared" in build.said
    (log,) = build.venv.folder.glob("state/opkiln/logs/v1/scan.*.log")
    assert f"Its whole output is in {log}" in build.said
    assert "'-c', 'bad.c'" in log.read_text()


def test_a_folder_keeps_no_placeholder_and_an_editable_build_gets_none(make_venv, index):
    steps = "def before(): cc('extra.c', 'extra.o'); link.append('extra.o')"
    project = index.project("scan", setup=WITH_HEADERS + HELPERS + steps, files=FILES)
    venv = make_venv()
    venv.own("install", project)
    assert not (project / "extra.o").is_symlink()
    with (project / "backend.py").open("a") as backend:
        backend.write("build_editable = build_wheel\n")
        backend.write("prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel\n")
    venv.own("install", "-e", project)
    assert (project / "extra.o").read_bytes().startswith(b"\x7fELF")


MERGED = """
sources = ["a.cu", "b.cu"]
link = [f"-L{os.environ['CUDA_HOME']}/lib64", "-lcudart_static", "-lstdc++"]
flags = [f"-I{torch.__path__[0]}/include", "-arch=sm_90"]
def before():
    open(%r, "a").write("x")
"""
KERNEL = """
struct Value {{ static constexpr int is = {0}; }};
static __global__ void store(Value, int* x) {{ *x = Value::is; }}
extern "C" int value_{0}() {{ return Value::is; }}
"""


def test_an_install_merges_cuda_files_in_one_run(make_venv, index, tmp_path):
    files = {"a.cu": KERNEL.format(1), "b.cu": KERNEL.format(2)}
    own_limit = "import os; os.environ['MAX_JOBS'] = '10'"  # As gsplat's.
    index.sdist("scan", setup=own_limit + MERGED % str(tmp_path / "runs"), files=files)
    venv = make_venv()
    said = venv.own("install", "-v", "scan", "--arch", "9.0", MAX_JOBS="1").stderr
    assert "b.cu is part of a_and_1_more.cu" in said, said
    assert venv.value("scan.lib.value_1(), scan.lib.value_2()") == "1 2"
    assert (tmp_path / "runs").read_text() == "x"


SETUPTOOLS = """
import torch
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class Build(build_ext):
    def build_extension(self, extension):
        super().build_extension(extension)
        {afterwards}

setup(
    name="scan", version="1.0", packages=["scan"], cmdclass=dict(build_ext=Build),
    ext_modules=[
        Extension(f"scan.{{name}}", ["meet_a.c", "meet_b.c"], define_macros=[("VALUE", value)],
                  include_dirs=[torch.__path__[0] + "/include"])
        for name, value in [("one", "1"), ("two", "2")]
    ],
)
"""
LOADS_BOTH = """
import ctypes, glob
both = [ctypes.CDLL(it) for it in sorted(glob.glob(__path__[0] + "/*.so"))]
values = [(it.a(), it.b()) for it in both]
"""


def offer_two_extensions(index, afterwards="pass"):
    """They have the same sources, and so the same names for their objects."""
    for wheel in wheels().glob("setuptools-*"):
        index.offer("setuptools", shutil.copy(wheel, index.folder))
    files = {f"meet_{it}.c": f"int {it}(void) {{ return VALUE; }}\n" for it in "ab"}
    files["setup.py"] = SETUPTOOLS.format(afterwards=afterwards)
    files["pyproject.toml"] = '[build-system]\nrequires = ["setuptools"]\n'
    index.sdist("scan", files={**files, "scan/__init__.py": LOADS_BOTH})


def test_all_files_of_all_extensions_compile_at_once_without_ninja(make_venv, index, tmp_path):
    offer_two_extensions(index)
    (tmp_path / "met").mkdir()
    venv = make_venv()
    venv.script("bin/meeting-gcc", MEETING_COMPILER.format(folder=tmp_path / "met", count=4))
    said = venv.own("install", "scan", CC=venv.folder / "bin/meeting-gcc", MAX_JOBS="4").stderr
    assert "4 of 4 files done" in said and "not cached" not in said
    assert venv.value("scan.values") == "[(1, 1), (2, 2)]"


def test_ctrl_c_ends_the_compiles_of_held_links(make_venv, index, tmp_path):
    offer_two_extensions(index)
    (met := tmp_path / "met").mkdir()
    venv = make_venv()
    venv.script("bin/meeting-gcc", MEETING_COMPILER.format(folder=met, count=5))
    command = [venv.interpreter, "-m", "opkiln", "install", "scan"]
    install = venv.start(*command, CC=venv.folder / "bin/meeting-gcc", MAX_JOBS="2")
    wait_until(lambda: len(list(met.iterdir())) == 2)
    install.send_signal(signal.SIGINT)
    install.communicate()
    wait_until(lambda: not any(Path("/proc", it.name).exists() for it in met.iterdir()))
    assert install.returncode != 0 and len(list(met.iterdir())) == 2
    assert not (venv.site / "scan").exists()


def test_a_build_that_reads_each_library_gets_it_in_time(make_venv, index):
    read = "assert open(self.get_ext_fullpath(extension.name), 'rb').read(4) == b'\\x7fELF'"
    offer_two_extensions(index, read)
    venv = make_venv()
    said = venv.own("install", "-v", "scan").stderr
    assert re.search(r"again, since one\S*\.so was needed before the other extensions", said)
    assert venv.value("scan.values") == "[(1, 1), (2, 2)]"
