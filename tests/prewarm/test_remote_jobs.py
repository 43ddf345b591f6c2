"""What a remote compile carries and builds for, with a script in the place of srun."""

import shutil
import signal
import subprocess

import pytest
from support import toolchains
from support.node import COMMAND, wait_until
from support.user import User

# Its "node" is this machine, with a TMPDIR of its own.
SRUN = """
    while [ "${1#--}" != "$1" ]; do shift; done
    tee "$HERE/request" | env -i PATH="$PATH" TMPDIR="$HERE/node" "$@"
"""
NATIVE = '#ifdef __AVX512F__\nconst char* cpu = "wide";\n#endif\n'


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path / "user")
    (user.folder / "node").mkdir()
    path = f"{user.script('bin/srun', SRUN).parent}:{user.env['PATH']}"
    user.env.update(OPKILN_EXECUTOR="slurm", OPKILN_VERBOSE="1", PATH=path, HERE=str(user.folder))
    yield user
    user.stop()


def test_only_the_variables_that_compilers_read_are_sent(user):
    user.write("include/n.h", "int n;")
    user.write("a.cpp", "#include <n.h>")
    names = ["HF_TOKEN", "PIP_INDEX_URL", "CCACHE_REMOTE_STORAGE", "SLURM_JWT", "ANYTHING"]
    secrets = dict.fromkeys(names, "secret-marker")
    said = user.opkiln("cc", "g++", "-c", "a.cpp", CPATH=user.folder / "include", **secrets).stderr
    assert "a step ran on" in said
    sent = subprocess.check_output(["zstd", "-dcf", user.folder / "request"])
    assert b"CPATH" in sent and b"secret-marker" not in sent


@pytest.mark.parametrize(
    ("nodes_cpu", "flags", "variables"),
    [
        ("x86-64-v4", ["-Xcompiler", "-O1,-march=native"], {}),
        ("x86-64-v4", [], {"NVCC_APPEND_FLAGS": "-Xcompiler=-march=native"}),
        ("x86-64-v2", ["-Xcompiler=-march=native"], {}),
    ],
)
def test_native_means_the_callers_cpu(user, nodes_cpu, flags, variables):
    gxx = user.script(
        "bin/g++",
        f"""case $TMPDIR in {user.folder}/node*) cpu={nodes_cpu};; *) cpu=x86-64-v2;; esac
        for word; do
          [ "$word" != -march=native ] || word=-march=$cpu
          shift; set -- "$@" "$word"
        done
        exec {shutil.which("g++")} "$@" """,
    )
    user.write("k.cu", NATIVE)
    command = ["cc", toolchains.nvcc(), "-ccbin", gxx, *flags, "-c", "k.cu"]
    said = user.opkiln(*command, **variables).stderr
    assert b"wide" not in (user.folder / "k.o").read_bytes()
    assert ("a step ran on" in said) == (nodes_cpu == "x86-64-v2")


@pytest.mark.parametrize("words", [["prewarm", "a.cpp"], ["cc", "g++", "-c", "a.cpp"]])
def test_an_srun_that_misses_the_first_signals_is_still_cancelled(user, words):
    deaf_for_a_moment = """
        trap '' TERM; cd "$HERE"; touch submitted
        until [ -e interrupted ]; do sleep 0.05; done; sleep 0.5
        trap 'touch cancelled; exit 1' TERM
        for _ in $(seq 300); do sleep 0.1; done
    """
    user.script("bin/srun", deaf_for_a_moment)
    user.write("a.cpp", "#include <cstdlib>\nint a;")
    process = user.start(COMMAND, *words)
    wait_until((user.folder / "submitted").exists)
    process.send_signal(signal.SIGINT)
    process.communicate()
    user.write("interrupted", "")
    wait_until((user.folder / "cancelled").exists, seconds=20)


def test_an_unknown_executor_is_refused(user):
    error = user.opkiln("prewarm", status=1, OPKILN_EXECUTOR="pbs").stderr
    assert "OPKILN_EXECUTOR is 'pbs', but must be one of local, slurm, ray" in error
