"""Small problems for the classes of opkiln.torch, with torch's classes in float64 as the judge."""

import io

import opkiln.torch
import pytest
import torch

from support.numerics import assert_close

LIKE_TORCH = [
    ("Adam", dict(weight_decay=0.1)),
    ("Adam", dict(amsgrad=True, maximize=True, betas=(0.5, 0.6))),
    ("AdamW", dict(weight_decay=0.3)),
    ("SGD", dict(weight_decay=0.1)),
    ("SGD", dict(momentum=0.9, dampening=0.3, weight_decay=0.1, maximize=True)),
    ("SGD", dict(momentum=0.9, nesterov=True)),
    ("Adagrad", dict(lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.5)),
]
EVERY_CLASS = [LIKE_TORCH[2], LIKE_TORCH[4], LIKE_TORCH[6], ("Lion", {}), ("LAMB", {})]
like_torch = pytest.mark.parametrize(("name", "options"), LIKE_TORCH, ids=str)
every_class = pytest.mark.parametrize(("name", "options"), EVERY_CLASS, ids=str)


def random(shape, seed):
    """Values that every float dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=generator) * 16).round().add(0.5).div(16)


def make_params(place, dtype=torch.float32):
    shapes = [(3, 700), (5,), (), (0, 2), (2, 3, 4, 5)]
    return [random(shape, 7).to(place, dtype).requires_grad_() for shape in shapes]


def make(module, name, options, params, **more):
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02}]
    return getattr(module, name)(groups, **{"lr": 0.05, **options, **more})


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_grads(optimizer, seed, factor=1):
    """The second parameter has a gradient only on even steps."""
    for index, param in enumerate(params_of(optimizer)):
        grad = factor * random(param.shape, 100 * seed + index).to(param.device, param.dtype)
        param.grad = None if index == 1 and seed % 2 else grad


def train(optimizer, seeds):
    for seed in seeds:
        set_grads(optimizer, seed)
        optimizer.step()
    return optimizer


def values(tensor):
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().numpy()


def assert_alike(ours, theirs, dtype="float32", scale=5):
    for param, other in zip(params_of(ours), params_of(theirs)):
        assert_close(values(param), values(other), dtype, scale=scale)
        state, other_state = ours.state.get(param, {}), theirs.state.get(other, {})
        assert state.keys() == other_state.keys()
        for key in state:
            assert_close(values(state[key]), values(other_state[key]), dtype, scale=scale, what=key)


def reference(name, options, seeds=()):
    module = torch.optim if hasattr(torch.optim, name) else opkiln.torch
    return train(make(module, name, options, make_params("cpu", torch.float64)), seeds)


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()))
