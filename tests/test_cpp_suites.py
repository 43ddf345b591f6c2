import subprocess
from pathlib import Path

import opkiln
import pytest


@pytest.mark.parametrize("suite", ["cache", "client", "daemon"])
def test_catch2_suite(suite):
    program = Path(opkiln.__file__).parent / "tests" / f"{suite}_tests"
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
