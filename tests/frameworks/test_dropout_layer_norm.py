"""flash-attn's own Python code, from its sdist, on our dropout_layer_norm."""

import itertools
import sys
import tarfile
import types

import pytest
import torch
import torch.nn.functional as F
from opkiln._frameworks import dropout_layer_norm
from support.installs import sdist

WIDTH, EPS = 40, 1e-5
ROWS = 4, 3, WIDTH


@pytest.fixture(scope="module")
def source():
    with tarfile.open(sdist("flash-attn", "2.8.3.post2"), "r|gz") as archive:
        member = next(it for it in archive if it.name.endswith("flash_attn/ops/layer_norm.py"))
        return archive.extractfile(member).read().decode()


@pytest.fixture
def flash(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "dropout_layer_norm", dropout_layer_norm)
    module = types.ModuleType("layer_norm")
    exec(source, vars(module))
    return module


def test_it_fails_alone_and_imports_under_opkiln_run(source, node):
    script = node.write("layer_norm.py", source)
    assert (
        "No module named 'dropout_layer_norm'" in node.run(sys.executable, script, status=1).stderr
    )
    node.opkiln("run", "--", sys.executable, script)


def draw(place, shape, dtype):
    return None if dtype is None else torch.randn(shape).to(place, dtype).requires_grad_()


def widened(*tensors):
    return [None if it is None else it.detach().double().requires_grad_() for it in tensors]


def normalised(x, gamma, beta, is_rms):
    z = (F.rms_norm if is_rms else F.layer_norm)(x, (WIDTH,), eps=EPS) * gamma
    return z if beta is None else z + beta


def assert_same(outputs, inputs, expected, wide):
    step = 2**-6 if outputs[0].dtype is torch.bfloat16 else 2e-5
    dys = [torch.randn_like(it) for it in outputs]
    inputs, wide = ([it for it in each if it is not None] for each in (inputs, wide))
    actual = [*outputs, *torch.autograd.grad(outputs, inputs, dys)]
    expected = [*expected, *torch.autograd.grad(expected, wide, [it.double() for it in dys])]
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            one.double(), other, rtol=step, atol=step * other.abs().max().item()
        )


@pytest.mark.parametrize("is_rms", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_scales_and_residuals(flash, is_rms, dtype, place):
    residuals = [(None, False), (None, True), (dtype, False), (torch.float32, True)]
    options = itertools.product(residuals, [0.0, 0.3], [None, dtype], [False, True])
    for (of_residual, in_fp32), p, of_scales, prenorm in options:
        inputs = [draw(place, ROWS, dtype), draw(place, ROWS, of_residual)]
        inputs += [
            draw(place, WIDTH, it) for it in (torch.float32, of_scales and torch.float32, of_scales)
        ]
        rowscale = of_scales and draw(place, ROWS[:2], dtype).detach()
        *outputs, dmask = flash.DropoutAddLayerNormFn.apply(
            *inputs[:4], rowscale, inputs[4], p, EPS, in_fp32, prenorm, is_rms, True
        )
        x0, residual, gamma, beta, colscale = wide = widened(*inputs)
        x = x0 * dmask / (1 - p) * (1 if of_scales is None else rowscale[..., None] * colscale)
        x = x if residual is None else x + residual
        assert abs(dmask.float().mean() - (1 - p)) < 0.12
        assert [it.dtype for it in outputs] == [dtype, torch.float32 if in_fp32 else dtype][
            : 1 + prenorm
        ]
        assert_same(outputs, inputs, [normalised(x, gamma, beta, is_rms), x][: 1 + prenorm], wide)


def test_subsets(flash, place):
    has_x0, has_z = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0]], device=place).bool()
    subsets = [it.repeat_interleave(3) for it in (has_x0, has_z)]
    subsets = [(it.cumsum(0) * it).int().view(4, 3) for it in subsets]
    shapes = (3, 3, WIDTH), ROWS, WIDTH, WIDTH, WIDTH
    inputs = [draw(place, shape, torch.float32) for shape in shapes]
    *outputs, dmask = flash.DropoutAddLayerNormSubsetFn.apply(
        *inputs, *subsets, 0.3, EPS, 1.25, 6, False, True, False, True
    )
    x0, residual, gamma, beta, colscale = wide = widened(*inputs)
    x = residual.index_add(0, has_x0.nonzero()[:, 0], x0 * dmask / 0.7 * colscale * 1.25)
    assert_same(outputs, inputs, [normalised(x, gamma, beta, False)[has_z], x], wide)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parallel_branches(flash, dtype, place):
    for is_rms, p, of_x1 in itertools.product([False, True], [0.0, 0.3], [dtype, None]):
        inputs = [draw(place, ROWS, it) for it in (dtype, of_x1, torch.float32)]
        inputs += [draw(place, WIDTH, dtype) for _ in range(4)]
        *outputs, dmask0, dmask1 = flash.DropoutAddLayerNormParallelResidualFn.apply(
            *inputs, p, EPS, True, True, is_rms, True
        )
        x0, x1, residual, *affine = wide = widened(*inputs)
        x = (x0 * dmask0 + (0 if x1 is None else x1 * dmask1)) / (1 - p) + residual
        expected = [normalised(x, *affine[:2], is_rms), normalised(x, *affine[2:], is_rms), x]
        assert_same(outputs, inputs, expected, wide)
