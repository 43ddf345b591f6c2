"""Each release of ColossalAI and DeepSpeed that changed what our hooks touch trains as torch does.

That is how ops are found and loaded, and the functions that the optimizers call. The releases in
between have the same code there as the one before them.
"""

import pytest
from support.frameworks import (
    colossalai_path,
    deepspeed_environment,
    old_stack,
    search_path,
    unpacked,
)

pytestmark = pytest.mark.timeout(1800)

COLOSSALAI_WITH_BUILDERS = ["0.2.0", "0.2.1", "0.2.6", "0.3.0", "0.3.3", "0.3.4"]
COLOSSALAI_WITH_LOADERS = ["0.3.5", "0.3.6", "0.3.7", "0.3.8", "0.3.9", "0.4.4", "0.4.6", "0.5.0"]

# DeepSpeed finds its builders through an accelerator, and each has changed in its own releases.
DEEPSPEED_FOR_CUDA = """
    0.3.1 0.3.5 0.3.7 0.3.8 0.3.9 0.3.14 0.4.2 0.5.5 0.6.0 0.7.6 0.8.0 0.8.1 0.8.3 0.9.3 0.10.1
    0.11.0 0.12.0 0.12.5 0.14.1 0.14.3 0.17.6 0.18.0 0.19.3 0.19.7 0.19.8 0.20.2 0.20.4
"""
# Before these, it needs Intel's extension for torch. 0.17.1 has no other without a GPU.
DEEPSPEED_FOR_CPU = "0.14.1 0.14.2 0.15.3 0.17.1 0.19.5 0.19.8 0.20.2 0.20.4"


def numbers(version):
    return tuple(map(int, version.split(".")))


def slow_except(quick, cases):
    marks = lambda case: () if case in quick else pytest.mark.slow  # noqa: E731
    return [pytest.param(*case.split(), marks=marks(case)) for case in cases]


@pytest.mark.slow
@pytest.mark.parametrize("version", COLOSSALAI_WITH_BUILDERS)
def test_colossalai_with_builders(user, toolkit, version):
    python, site = old_stack()
    setting = {"python": python, "PYTHONPATH": search_path(unpacked("colossalai", version), site)}
    if numbers(version) > (0, 3, 0):
        setting = {"PYTHONPATH": colossalai_path(version)}
    user.succeeds("colossalai_builders.py", **setting, CUDA_HOME=toolkit)


@pytest.mark.parametrize("version", slow_except(["0.3.6", "0.5.0"], COLOSSALAI_WITH_LOADERS))
def test_colossalai_with_loaders(user, version):
    user.succeeds("colossalai_loaders.py", PYTHONPATH=colossalai_path(version))


@pytest.mark.parametrize(
    ("version", "accelerator"),
    slow_except(
        ["0.20.4 cuda"],
        [f"{version} cuda" for version in DEEPSPEED_FOR_CUDA.split()]
        + [f"{version} cpu" for version in DEEPSPEED_FOR_CPU.split()],
    ),
)
def test_deepspeed(user, tmp_path, version, accelerator):
    setting = {**deepspeed_environment(tmp_path, version), "DS_ACCELERATOR": accelerator}
    if numbers(version) < (0, 15):
        python, site = old_stack()
        setting.update(python=python, PYTHONPATH=search_path(unpacked("deepspeed", version), site))
    if numbers(version) < (0, 14):
        # They choose CUDA by themselves, and 0.12.5 recurses for ever if it is told to.
        setting["DS_ACCELERATOR"] = None
    user.succeeds("deepspeed_optimizers.py", **setting, CXX="/absent")
    assert not list(tmp_path.rglob("*.so"))
