"""What is built again, and what is not."""

import os
import shutil
import time

import pytest
from support.compilers import WatchedCompiler
from support.extensions import Project, source
from support.node import wait_until

MAIN = source("VALUE + other()", '"util.h"')
UTIL = "#include <deep.h>\nint other();\n"
FILES = ("main.cpp", "sub/main.cpp")
FLAGS = ["-Ifirst", "-Isecond"]


def fill(project):
    project.write("main.cpp", MAIN)
    project.write("util.h", UTIL)
    project.write("second/deep.h", "#define VALUE 1\n")
    project.write("sub/main.cpp", "#include <c10/base.h>\nint other() { return base(); }\n")
    return project


def answer(project, **options):
    return project.answer(*FILES, **{"cflags": FLAGS, **options})


@pytest.fixture
def built(project):
    assert answer(fill(project)) == 41
    assert project.built() == ["ext", "ext main.cpp", "ext main.cpp"]
    return project


def test_a_warm_load_is_one_lookup(built):
    hits = built.node.stats()["local_hits"]
    (built.folder / "util.h").touch()
    assert answer(built) == 41
    assert (built.built(), built.node.stats()["local_hits"]) == ([], hits + 1)


def test_an_edit_rebuilds_one_file_and_the_link(built):
    built.write("main.cpp", MAIN.replace("VALUE", "2"))
    assert answer(built) == 42
    assert built.built() == ["ext", "ext main.cpp"]


@pytest.mark.parametrize(
    ("header", "old", "new"),
    [("second/deep.h", "1", "2"), ("torch/include/c10/base.h", "40", "41")],
)
def test_a_header_changes_with_size_and_mtime_kept(built, header, old, new):
    path = built.folder / header
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(built) == 42
    assert built.built() == ["ext", "ext main.cpp"]


def test_new_headers_shadow_old_ones(built):
    built.write("first/deep.h", "#define VALUE 2\n")
    assert answer(built) == 42
    built.write("second/c10/base.h", "inline int base() { return 50; }\n")
    assert answer(built) == 52


def test_another_checkout_with_another_torch_folder_hits(built):
    assert answer(fill(Project(built.node, "else where"))) == 41
    assert built.built() == []


def test_another_abi_flag_or_torch_library_gets_its_own_build(project):
    project.write("main.cpp", source("_GLIBCXX_USE_CXX11_ABI", "<c10/base.h>"))
    for abi in (0, 1, 0):
        assert project.answer("main.cpp", cflags=[f"-D_GLIBCXX_USE_CXX11_ABI={abi}"]) == abi
    assert project.built().count("ext") == 2
    project.write("torch/lib/libtorch_cpu.so", "build 2")
    project.answer("main.cpp", cflags=["-D_GLIBCXX_USE_CXX11_ABI=0"])
    assert "ext" in project.built()


def test_a_miss_says_what_differs(built):
    def reason(**options):
        return built.error(*FILES, **{"cflags": FLAGS, **options}, env={"OPKILN_NO_COMPILE": 1})

    assert "C++ flags -fPIC -O2, was -fPIC" in reason(cflags=[*FLAGS, "-O2"])
    assert "Python .cpython-312.so, was" in reason(python_abi=".cpython-312.so")
    built.write("second/deep.h", "#define VALUE 2\n")
    assert "header deep.h changed" in reason()
    built.write("torch/lib/libtorch_cpu.so", "build 2")
    assert "torch's build changed" in reason()


@pytest.mark.parametrize("env", [{"OPKILN_NO_COMPILE": 1}, {"PATH": "/nowhere"}])
def test_a_warm_load_needs_no_compiler(built, env):
    assert answer(built, env=env) == 41
    built.write("second/deep.h", "#define VALUE 2\n")
    remedy = "opkiln prewarm" if "OPKILN_NO_COMPILE" in env else "Install g++"
    assert remedy in built.error(*FILES, cflags=FLAGS, env=env)


def test_the_callers_compiler_and_variables_count(project):
    project.write("main.cpp", "#include <value.h>\n" + source("VALUE", "<c10/base.h>"))
    project.write(
        "a/value.h", "#ifdef __clang__\n#define VALUE 1\n#else\n#define VALUE 2\n#endif\n"
    )
    project.write("b/value.h", "#define VALUE 3\n")
    for compiler, folder, expected in [("clang++-19", "a", 1), ("g++", "a", 2), ("g++", "b", 3)]:
        env = {"CXX": compiler, "CPATH": project.folder / folder}
        assert project.answer("main.cpp", env=env) == expected


@pytest.mark.skipif("avx2" not in open("/proc/cpuinfo").read(), reason="needs AVX2")  # noqa: SIM115
def test_native_is_the_callers_cpu(project):
    project.write("main.cpp", "#ifndef __AVX2__\n#define __AVX2__ 0\n#endif\n" + source("__AVX2__"))
    assert project.answer("main.cpp", cflags=["-march=native"]) == 1
    assert project.answer("main.cpp", cflags=["-march=native"], env={"OPKILN_CPU": "x86-64"}) == 0


def test_a_static_library_goes_by_its_contents(project):
    project.write("main.cpp", "int part();\n" + source("part()", "<c10/base.h>"))
    for value in (1, 2):
        project.write("part.cpp", f"int part() {{ return {value}; }}")
        project.node.run("g++", "-fPIC", "-c", "part.cpp", cwd=project.folder)
        project.node.run("ar", "rcs", "libpart.a", "part.o", cwd=project.folder)
        assert project.answer("main.cpp", ldflags=["-L.", "-lpart"]) == value
    assert project.built() == ["ext", "ext", "ext main.cpp"]


def test_a_source_that_tells_the_time_is_never_cached(project):
    project.write("main.cpp", source("sizeof __TIME__", "<c10/base.h>"))
    for _ in range(2):
        assert project.answer("main.cpp") == 9
        assert project.built() == ["ext", "ext main.cpp"]


@pytest.mark.parametrize("header", ["value.h", "torch/include/value.h"])
def test_a_header_edited_during_the_compile_is_not_cached(project, header):
    compiler = WatchedCompiler(project.node)
    project.write("main.cpp", source("VALUE", '"value.h"'))
    path = project.write(header, "#define VALUE 1\n")
    compiler.does("after", f"echo '#define VALUE 2' > '{path}'")
    assert project.answer("main.cpp") == 1
    compiler.does("after", "")
    assert project.answer("main.cpp") == 2


def test_all_ranks_share_one_compile_of_each_source(project):
    compiler = WatchedCompiler(fill(project).node)
    compiler.hold()
    ranks = [project.node.start(*project.command(*FILES, cflags=FLAGS), MAX_JOBS=2) for _ in "1234"]
    compiler.wait_for(2)  # Both at once.
    time.sleep(0.3)
    compiler.release()
    assert [rank.communicate()[0] for rank in ranks] == ["41\n"] * 4
    assert project.built() == ["ext", "ext main.cpp", "ext main.cpp"]


def test_failures_name_their_cause_and_are_not_remembered(project):
    assert "cannot read" in project.error("main.cpp")
    project.write("main.cpp", source("VALUE", '"value.h"'))
    assert "main.cpp:1:10: fatal error: value.h" in project.error("main.cpp")
    project.write("value.h", "#define VALUE 1\n")
    assert "cannot link ext" in project.error("main.cpp", ldflags=["-lnowhere"])
    assert project.answer("main.cpp") == 1


def test_odd_paths_and_defines_stay_text(node):
    project = Project(node, "a b,$(touch x)'\"#=é")
    project.write("in c/value.h", "#define VALUE 1\n")
    project.write("m n.cpp", source("VALUE + sizeof TEXT", "<value.h>"))
    assert project.answer("m n.cpp", cflags=["-Iin c", '-DTEXT="$HOME; `a`"']) == 12


def test_a_team_shares_objects_and_libraries(make_node, tmp_path):
    remote = {"OPKILN_REMOTE": (tmp_path / "team").as_uri()}
    builder = Project(make_node(OPKILN_SIGNING_KEY=tmp_path / "team.key", **remote))
    reader = Project(make_node(OPKILN_TRUSTED_KEYS=tmp_path / "team.pub", **remote))
    builder.node.opkiln("keygen", tmp_path / "team")
    for project in (builder, reader):
        project.write("main.cpp", source("base()"))
    assert builder.answer("main.cpp") == 40
    wait_until(lambda: builder.node.stats()["queued_uploads"] == 0)
    assert len(list(tmp_path.glob("team/v1/keys/*"))) == 2
    shutil.rmtree(builder.folder)
    assert reader.answer("main.cpp", env={"PATH": "/nowhere"}) == 40
    assert (reader.built(), reader.node.stats()["remote_hits"]) == ([], 1)


def test_reordered_sources_are_only_linked_again_and_serve_where_that_is_not_allowed(built):
    assert built.answer(*FILES[::-1], cflags=FLAGS, env={"OPKILN_NO_COMPILE": 1}) == 41
    assert built.built() == []
    assert built.answer(*FILES[::-1], cflags=FLAGS) == 41
    assert built.built() == ["ext"]


def test_static_constructors_run_in_the_order_of_the_sources(project):
    project.write("a.cpp", 'int last; int a = last = 1; extern "C" int answer() { return last; }')
    project.write("b.cpp", "extern int last; int b = last = 2;")
    assert [project.answer(*order) for order in (["a.cpp", "b.cpp"], ["b.cpp", "a.cpp"])] == [2, 1]


def test_explain_knows_an_extension_by_its_latest_load(built):
    assert built.node.opkiln("explain", "ext").stdout.startswith("hit: ext")
    built.write("second/deep.h", "#define VALUE 2\n")
    assert "header deep.h changed" in built.node.opkiln("explain", "ext", status=1).stdout
    assert built.built() == []


def test_ranks_share_a_build_that_cannot_be_cached(project):
    compiler = WatchedCompiler(project.node)
    project.write("main.cpp", source("sizeof __TIME__", "<c10/base.h>"))
    compiler.hold()
    ranks = [project.node.start(*project.command("main.cpp")) for _ in range(3)]
    for rank in ranks:
        assert "main.cpp" in rank.stderr.readline()
    compiler.release()
    assert [rank.communicate()[0] for rank in ranks] == ["9\n"] * 3
    assert len(compiler.started()) == 1


BESIDE = """
#include <fstream>
#include <string>
inline int number_beside(std::string path) {
  int number = 0;
  std::ifstream(path.substr(0, path.rfind('/')) + "/number") >> number;
  return path[0] == '/' ? number : -1;
}
"""


@pytest.mark.parametrize("user", ["main.cpp", "here.h"])
def test_file_macro_leads_to_each_checkouts_own_data(node, user):
    for number in (1, 2, 2):
        project = Project(node, f"checkout {number}")
        project.write("number", str(number))
        project.write("here.h", BESIDE + "const char* here = __FILE__;" * (user == "here.h"))
        path = "here" if user == "here.h" else "__FILE__"
        project.write("main.cpp", source(f"number_beside({path})", '"here.h"'))
        assert project.answer("main.cpp") == number
    assert project.built().count("ext") == 2


def test_file_macro_is_whole_where_it_is_passed_on_with_its_line(node):
    project = Project(node)
    project.write("size.h", "inline int size(const char* s, int) { return __builtin_strlen(s); }")
    main = project.write("main.cpp", source("size(__FILE__, __LINE__)", '"size.h"'))
    assert project.answer("main.cpp") == len(str(main))


def test_file_macro_in_a_message_leaves_a_build_shared(node):
    for name in ("one", "two"):
        project = Project(node, name)
        message = 'fprintf(stderr, "at %s:%d", __FILE__, __LINE__)'
        project.write("main.cpp", source(message, "<cstdio>"))
        project.answer("main.cpp")
    assert project.built() == ["ext", "ext main.cpp"]
