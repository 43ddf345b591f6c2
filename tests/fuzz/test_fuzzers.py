"""libFuzzer, with ASan and UBSan, on each decoder. An input that has failed one is kept in
findings/DECODER/, and every run starts with those."""

import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
DECODERS = ["message", "part", "record", "signed_record", "catalog", "bundle", "arch"]


def fuzz(decoder, corpus, *options):
    corpus.mkdir(parents=True, exist_ok=True)
    command = [BUILD / "fuzz", f"--decoder={decoder}", f"--seeds={corpus}", *options]
    # Nothing may allocate more than a catalog's limit, whatever size its input claims.
    command += ["-malloc_limit_mb=65", "-timeout=60", "-print_funcs=0"]
    command += [f"-artifact_prefix={BUILD}/{decoder}-", corpus, *HERE.glob(f"findings/{decoder}")]
    result = subprocess.run(command, capture_output=True, errors="replace", check=False)
    assert result.returncode == 0, result.stderr[-8000:]
    runs, edges = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", result.stderr).groups()
    print(f"{decoder}: {runs} inputs reached {edges} edges")


@pytest.mark.parametrize("decoder", DECODERS)
def test_briefly(decoder, tmp_path):
    fuzz(decoder, tmp_path, "-seed=1", "-runs=2000")


@pytest.mark.slow
@pytest.mark.parametrize("decoder", DECODERS)
def test_for_three_minutes(decoder):
    """Goes on from the inputs of earlier runs."""
    fuzz(decoder, BUILD / "corpus" / decoder, "-max_total_time=180", "-max_len=65536")
