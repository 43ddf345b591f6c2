"""The part of the norms' tests that also runs on torch 1.10."""

import opkiln.torch
import pytest
import torch
from support.norms import EPS, reference
from support.numerics import assert_close


@pytest.mark.parametrize("memory_efficient", [False, True])
@pytest.mark.parametrize(("norm", "name"), [("layer_norm", "LayerNorm"), ("rms_norm", "RMSNorm")])
def test_a_module_trains(norm, name, memory_efficient):
    module = getattr(opkiln.torch, name)(48, eps=EPS, memory_efficient=memory_efficient)
    x, dy = torch.randn(48, 6).t().requires_grad_(), torch.randn(6, 48)
    y = module(x)
    y.backward(dy)
    expected = reference(norm, x.detach().double().numpy(), 1.0, 0.0, dy.double().numpy())
    for result, actual in {"y": y.detach(), "dx": x.grad, "dweight": module.weight.grad}.items():
        values, size = expected[result]
        assert_close(actual.numpy(), values, "float32", scale=size, what=result)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(("norm", "name"), [("layer_norm", "LayerNorm"), ("rms_norm", "RMSNorm")])
def test_the_other_routes(norm, name):
    module = getattr(opkiln.torch, name)(6, eps=EPS, dtype=torch.float64)
    x = torch.randn(3, 6, dtype=torch.float64)
    values, size = reference(norm, x.numpy(), 1.0, 0.0, x.numpy())["y"]
    with torch.no_grad():
        traced = torch.fx.symbolic_trace(module)
        for y in (module(x), module(x.as_subclass(Subclass)), traced(x)):
            assert_close(y.numpy(), values, "float64", rtol=1e-13, scale=size)
    assert torch.autograd.gradgradcheck(module, x.requires_grad_())
