"""Runs our optimizers on the inputs of torch's tests, whose import changes torch's settings."""

import copy
import itertools
import warnings

import opkiln.torch
import torch
from torch.testing._internal.common_optimizers import optim_db

# torch refuses these, but they have a meaning, and programs that pass them to our classes work.
TAKEN = (
    "foreach",
    "betas must be either",
    "Invalid dampening value: -0.5",
    "Invalid dampening value: 1.5",
)
WIDER = {
    torch.float32: torch.float64,
    torch.float64: torch.float64,
    torch.complex64: torch.complex128,
}


def train(kind, dtype, options, schedulers=(), sparse=False):
    generator = torch.Generator().manual_seed(0)

    def draw(shape):
        narrow = torch.complex64 if dtype.is_complex else torch.float32
        return torch.randn(shape, dtype=narrow, generator=generator).to(dtype)

    params = [("weight", draw((5, 10))), ("bias", draw(10)), ("unused", draw(3))]
    optimizer = kind(params, **copy.deepcopy(options))
    schedulers = [make(optimizer) for make in schedulers]
    for _ in range(6):
        for _, param in params[:2]:
            param.grad = draw(param.shape).to_sparse() if sparse else draw(param.shape)
        optimizer.step()
        for scheduler in schedulers:
            on_plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
            scheduler.step(*[1.0] * on_plateau)
    states = optimizer.state_dict()["state"].values()
    tensors = [param for _, param in params] + [it[key] for it in states for key in sorted(it)]
    return [tensor.to_dense().to(WIDER.get(dtype, dtype)) for tensor in tensors]


def compare(ours, theirs, dtype, options, **more):
    # On the CPU torch takes neither `capturable` nor, with every dtype, `fused`.
    plain = {name: value for name, value in options.items() if name not in ("capturable", "fused")}
    found, expected = (
        train(ours, dtype, options, **more),
        train(theirs, WIDER[dtype], plain, **more),
    )
    # A tensor among the options is float32, and torch computes with it as such.
    torch.testing.assert_close(
        found, expected, rtol=1e-5, atol=1e-5, msg=lambda it: f"{options}: {it}"
    )


def error_of(kind, case):
    params = [torch.ones(1)] if case.params is None else case.params
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            kind(params, **case.kwargs)
        except Exception as error:
            return error
    return None


def main():
    samples = errors = 0
    for info in optim_db:
        theirs, ours = info.optim_cls, getattr(opkiln.torch, info.optim_cls.__name__, None)
        if ours is None:
            continue
        # The inputs for a GPU are those for the CPU and more, and hold no tensor of that device.
        inputs = info.optim_inputs_func(device="cuda")
        for case, dtype, way in itertools.product(inputs, WIDER, ({}, {"fused": True})):
            compare(ours, theirs, dtype, {**case.kwargs, **way})
            samples += 1
        for schedulers in info.scheduler_inputs:
            compare(ours, theirs, torch.float32, {"lr": 0.01}, schedulers=schedulers)
        if info.supports_sparse:
            options, schedulers = info.metadata_for_sparse
            compare(ours, theirs, torch.float32, options, schedulers=schedulers, sparse=True)
        for bad in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
            error = error_of(ours, bad.optimizer_error_input)
            if any(words in bad.error_regex for words in TAKEN):
                assert error is None, error
                continue
            assert isinstance(error, bad.error_type), (bad.error_regex, error)
            names = bad.optimizer_error_input.kwargs
            assert not names or any(name in str(error) for name in names), error
            errors += 1
    print(samples, errors)


main()
