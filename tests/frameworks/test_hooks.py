"""`opkiln run`, `enable` and `disable`, and which imports they change. Little here needs torch."""

import json
import shutil
import signal
import sys
import textwrap
from pathlib import Path

import opkiln
import pytest
from opkiln._hooks import table
from support.node import COMMAND

PACKAGE = Path(opkiln.__file__).parent
WHERE = """
import importlib.util, sys
for name in sys.argv[1:]:
    spec = importlib.util.find_spec(name)
    print("absent" if not spec else "ours" if "_frameworks" in str(spec.origin) else "theirs")
"""
# Enough of torch to import the stand-ins.
TORCH = "Tensor = object\nfrom . import version"
BUILDER = """
    import os

    class OpBuilder:
        def __init__(self, name):
            self.name = name
        def sources(self):
            return [self.name + ".cpp"]
        def deepspeed_src_path(self, path):
            return os.path.join(os.path.dirname(__file__), path)
        def is_compatible(self):
            raise OSError("CUDA_HOME does not exist")
        def load(self, verbose=True):
            return "its own"
"""


def hooked(node, code, *arguments, options=(), python=sys.executable, **variables):
    command = python, "-c", textwrap.dedent(code), *arguments
    return node.opkiln("run", *options, "--", *command, **variables)


def where(node, *names, **options):
    return hooked(node, WHERE, *names, **options).stdout.split()


@pytest.fixture
def bare_python(node):
    """Of an environment with nothing in it."""
    node.run(sys.executable, "-m", "venv", "--without-pip", "venv")
    return node.folder / "venv/bin/python"


@pytest.fixture
def light_torch(node):
    node.write("torch/__init__.py", TORCH)
    return node.write("torch/version.py", "hip = None")


def test_installing_changes_no_import(node):
    names = "amp_C", "apex", "fused_layer_norm_cuda", "colossal_C"
    found = node.run(sys.executable, "-c", f"import opkiln\n{WHERE}", *names).stdout
    assert found.split() == ["absent"] * 4


def test_a_start_imports_nothing_else_and_keeps_the_path(node):
    code = "import json, sys; print(json.dumps([list(sys.modules), sys.path]))"
    plain_modules, plain_path = json.loads(node.python(code, PYTHONPATH="/a:/b").stdout)
    modules, path = json.loads(hooked(node, code, options=["--apex"], PYTHONPATH="/a:/b").stdout)
    assert set(modules) - set(plain_modules) <= {"_opkiln_hooks", "sitecustomize"}
    assert path == plain_path


def test_importing_a_served_module_starts_and_compiles_nothing(node):
    node.write("colossalai/__init__.py", "")
    hooked(node, "import amp_C, cpu_adam, colossal_C, colossalai._C.cpu_optim")
    assert not node.store.exists()
    node.opkiln("daemon", "status", status=1)


def test_apex_is_provided_only_on_request_and_where_there_is_none(node):
    assert where(node, "apex", "amp_C") == ["absent", "ours"]
    assert where(node, "apex", options=["--apex"]) == ["ours"]
    node.write("apex/README.md", "A clone of the repository is no package.")
    assert where(node, "apex", options=["--apex"]) == ["ours"]
    node.write("apex/__init__.py", "")
    assert where(node, "apex", options=["--apex"]) == ["theirs"]
    web_toolkit = node.write("apex/lib/libapex.py", "")
    assert where(node, "apex", options=["--apex"]) == ["ours"]
    web_toolkit.unlink()
    node.write("apex/normalization/__init__.py", "")
    assert where(node, "apex", "amp_C", options=["--apex"]) == ["theirs", "ours"]


def test_other_modules_are_left_alone(node):
    node.write("cpu_adam.py", "")
    node.write("op_builder/builder.py", "import pkgutil\nown = pkgutil.get_data(__name__, 'x')")
    node.write("op_builder/x", "data")
    node.write("colossalai/__init__.py", "")
    node.write("colossalai/_C/__init__.py", "")
    names = "cpu_adam", "colossalai._C.moe", "fused_adam_cuda", "xentropy_cuda"
    assert where(node, *names) == ["theirs", "absent", "absent", "absent"]
    code = "from op_builder import builder; print(builder.own, type(builder.__loader__).__name__)"
    result = hooked(node, code)
    assert (result.stdout, result.stderr) == ("b'data' SourceFileLoader\n", "")


def test_a_projects_own_module_is_never_shadowed(node):
    names = [name for name in table.GPU_MODULES if "." not in name]
    assert where(node, *names) == ["ours"] * len(names)
    node.write(f"{names[0]}/__init__.py", "")
    node.write(f"{names[1]}/of_a_namespace_package.py", "")
    node.write(f"{names[2]}/only_a_folder.cu", "")
    for name in names[3:]:
        node.write(f"{name}.py", "")
    assert where(node, *names) == ["theirs", "theirs", "ours", *["theirs"] * len(names[3:])]


def test_fused_dense_is_served_only_to_metaseq_and_where_there_is_none(node):
    node.write("metaseq/__init__.py", "")
    assert where(node, "fused_dense_cuda") == ["absent"]
    assert hooked(node, f"import metaseq\n{WHERE}", "fused_dense_cuda").stdout == "ours\n"
    node.write("fused_dense_cuda.py", "")
    assert hooked(node, f"import metaseq\n{WHERE}", "fused_dense_cuda").stdout == "theirs\n"


def test_rocm_keeps_its_own_gpu_modules(node, light_torch):
    light_torch.write_text("hip = '6.2'")
    node.write("colossalai/__init__.py", "")
    names = "amp_C", "apex", "colossalai._C.fused_optim", "colossalai._C.cpu_adam"
    found = hooked(node, f"import torch\n{WHERE}", *names, options=["--apex"]).stdout
    assert found.split() == ["absent", "absent", "absent", "ours"]


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_workers_have_the_hooks(node, method):
    script = node.write(
        "train.py",
        f"""
        import importlib.util, multiprocessing

        def look(name):
            return importlib.util.find_spec(name).origin

        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(pool.apply(look, ["apex"]))
        """,
    )
    found = node.opkiln("run", "--apex", "--", sys.executable, script).stdout
    assert found.strip() == str(PACKAGE / "_frameworks/apex/__init__.py")


def test_an_interpreter_without_opkiln_gets_the_commands(node, bare_python, light_torch):
    node.write("colossalai/__init__.py", "")
    code = "import colossalai._C.cpu_adam, opkiln; print(opkiln.__file__)"
    assert hooked(node, code, python=bare_python).stdout.strip() == opkiln.__file__


def test_an_existing_sitecustomize_still_runs_once(node):
    folder = node.write("own/sitecustomize.py", "print('own'); mark = 7").parent
    code = "import sitecustomize; print(sitecustomize.mark)"
    nested = COMMAND, "run", "--", sys.executable, "-c", code
    # Once in each launcher, and once in the program.
    result = node.opkiln("run", "--", *nested, PYTHONPATH=folder, PYTHONUNBUFFERED="1")
    assert result.stdout.split() == ["own", "own", "own", "7"]
    node.write("own/sitecustomize.py", "import absent_module")
    result = hooked(node, WHERE, "amp_C", PYTHONPATH=folder)
    assert result.stdout == "ours\n" and result.stderr.count("absent_module") == 2


def test_arguments_arrive_as_typed(node):
    words = ["[a,b]", "", "--", "++", "--help", "-h", "--apex", "a b", "'q'", "$HOME", "run"]
    echo = sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"
    for start in (["--"], [], ["--apex"]):
        assert json.loads(node.opkiln("run", *start, *echo, *words).stdout) == words


def test_status_and_signals_are_the_commands(node):
    node.opkiln("run", "--", "sh", "-c", "exit 42", status=42)
    node.opkiln("run", "--", "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)
    script = "trap 'exit 7' TERM; echo $$; read line"
    with node.start(COMMAND, "run", "--", "sh", "-c", script) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait() == 7


def test_wrong_use_of_run(node):
    assert "name a command" in node.opkiln("run", "--apex", "--", status=2).stderr
    assert "Did you mean '--apex'" in node.opkiln("run", "--apx", "--", "true", status=2).stderr
    assert "cannot run 'no-such'" in node.opkiln("run", "--", "no-such", status=127).stderr
    assert "COMMAND" in node.opkiln("run", "--help").stdout


def test_enable_and_disable(node, bare_python):
    def opkiln_there(*arguments):
        return node.run(bare_python, "-m", "opkiln", *arguments).stdout

    def found():
        result = node.run(bare_python, "-I", "-c", WHERE, "amp_C", "apex")
        assert result.stderr == ""
        return result.stdout.split()

    (site,) = node.folder.glob("venv/lib/*/site-packages")
    shutil.copytree(PACKAGE, site / "opkiln", ignore=shutil.ignore_patterns("libexec", "clang"))
    assert "not enabled" in opkiln_there("disable")
    opkiln_there("enable", "--apex")
    assert found() == ["ours", "ours"]
    opkiln_there("enable")
    assert found() == ["ours", "absent"]
    assert where(node, "apex", options=["--apex"], python=bare_python) == ["ours"]

    (site / "opkiln").rename(site / "uninstalled")
    assert found() == ["absent", "absent"]
    (site / "uninstalled").rename(site / "opkiln")
    opkiln_there("disable")
    assert found() == ["absent", "absent"]
    assert [path.name for path in site.iterdir()] == ["opkiln"]


@pytest.mark.parametrize(
    ("files", "code", "reason"),
    [
        (
            {"deepspeed/__init__.py": "load = lambda: 'its own'"},
            "from deepspeed import load; assert load() == 'its own'",
            "No module named 'deepspeed.ops'",
        ),
        (
            {
                "deepspeed/__init__.py": "from .ops.op_builder import builder",
                "deepspeed/ops/op_builder/builder.py": "class Maker: pass",
            },
            "import deepspeed",
            "no attribute 'OpBuilder'",
        ),
        (
            {"colossalai/__init__.py": "", "colossalai/kernel/kernel_loader.py": "Loader = 1"},
            """
            import colossalai.kernel.kernel_loader, importlib.util
            assert importlib.util.find_spec("colossalai._C") is None
            """,
            "no attribute 'CPUAdamLoader'",
        ),
        (
            {
                "colossalai/__init__.py": "",
                "colossalai/kernel/kernel_loader.py": """
                class CPUAdamLoader:
                    REGISTRY = []

                    def load(self):
                        return self.REGISTRY[0]().join("ab") if self.REGISTRY else "ab"
                """,
            },
            """
            from colossalai.kernel.kernel_loader import CPUAdamLoader
            assert CPUAdamLoader().load() == "ab"
            """,
            "no attribute 'join'",
        ),
        (
            {"colossalai/__init__.py": "__version__ = '1.0.0'"},
            "import colossalai, importlib.util as util; assert not util.find_spec('colossalai._C')",
            "1.0.0 has no kernel_loader",
        ),
    ],
    ids=[
        "no builders",
        "no OpBuilder",
        "new loaders",
        "new methods",
        "no loaders",
    ],
)
def test_an_unknown_interface_gets_one_warning(node, light_torch, files, code, reason):
    for name, text in files.items():
        node.write(name, text)
    stderr = hooked(node, code, PYTHONWARNINGS="always").stderr
    assert stderr.count("opkiln does not recognise") == 1 and reason in stderr


def test_deepspeed_imports_with_a_gpu_and_no_toolkit(node, light_torch):
    """Before 0.19.5, the import fails when any builder looks for the toolkit."""
    node.write("deepspeed/ops/op_builder/builder.py", BUILDER)
    node.write(
        "deepspeed/ops/op_builder/all_ops.py",
        """
        from .builder import OpBuilder
        names = "cpu_adam cpu_adagrad cpu_lion fused_adam fused_lamb fused_lion utils fp_quantizer"
        ALL_OPS = {name: OpBuilder(name) for name in names.split()}
        """,
    )
    node.write(
        "deepspeed/__init__.py",
        """
        from .ops.op_builder.all_ops import ALL_OPS
        print(*(name for name, builder in ALL_OPS.items() if not builder.is_compatible()))
        """,
    )
    assert "CUDA_HOME does not exist" in node.python("import deepspeed", status=1).stderr
    assert hooked(node, "import deepspeed").stdout == "fp_quantizer\n"


def test_a_deepspeed_checkout_has_a_second_builder(node, light_torch):
    node.write("op_builder/builder.py", BUILDER)
    hooked(
        node, "from op_builder.builder import *; assert OpBuilder('cpu_adam').load().adam_update"
    )


def test_the_first_colossalai_builders_wait_for_a_use(node):
    node.write(
        "colossalai/kernel/op_builder/builder.py",
        """
        class Builder:
            def load(self):
                print("compiling")
                return "attention"
        """,
    )
    code = """
        from colossalai.kernel.op_builder.builder import Builder
        op = Builder().load()
        print("imported")
        print(op.upper(), op.title())
    """
    assert hooked(node, code).stdout == "imported\ncompiling\nATTENTION Attention\n"


def test_doctor_tries_prebuilt_extensions(node, build_binary, light_torch):
    site = node.folder
    light_torch.with_name("__init__.py").write_text(f"{TORCH}\n__version__ = '2.9.1'")
    for package in ("apex", "apex/normalization", "colossalai", "deepspeed"):
        node.write(f"{package}/__init__.py", "raise SystemExit('the doctor must not import this')")
    node.write("colossalai-0.1.12.dist-info/METADATA", "Name: colossalai\nVersion: 0.1.12\n")
    node.write("deepspeed/git_version_info_installed.py", "torch_info = {'version': '2.1'}")
    node.write("colossalai/_C/layer_norm.cpython-27m-x86_64-linux-gnu.so", "")
    working = """
        #include <Python.h>
        static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{0}", 0, -1}};
        PyMODINIT_FUNC PyInit_{0}(void) {{ return PyModule_Create(&module); }}
    """
    build_binary(site / "amp_C", working.format("amp_C"))
    build_binary(site / "deepspeed/ops/adam/cpu_adam_op", working.format("cpu_adam_op"))
    build_binary(site / "colossalai/_C/cpu_optim", needs="libtorch_cuda_cu.so")
    build_binary(site / "colossalai/_C/moe", "int raise(int); void PyInit_moe(void) { raise(11); }")

    report = node.report("doctor", status=1, PYTHONPATH=site)
    found = report["frameworks"]["found"]
    assert {it["name"]: it["version"] for it in found}["colossalai"] == "0.1.12"
    modules = {it["name"]: it for framework in found for it in framework["extensions"]}
    expected = {
        "amp_C": (None, False),
        "fused_layer_norm_cuda": ("not installed", True),
        "deepspeed.ops.adam.cpu_adam_op": ("built for torch 2.1, not 2.9", True),
        "colossalai._C.cpu_optim": ("libtorch_cuda_cu.so: cannot open", True),
        "colossalai._C.layer_norm": ("another Python", True),
        "colossalai._C.moe": ("crashes with SIGSEGV", False),
    }
    assert modules.keys() == expected.keys()
    for name, (fault, covered) in expected.items():
        assert modules[name]["covered"] == covered
        assert fault in modules[name]["fault"] if fault else modules[name]["fault"] is None
    assert sum("opkiln covers it" in problem for problem in report["problems"]) == 4

    text = node.opkiln("run", "--", COMMAND, "doctor", status=1, PYTHONPATH=site).stdout
    assert "colossalai._C.cpu_optim (covered by opkiln) is broken" in text
    assert "opkiln covers it" not in text and "opkiln repair colossalai" in text
