"""The norms on the inputs with which torch tests its own."""

import opkiln.torch
import pytest
import torch
import torch.nn.functional as F
from support.norm_situations import Watching

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# The entries of op_db, and the function that takes each one's samples.
ENTRIES = {
    "native_layer_norm": "layer_norm",
    "nn.functional.layer_norm": "layer_norm",
    "nn.functional.rms_norm": "rms_norm",
}


@pytest.fixture(scope="module")
def infos():
    """Importing these would otherwise freeze torch's backend flags for all later tests."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    return {info.name: info for info in [*op_db, *module_db]}


def widened(value):
    if not isinstance(value, torch.Tensor):
        return value
    wide = torch.complex128 if value.is_complex() else torch.float64
    return value.detach().to(wide).requires_grad_(value.requires_grad)


def assert_follows(y, inputs, exact_y, exact_inputs):
    """Compares the output and all gradients."""
    dy = torch.rand_like(y)
    actual = y, *torch.autograd.grad(y, inputs, dy)
    expected = exact_y, *torch.autograd.grad(exact_y, exact_inputs, dy.to(exact_y.dtype))
    # In a row of one element, float32's rounding errors are multiplied by 1 / sqrt(eps).
    tolerance = max(2 * torch.finfo(y.dtype).eps, 1e-10 if y.dtype is torch.float64 else 1e-4)
    for one, like, other in zip(actual, (inputs[0], *inputs), expected):
        assert one.dtype == like.dtype and other.isfinite().all()
        torch.testing.assert_close(one.to(other.dtype), other, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("entry", ENTRIES)
def test_op_db_samples(infos, entry, place):
    ours, theirs = getattr(opkiln.torch, ENTRIES[entry]), getattr(F, ENTRIES[entry])
    count = 0
    for dtype in infos[entry].supported_dtypes(place):
        for plain in infos[entry].sample_inputs(place, dtype, requires_grad=True):
            for sample in (plain, plain.noncontiguous()):
                arguments, options = [sample.input, *sample.args], dict(sample.kwargs)
                y = ours(*arguments, **options)
                if ENTRIES[entry] == "rms_norm" and len(arguments) < 4:
                    options.setdefault(
                        "eps", torch.finfo(torch.promote_types(dtype, torch.float)).eps
                    )
                wide = list(map(widened, arguments))
                inputs, exact_inputs = (
                    list(filter(torch.is_tensor, it)) for it in (arguments, wide)
                )
                assert_follows(y, inputs, theirs(*wide, **options), exact_inputs)
                with torch.no_grad():
                    assert torch.equal(ours(*arguments, **sample.kwargs), y)
                count += 1
    assert count >= 40


@pytest.mark.parametrize("entry", ["native_layer_norm", "nn.functional.rms_norm"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, Watching])
def test_op_db_errors(infos, entry, mode, place):
    errors = list(infos[entry].error_inputs(place))
    assert errors
    for error in errors:
        sample = error.sample_input
        x = sample.input.requires_grad_()
        with mode(), pytest.raises(error.error_type, match=r"shape|weight|bias"):
            getattr(opkiln.torch, ENTRIES[entry])(x, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_module_db_samples(infos, name, dtype, place):
    info = infos[f"nn.{name}"]
    samples = info.module_inputs_func(info, place, dtype, requires_grad=True, training=True)
    assert samples
    for sample in samples:
        given = sample.constructor_input
        ours, theirs = (
            getattr(home, name)(*given.args, **given.kwargs).to(place)
            for home in (opkiln.torch, torch.nn)
        )
        for parameter in ours.to(dtype).parameters():
            torch.nn.init.uniform_(parameter, -2, 2)
        theirs.double().load_state_dict(ours.state_dict())
        (x,) = sample.forward_input.args
        inputs, exact_inputs = [x, *ours.parameters()], [widened(x), *theirs.parameters()]
        assert_follows(ours(x), inputs, theirs(exact_inputs[0]), exact_inputs)
