"""The C++ suites, and the real daemon under the concurrent ones, built with sanitizers."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.compilers import is_running
from support.node import wait_until

ROOT = Path(__file__).resolve().parents[2]
SANITIZERS = {
    "address": "-fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS",
    "thread": "-fsanitize=thread",
}
SUITES = [
    "tests/test_cpp_suites.py",
    "tests/client/test_library.py",
    "tests/cache",
    "tests/daemon/test_keys.py",
    "tests/daemon/test_lifecycle.py",
    "tests/daemon/test_scheduling.py",
    "tests/team",
    "tests/trials",
]


def build(folder, flags):
    flags += " -O1 -g1 -fno-omit-frame-pointer"
    options = ["-DCMAKE_BUILD_TYPE=Sanitized", f"-DCMAKE_CXX_FLAGS={flags}"]
    options += ["-DOPKILN_TESTS=ON", "-DOPKILN_PYTHON=OFF", "-DOPKILN_WERROR=OFF"]
    script = 'source packaging/setup.sh; cmake -G Ninja "${toolchain_options[@]}" "$@"'
    subprocess.run(["bash", "-c", script, "-", "-B", folder, *options], cwd=ROOT, check=True)
    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count())
    subprocess.run(["ninja", "-C", folder, "-j", jobs, "sanitized"], check=True)


def complete_installation(package):
    """The compilers and the Python package are the usual build's."""
    for part in (ROOT / "build/site/opkiln").iterdir():
        if part.name not in ("bin", "lib", "tests", "__pycache__"):
            subprocess.run(["cp", "-a", "--remove-destination", part, package], check=True)


def empty(reports):
    shutil.rmtree(reports, ignore_errors=True)
    reports.mkdir()
    reports.chmod(0o1777)  # Some tests act as another user.


def check_that_the_daemon_reports(node, reports):
    """Or an empty folder would prove nothing."""
    node.python("import opkiln; opkiln.load_op('no_such_op')", status=1)
    daemon = node.report("daemon", "status")["pid"]
    os.kill(daemon, signal.SIGSEGV)
    wait_until(lambda: not is_running(daemon))
    assert "Sanitizer: SEGV" in (reports / f"report.{daemon}").read_text()


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_nothing_is_reported(sanitizer, make_node, tmp_path):
    folder = ROOT / f"build-{sanitizer}"
    build(folder, SANITIZERS[sanitizer])
    complete_installation(folder / "site/opkiln")
    reports = folder / "reports"
    empty(reports)
    check_that_the_daemon_reports(make_node(PYTHONPATH=folder / "site"), reports)
    empty(reports)

    environment = {**os.environ, "PYTHONPATH": str(folder / "site")}
    environment.pop("MAX_JOBS", None)  # It is meant for the build, not for the daemons.
    command = [sys.executable, "-m", "pytest", "-m", "not slow and not unsanitized", *SUITES]
    status = subprocess.call([*command, f"--basetemp={tmp_path}/suites"], cwd=ROOT, env=environment)
    found = "".join(report.read_text(errors="replace") for report in reports.iterdir())
    assert not found, f"all are in {reports}:\n{found[:20000]}"
    assert status == 0
