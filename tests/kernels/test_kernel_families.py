"""One case for each family of GPU kernels. The other files try every member."""

import opkiln
import pytest
from support import norms, optim, softmax


@pytest.mark.parametrize("output", ["bfloat16", "float64"], ids=["registers", "streaming"])
def test_a_norm(cuda_device, output):
    norms.Case(cuda_device, "layer_norm", 5, 776, "bfloat16", y=output).check()


def test_a_norm_with_a_residual_and_samples(cuda_device):
    norms.FusedCase(cuda_device, "rms_norm", 2, 3, 264, "bfloat16", residual="float32").check()


def test_a_masked_softmax(cuda_device):
    softmax.Case(cuda_device, (2, 3, 264), "bfloat16", mask=(2, 1, 264), causal=True).check()


@pytest.mark.parametrize("name", ["adam", "lamb"], ids=["one pass", "with a reduction"])
def test_an_optimizer(cuda_device, name):
    options = dict(step=3, lr=0.1, beta1=0.8, beta2=0.95, eps=1e-3, weight_decay=0.2)
    operands = optim.Operands(cuda_device, dict.fromkeys("pgmv", optim.FLOATS), [7, 0, 2048, 4101])
    opkiln.load_op("fused_optim")[name](**operands.tensors, **options)
    operands.expect(getattr(optim, name), **options)
