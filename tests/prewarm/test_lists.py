import os
import platform

import pytest
from prewarm.ops import JOB, NO_TOOLS, OLDEST_CPU, ON_THE_GPU, TASKS, gpu_of, states

# With this, each node builds kernels that the simulator can run.
pytestmark = pytest.mark.usefixtures("driver")

LIST = f"""
    version = 1
    arch = ["8.0"]
    cpu = ["{OLDEST_CPU}"]

    [[op]]
    name = "../op"
    defines = {{ VALUE = 3 }}
    kernels = ["fill<int, {{5, 6}}>"]

    [[op]]
    name = "../op/host.cpp"
    cpu = ["x86-64-v2"]
"""


def names(report):
    return {entry["name"] for entry in report}


def test_a_list_is_read_from_its_own_folder_and_the_command_line_overrides_it(node, op):
    listed = node.write("lists/ops.toml", LIST)
    report = node.report("prewarm", "--file", listed, cwd="/")
    assert states(report) == {"built": TASKS + 3}
    assert names(report) > {"op fill<int,6> for sm_80", "host.cpp for x86-64-v2"}
    node.opkiln("prewarm", op, "--define=VALUE=3", "--arch=8.0", "--cpu", OLDEST_CPU, "--check")
    other = node.report("prewarm", "--file", listed, "--arch=9.0", "--check", status=1)
    assert "op fill<int,6> for sm_90" in names(other) and "sm_80" not in str(names(other))


@pytest.mark.extended
def test_an_earlier_releases_names_for_built_in_kernels_do_no_harm(node):
    text = 'version = 1\n[[op]]\nname = "softmax"\narch = ["9.0"]\nkernels = ["opkiln::gone<1>"]'
    report = node.report("prewarm", "--file", node.write("ops.toml", text))
    assert "softmax::forward" in str(names(report)) and "gone" not in str(names(report))


def test_a_list_saved_on_windows(node):
    text = '\ufeffversion = 1\r\n[[op]]\r\nname = "cpu_adam"\r\ncpu = ["armv8-a"]'
    (node.folder / "ops.toml").write_bytes(text.encode())
    report = node.report("prewarm", "--file=ops.toml", "--check", status=1)
    assert names(report) == {"cpu_adam for armv8-a"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[[op]]\nname = "cpu_adam"', "'version' is missing"),
        ("version = 2", "ops.toml:1: 'version' must be 1"),
        ("version = 1", "lists nothing"),
        ('version = 1\n[[op]]\nname = "a"\nflag = []', "ops.toml:4: 'flag' is not a known key"),
        ('version = 1\n[[op]]\nflags = ["-O1"]', "'name' must be given"),
        ('version = 1\narch = ["9.x"]', "ops.toml:2: 'arch' is wrong: \"9.x\""),
        ("version = 1\ncuda = [12.4]", "ops.toml:2: 'cuda' must be a list of strings"),
        ('version = 1\n[op]\nname = "a"', "[[op]]"),
        ('version = 1\n[[extension]]\nname = "a"', "OPKILN_RECORD"),
        ("version = 1\n[[op", "ops.toml:2"),
    ],
)
def test_a_wrong_list_is_refused_with_its_line(node, text, words):
    node.write("ops.toml", text)
    assert words in node.opkiln("prewarm", "--file=ops.toml", status=1).stderr


def test_what_a_job_recorded_lets_it_run_on_a_new_node_with_no_tools(make_node, node, op):
    job = f"""{JOB}
        op["fill<float, 9>"][1, 4](x)
        inline = opkiln.load_op("inline.cpp", source='extern "C" int n() {{ return N; }}',
                                defines={{"N": 7}})
        assert (inline.n(), *gpu.read(x)) == (7, *[9] * 4)
    """
    listed, gpu = node.folder / "new/ops.toml", gpu_of("8.6")
    node.python(job, OPKILN_RECORD=listed, **gpu)
    recorded = listed.read_text()
    assert 'kernels = ["fill<float,9>"]\narch = ["sm_86"]\ncuda = ["13.0"]\ncpu = [' in recorded

    fresh = make_node()
    assert states(fresh.report("prewarm", "--file", listed)) == {"built": TASKS + 2}
    fresh.python(job, cwd=node.folder, OPKILN_RECORD=listed, **gpu, **NO_TOOLS)
    assert listed.read_text() == recorded


def test_any_bytes_survive_and_native_means_the_recorded_cpu(make_node, node):
    odd = b"caf\xe9 \"'\\\t\x7f\xf4\x8f\xbf\xbf\xc3\xa9"
    folder = node.folder / os.fsdecode(odd.replace(b'"', b"").replace(b"\\", b""))
    node.write(folder / "inc/n.h", "#define N 5")
    flags = ["-Iinc", *(["-march=native"] if platform.machine() == "x86_64" else [])]
    job = f"""
        import opkiln, os
        odd = os.fsdecode({odd!r})
        source = f'#include "n.h"\\r\\n/* {{odd}} */ extern "C" int n() {{{{ return N; }}}}'
        options = dict(defines={{"NOTE": '"é\\U0001f600"'}}, flags={flags!r})
        assert opkiln.load_op("n.cpp", source=source, **options).n() == 5
    """
    listed = node.folder / "ops.toml"
    node.python(job, cwd=folder, OPKILN_RECORD=listed)
    assert "é\U0001f600" in listed.read_bytes().decode()
    fresh = make_node()
    fresh.report("prewarm", "--file", listed)
    fresh.python(job, cwd=folder, **NO_TOOLS)


def test_many_ranks_and_daemons_write_one_list_without_repeats(make_node, tmp_path):
    listed = tmp_path / "ops.toml"
    job = """
        import contextlib, opkiln
        print(flush=True)
        input()
        for index in range(20):
            with contextlib.suppress(opkiln.Error):
                opkiln.load_op("cpu_adam", defines={"INDEX": index})
    """
    nodes = [make_node(OPKILN_RECORD=listed, OPKILN_NO_COMPILE=1) for _ in range(3)]
    ranks = [node.start_python(job) for node in nodes * 2]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert [rank.communicate() for rank in ranks] == [("", "")] * 6
    assert listed.read_text().count("[[op]]") == 20
    assert states(nodes[0].report("prewarm", "--file", listed, status=1)) == {"missing": 20}


def test_a_kernel_is_recorded_as_its_op_was_loaded(node, op):
    job = f"""{ON_THE_GPU}
        import os
        op = opkiln.load_op("op/kernels.cu")
        os.chdir("/")
        op["fill<float, 3>"][1, 4](x)
    """
    listed = node.folder / "ops.toml"
    node.python(job, OPKILN_RECORD=listed, **gpu_of())
    assert listed.read_text().count(f'name = "{op}/kernels.cu"') == 2


def test_a_failed_load_is_not_recorded_and_another_file_is_not_touched(node, op):
    node.python("import opkiln; opkiln.load_op('./gone.cpp')", OPKILN_RECORD="ops.toml", status=1)
    assert not (node.folder / "ops.toml").exists()
    before = (op / "op.toml").read_text()
    load = "import opkiln; assert opkiln.load_op('op/host.cpp').answer() == 42"
    assert "OPKILN_RECORD" in node.python(load, OPKILN_RECORD="op/op.toml").stderr
    assert (op / "op.toml").read_text() == before
