"""The softmax, weight-gradient and flattening modules, alone and under the real megatron-core."""

import pytest
import torch
from opkiln._frameworks import apex_c, weight_gradient
from opkiln._frameworks.deepspeed import utils
from opkiln._frameworks.softmax import causal, masked, plain
from support.frameworks import megatron_path, unpacked
from support.numerics import assert_close

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


def check(tensor, expected, scale=0.0):
    dtype = str(tensor.dtype)[len("torch.") :]
    assert_close(tensor.double().cpu(), expected.detach().cpu(), dtype, scale=scale)


@pytest.mark.parametrize("layer", ["softmax", "linear"])
def test_megatron_core_runs_with_its_fusions_on(user, layer):
    user.succeeds("megatron_core.py", layer, PYTHONPATH=megatron_path())


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("softmax", "No module named 'scaled_masked_softmax_cuda'"),
        ("linear", "fused_weight_gradient_mlp_cuda module is not found"),
    ],
)
@pytest.mark.slow
def test_megatron_core_fails_alone(user, layer, message):
    assert message in user.fails("megatron_core.py", layer, PYTHONPATH=megatron_path())


def test_modules_that_megatron_would_build_are_served_unless_they_are_edited(user, tmp_path):
    sources = unpacked("colossalai", "0.3.0") / "colossalai/kernel/cuda_native/csrc"
    user.succeeds("megatron_jit.py", sources, TORCH_EXTENSIONS_DIR=tmp_path / "built")
    assert not (tmp_path / "built").exists()


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
@pytest.mark.parametrize("module", [plain, masked, causal], ids=["plain", "masked", "causal"])
def test_softmax(place, module, dtype):
    torch.manual_seed(0)
    x, dy = torch.randn(2, 2, 3, 20, 20).to(place, dtype)
    hidden, mask = torch.zeros(20, 20, dtype=torch.bool, device=place), []
    if module is masked:
        hidden = torch.rand(2, 1, 20, 20, device=place) < 0.3
        hidden[1, 0, 7] = True
        mask = [hidden.byte()]
    elif module is causal:
        x, dy, hidden = x[0], dy[0], (~hidden).triu(1)
    scale = torch.tensor([0.75])[0]
    y = module.forward(x.requires_grad_(), *mask, scale)
    assert not y.requires_grad
    check(y, (0.75 * x.double()).masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num(0))

    # autograd hands on gradients in any layout.
    dy = dy.transpose(-1, -2)
    product = y.double() * dy.double()
    expected = 0.75 * (product - y.double() * product.sum(-1, keepdim=True))
    check(module.backward(dy, y, scale), expected, scale=1e-2)


def test_a_mask_that_does_not_fit_is_a_runtime_error():
    with pytest.raises(RuntimeError):
        masked.forward(torch.ones(1, 1, 4, 8), torch.ones(1, 1, 4, 7, dtype=torch.bool), 1.0)


def test_callers_choose_the_fused_softmax_where_they_always_did():
    blocks = {8: 32, 16: 16, 17: 8, 128: 8, 129: 4, 16384: 4}
    assert {keys: masked.get_batch_per_block(64, keys, 2, 4) for keys in blocks} == blocks


@pytest.mark.parametrize(
    ("dtype", "main"), [(HALF, FLOAT), (BFLOAT, FLOAT), (FLOAT, FLOAT), (HALF, HALF), (BFLOAT,) * 2]
)
def test_weight_gradient_is_added_in_place_and_rounded_once(place, dtype, main):
    torch.manual_seed(0)
    x = torch.randn(3, 11, 24).to(place, dtype).transpose(0, 1).requires_grad_()
    dy = torch.randn(11, 3, 40).to(place, dtype)
    buffer = torch.randn(42, 24).to(place, main)
    expected = buffer.double()
    expected[1:-1] += torch.einsum("sbo,sbi->oi", dy.double(), x.double())
    name = "wgrad_gemm_accum_fp32" if main == FLOAT else "wgrad_gemm_accum_fp16"
    getattr(weight_gradient, name)(x, dy, buffer[1:-1])
    assert not buffer.requires_grad
    check(buffer, expected, scale=6)


def test_flatten_copies_and_unflatten_gives_views(place):
    tensors = [torch.randn(3, 2, device=place).t(), torch.randn(4, device=place)]
    flat = apex_c.flatten(tensors)
    assert torch.equal(flat, torch.cat([tensors[0].reshape(-1), tensors[1]]))
    views = apex_c.unflatten(flat, tensors)
    flat.neg_()
    assert isinstance(views, list) and len(views) == 2
    assert all(torch.equal(view, -tensor) for view, tensor in zip(views, tensors))


def test_bytes_are_a_tensors_own_memory():
    tensors = [torch.randn(5, 3)[1:].t(), torch.tensor(7), torch.tensor([True, False])]
    for view, tensor in zip(utils.cast_to_byte_tensor(tensors), tensors):
        assert view.dtype == torch.uint8 and view.shape == (tensor.nbytes,)
        view.zero_()
        assert not tensor.any()
