"""The embedded Clang compiles a binding only where that gives what g++ would."""

import shutil

import pytest
from support.extensions import Project, source
from support.node import Node, wait_until

HEADER = "torch headers"
EXTENSION, TYPES = "#include <torch/extension.h>\n", "#include <torch/types.h>\n"
NAMED = {"CXX": "g++"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("bindings"), CXX=None)
    yield Project(node).admit_clang()
    node.stop()


@pytest.fixture
def project(make_node):
    return Project(make_node(CXX=None)).admit_clang()


def outcome(project, start, expression, *others, env=None, **options):
    """Its value, and whether Clang compiled it."""
    answer = f'extern "C" int answer() {{ int v = {expression}; return 2 * v + by_clang(); }}\n'
    project.write("main.cpp", f"{start}\n{answer}")
    command = project.command("main.cpp", *others, **options)
    loaded = project.node.run(*command, OPKILN_VERBOSE=1, **env or {})
    print(*(line for line in loaded.stderr.splitlines() if " is left to " in line))
    return divmod(int(loaded.stdout), 2)


def case(name, start, expression="base()", *flags):
    return pytest.param(
        start if "<torch/" in start else EXTENSION + start, expression, flags, id=name
    )


PAIR = "int pair(int a, int b) { return 10 * a + b; }\n"
TAKEN = [
    case("plain", ""),
    case("flags", "", "base() + OWN", "-O3", "-Wall", "-DOWN=2", "-fvisibility=default", "-Iinc"),
    case("after other headers", f'#include <queue>\n#include "own.h"\n{EXTENSION}', "OWN"),
    case("a part of torch", TYPES, "overloaded(1L)"),
    case("no initialiser of another part", TYPES, '!getenv("STARTED")'),
    case("an initialiser of its part", "", '!getenv("STARTED")'),
    case("a macro that torch repeats", "", "SELF_DEFINED", "-DSELF_DEFINED"),
    case("a macro of a part that it leaves out", TYPES, "base()", "-DLEVEL=2"),
    case("a macro after the headers", "#undef BASE\n#define BASE 41", "base() + BASE"),
    case("the compiler's identity", "#ifndef __clang__\n#define V __GNUC__\n#endif", "V"),
    case("the level of optimising", "#ifdef __OPTIMIZE__\n#error\n#endif"),
    case("pybind11's ABI", "", "pybind11::abi()"),
    case("unused OpenMP", "", "_OPENMP", "-fopenmp"),
    case("a few floats", "float f(float p) { return 1 / (1 - p); }", "int(1000 * f(0.3f))"),
    case("unused numerical code", "inline void f(float* x) { for (;;) *x++ *= 2; }"),
    case(
        "operands that are wrapped",
        "#include <optional>\nusing O = std::optional<int>;\n"
        "int g(O a, O b) { return *a + *b; } int f(int& i) { return g(i, i); } int n = 2;",
        "f(n)",
    ),
    case("operands that only read", f"{PAIR}at::Tensor t;", "pair(t.size(), pair(1, t.size()))"),
    case(
        "operands in braces", "struct P { P(int, int b) : v(b) {} int v; }; int i;", "P{i++, i++}.v"
    ),
]
LEFT = [
    case("a macro first", f"#define BASE 41\n{EXTENSION}"),
    case("a macro in a header", f'#include "base41.h"\n{EXTENSION}'),
    case("a macro in a flag", "", "base()", "-DBASE=41"),
    case("a macro in a condition", "", "level()", "-DLEVEL=2"),
    case("a forced header", "", "base()", "-include", "base41.h"),
    case("a header that hides torch's", "", "base()", "-Ishadow"),
    case("a pragma first", f"#pragma pack(1)\n{EXTENSION}"),
    case("an overload that it cannot see", TYPES, "overloaded(1)"),
    case("a using that it cannot see", TYPES, "int(10 * abs(-1.5))"),
    case("a macro that it cannot see", f"{TYPES}#ifndef ONLY_IN_EXTENSION\nint x;\n#endif"),
    case("a caster", "template <class T> struct pybind11::type_caster<T*> {};"),
    case("a feature test", "#if __has_builtin(__builtin_assume)\n#endif"),
    case(
        "the function's name",
        "template <class T> int f() { return __PRETTY_FUNCTION__[9]; }",
        "f<int>()",
    ),
    case("a type's number", "", "c10::get_type_index<int>()"),
    case("order of calls", f"{PAIR}int n; int next() {{ return ++n; }}", "pair(next(), next())"),
    case("order of increments", f"{PAIR}int f(int i) {{ return pair(i++, i); }}", "f(1)"),
    case(
        "order through a lambda",
        f"{PAIR}int f(int i) {{ auto g = [&] {{ return ++i; }}; return pair(g(), i); }}",
        "f(1)",
    ),
    case(
        "order through a pointer",
        f"{PAIR}int g(int* p) {{ return ++*p; }} int f(int i) {{ return pair(g(&i), i); }}",
        "f(1)",
    ),
    case(
        "order of a move",
        "#include <string>\nint g(std::string, int n) { return n; }\n"
        "int f(std::string s) { return g(std::move(s), s.size()); }",
        'f("abc")',
    ),
    case("order of tensors' changes", f"{PAIR}at::Tensor t;", "pair(t.add_(1), t.size())"),
    case("order of random numbers", PAIR, "pair(at::randn(), at::randn())"),
    case("a loop over elements", "void f(int* x, int n) { while (n--) x[n] *= 2; }"),
    case("a sum", "float f(int n) { float s = 0; while (n--) s += n; return s; }"),
    case("a template's sum", "float f(float* x) { return at::sum(x, 3); }"),
    case("a sine", "#include <cmath>\ndouble f(double x) { return std::sin(x); }"),
    case("SIMD", "#include <xmmintrin.h>\nvoid f(float* x) { _mm_store_ps(x, _mm_setzero_ps()); }"),
    case("parallel_for", "void f() { at::parallel_for([] {}); }"),
    case(
        "OpenMP", "void f() {\n#pragma omp simd\nfor (int i = 0; i < 2; ++i) {}\n}", "1", "-fopenmp"
    ),
    case(
        "OpenMP in a macro",
        'void f() { _Pragma("omp simd") for (int i = 0; i < 2; ++i) {} }',
        "1",
        "-fopenmp",
    ),
    case("an optimising pragma", '#pragma GCC optimize("O3")'),
    case("an attribute of g++'s", '__attribute__((optimize("O3"))) void f() {}'),
    case("no return", "int f() {}"),
    case(
        "a symbol with an expression",
        "template <class T> auto f(T t) -> decltype(t + 1) { static int n; return ++n; }",
        "f(1)",
    ),
    case("what only g++ accepts", "int f() { return __builtin_has_attribute(f, cold); }"),
    *(
        case(flag, "", "base()", flag)
        for flag in ("-g", "-ffast-math", "-mfma", "-Werror", "-fpermissive")
    ),
]


def check(project, start, expression, flags, by_clang):
    project.write("own.h", "#define OWN 3\n")
    project.write("base41.h", "#define BASE 41\n")
    project.write("inc/unrelated.h", "")
    project.write("shadow/c10/base.h", "inline int base() { return 41; }\n")
    ours = outcome(project, start, expression, cflags=flags)
    value, _ = plain = outcome(project, start, expression, cflags=flags, env=NAMED)
    assert (ours, plain) == ((value, by_clang), (value, 0))


@pytest.mark.parametrize(("start", "expression", "flags"), TAKEN)
def test_clang_takes_it_with_the_one_header(shared, start, expression, flags):
    check(shared, start, expression, flags, by_clang=1)
    assert [row["kind"] for row in shared.node.report("ls")].count("header") == 1


@pytest.mark.parametrize(("start", "expression", "flags"), LEFT)
def test_gcc_keeps_it(shared, start, expression, flags):
    check(shared, start, expression, flags, by_clang=0)


def test_a_template_has_one_variable_in_the_objects_of_both_compilers(shared):
    registry = """
        namespace n { struct T {}; }
        int key(n::T, n::T, float);
        template <class F, F f> struct Registry { static int& get() { static int v; return v; } };
        #define SLOT Registry<decltype(&key), key>::get()
    """
    shared.write("other.cpp", f"{registry}\nstatic int set = SLOT = 7;")
    assert outcome(shared, EXTENSION + registry, "SLOT", "other.cpp") == (7, 1)


def test_an_error_is_in_gccs_words(shared):
    shared.write("main.cpp", source("missing"))
    assert "was not declared in this scope" in shared.error("main.cpp")


def test_a_link_that_fails_is_left_to_gcc(project):
    start = f"{EXTENSION}#include <c10/odd.h>"
    odd = "int absent();\n#ifdef __clang__\n#define ODD absent()\n#else\n#define ODD 5\n#endif\n"
    project.write("torch/include/c10/odd.h", odd)
    for _ in range(2):
        assert outcome(project, start, "ODD", ldflags=["-Wl,-z,defs"]) == (5, 0)
    assert project.built() == ["ext", "ext main.cpp", "ext main.cpp", HEADER]


def test_edits_of_any_header_are_heard(project):
    project.write("own.h", "#define OWN 1\n")
    start = f'{EXTENSION}#include "own.h"'
    assert outcome(project, start, "base() + OWN") == (41, 1)
    project.built()
    project.write("own.h", "#define OWN 2\n")
    assert outcome(project, start, "base() + OWN") == (42, 1)
    assert project.built() == ["ext", "ext main.cpp"]
    project.write("torch/include/c10/base.h", "inline int base() { return 50; }\n")
    assert outcome(project, start, "base() + OWN") == (52, 1)
    assert project.built() == ["ext", "ext main.cpp", HEADER]


def test_the_systems_headers_are_among_its_inputs(project):
    """-B adds a folder to those that are built into g++."""
    folder = project.write("system/include/c10_system.h", "#define SYSTEM 1\n").parents[1]
    project.write(
        "torch/include/c10/base.h", "#include <c10_system.h>\nint base() { return SYSTEM; }"
    )
    assert outcome(project, EXTENSION, "base()", cflags=[f"-B{folder}"]) == (1, 1)
    project.write("system/include/c10_system.h", "#define SYSTEM 2\n")
    assert outcome(project, EXTENSION, "base()", cflags=[f"-B{folder}"]) == (2, 1)


def test_headers_that_clang_cannot_read_are_tried_once(project):
    project.write("torch/include/torch/script.h", "#error")
    assert [outcome(project, EXTENSION, value) for value in "12"] == [(1, 0), (2, 0)]
    assert project.built().count(HEADER) == 1


@pytest.mark.parametrize("harm", ["delete", "truncate"])
def test_a_lost_file_is_unpacked_again(project, harm):
    outcome(project, EXTENSION, "1")
    (file,) = project.node.store.glob("files/torch.*")
    file.unlink()
    if harm == "truncate":
        file.write_text("CPCH")
    assert outcome(project, EXTENSION, "2") == (2, 1)
    assert project.built().count(HEADER) == 1


def test_a_small_store_does_without(project):
    assert outcome(project, EXTENSION, "1", env={"OPKILN_MAX_SIZE": "500M"}) == (1, 0)


def test_it_comes_from_the_team_into_another_folder_and_has_nothing_of_its_maker(
    make_node, tmp_path
):
    remote = {"OPKILN_REMOTE": (tmp_path / "team").as_uri(), "CXX": None}
    maker = Project(make_node(OPKILN_SIGNING_KEY=tmp_path / "team.key", **remote), "SECRET")
    reader = Project(make_node(OPKILN_TRUSTED_KEYS=tmp_path / "team.pub", **remote))
    maker.node.opkiln("keygen", tmp_path / "team")
    flags = ["-DSECRET=SECRET", "-ISECRET", "-Wno-SECRET"]
    assert outcome(maker.admit_clang(), f"// SECRET\n{EXTENSION}", "1", cflags=flags) == (1, 1)
    wait_until(lambda: maker.node.stats()["queued_uploads"] == 0)
    shutil.rmtree(maker.folder)
    assert outcome(reader.admit_clang(), EXTENSION, "base()", name="other") == (40, 1)
    assert reader.built() == ["other", "other main.cpp"]
    (file,) = reader.node.store.glob("files/torch.*")
    assert b"SECRET" not in file.read_bytes() and b"opkiln/clang" not in file.read_bytes()


def test_prewarm_makes_it(project, make_node):
    outcome(project, EXTENSION, "1", env={"OPKILN_RECORD": "list.toml"})
    project.node, recorded = make_node(CXX=None), project.node.folder / "list.toml"
    project.node.opkiln("prewarm", "--file", recorded)
    assert outcome(project, EXTENSION, "2") == (2, 1)
    assert project.built() == ["ext", "ext main.cpp"]


def test_a_plain_command_gets_the_compilers_own_object(project):
    project.write("main.cpp", source("by_clang()"))
    command = ["g++", "-fPIC", "-Itorch/include", "-Ipython", "-c", "main.cpp", "-o"]
    project.node.opkiln("cc", *command, "ours.o", cwd=project.folder)
    project.node.run(*command, "plain.o", cwd=project.folder)
    assert (project.folder / "ours.o").read_bytes() == (project.folder / "plain.o").read_bytes()
