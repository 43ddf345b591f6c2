"""Trains a small model, with torch's optimizer in float64 as the judge. Runs on torch 1.12."""

import copy
import functools
import os
import pathlib

import torch

OPTIONS = {"lr": 1e-2, "weight_decay": 0.1}
STEPS = 6
SCALE = 0.75


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(9, 33), torch.nn.Tanh(), torch.nn.Linear(33, 3))


def loss_of(model, seed):
    x = torch.randn(16, 9, generator=torch.Generator().manual_seed(seed))
    x = x.to(next(model.parameters()).dtype)
    return (model(x) - x[:, :3]).square().mean()


def train(model, optimizer, ranks=1):
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(loss_of(model, step * ranks + rank) for rank in range(ranks)) / ranks).backward()
        optimizer.step()
    return model


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance)


def assert_trained_as(model, judge, ranks=1, **options):
    expected = make_model().double()
    untrained = copy.deepcopy(expected)
    train(expected, judge(expected.parameters(), **{**OPTIONS, **options}), ranks)
    assert loss_of(expected, 99) < loss_of(untrained, 99)
    for actual, wanted in zip(model.parameters(), expected.parameters()):
        assert_close(actual, wanted)


def assert_follows(optimizer, judge, judge_options=None, **options):
    model = make_model()
    train(model, optimizer(model.parameters(), **{**OPTIONS, **options}))
    assert_trained_as(model, judge, **(judge_options or {}))


def assert_is_layer_norm(norm, dtype=torch.float32, tolerance=2e-5):
    """The output and all gradients of a module of width 24, with an eps of 1e-5."""
    torch.manual_seed(0)
    for param in norm.parameters():
        torch.nn.init.normal_(param)
    inputs = [torch.randn(2, 5, 24).to(dtype).requires_grad_(), *norm.parameters()]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    y = norm(inputs[0])
    expected = torch.nn.functional.layer_norm(wide[0], (24,), *wide[1:])
    dy = torch.randn(y.shape).to(y.dtype)
    actual = y, *torch.autograd.grad(y, inputs, dy)
    for one, other in zip(actual, (expected, *torch.autograd.grad(expected, wide, dy.double()))):
        assert_close(one, other, tolerance)


def causal_mask():
    return torch.ones(32, 32, dtype=torch.bool).triu(1)


def function_of(module, *mask):
    """A native softmax module, differentiated as its callers do it."""
    scale = torch.tensor([SCALE])[0]

    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = module.forward(x, *mask, scale)
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, dy):
            return module.backward(dy, *ctx.saved_tensors, scale)

    return Softmax.apply


def assert_is_softmax(softmax, hidden=None, shape=(2, 4, 32, 32), dtype=torch.float16):
    """The output and gradient of a softmax of SCALE * x, which leaves out what is `hidden`."""
    torch.manual_seed(0)
    x, dy = (3 * torch.randn(shape)).to(dtype).requires_grad_(), torch.randn(shape).to(dtype)
    wide = x.detach().double().requires_grad_()
    scores = SCALE * wide if hidden is None else (SCALE * wide).masked_fill(hidden, -torch.inf)
    y, expected = softmax(x), scores.softmax(-1)
    y.backward(dy)
    expected.backward(dy.double())
    step = torch.finfo(dtype).eps
    assert y.dtype == x.grad.dtype == dtype
    torch.testing.assert_close(y.double(), expected, rtol=step, atol=1e-7)
    assert_close(x.grad, wide.grad, step)


def assert_is_colossalai_softmax(layers):
    """`layers` is its scaled_softmax module. With no mask function, only the fused path works."""
    mask = torch.rand(2, 1, 32, 32) < 0.3
    for kind, hidden in (("padding", mask), ("causal", causal_mask())):
        settings = True, False, layers.AttnMaskType[kind], True, None, True, SCALE
        layer = layers.FusedScaleMaskSoftmax(*settings)
        assert_is_softmax(functools.partial(layer, mask=mask), hidden)


def assert_is_opkilns(path):
    """The name of some folder above proves nothing, as a clone may have it."""
    import opkiln

    assert os.path.dirname(opkiln.__file__) in map(str, pathlib.Path(path).parents), path
