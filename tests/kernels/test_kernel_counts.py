"""The hot kernels' instructions and bytes, which the simulated GPU counts exactly."""

import pytest
from support.devices import SimulatedGpu
from support.kernel_counts import count_norm
from support.norms import NORMS

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("width", [128, 4096])
def test_a_float32_output_costs_little_more_than_a_16_bit_one(driver, norm, width):
    gpu = SimulatedGpu(driver)
    forward, backward = count_norm(gpu, norm, width)
    wide_forward, wide_backward = count_norm(gpu, norm, width, y="float32")
    assert wide_forward.instructions <= 1.25 * forward.instructions
    assert wide_backward.instructions <= 1.25 * backward.instructions
    assert wide_forward.loaded_bytes == forward.loaded_bytes
    assert wide_backward.loaded_bytes <= backward.loaded_bytes + 2.01


def test_a_residual_costs_rms_norm_little(driver):
    gpu = SimulatedGpu(driver)
    passes = zip(count_norm(gpu, "rms_norm"), count_norm(gpu, "rms_norm", residual="bfloat16"))
    assert max(fused.instructions / plain.instructions for plain, fused in passes) <= 1.3
