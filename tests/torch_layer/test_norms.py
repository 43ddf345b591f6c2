import copy
import pickle
import weakref

import opkiln.torch
import pytest
import torch
import torch.nn.functional as F
from support.numerics import EPSILON, assert_close
from support.pairwise import parametrize_pairwise
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

NORMS = [
    pytest.param((opkiln.torch.LayerNorm, torch.nn.LayerNorm), id="layer_norm"),
    pytest.param((opkiln.torch.RMSNorm, torch.nn.RMSNorm), id="rms_norm"),
]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(params=NORMS)
def classes(request):
    return request.param


@pytest.fixture
def make(classes, place):
    def make_module(shape=64, **options):
        torch.manual_seed(0)
        module = classes[0](shape, eps=1e-5, device=place, **options)
        for name, parameter in module.named_parameters():
            torch.nn.init.uniform_(parameter, *((0.5, 2) if name == "weight" else (-0.5, 0.5)))
        return module

    return make_module


def in_float64(module):
    """torch's own module with the same state."""
    base = torch.nn.LayerNorm if isinstance(module, torch.nn.LayerNorm) else torch.nn.RMSNorm
    options = {"bias": module.bias is not None} if base is torch.nn.LayerNorm else {}
    twin = base(module.normalized_shape, 1e-5, module.elementwise_affine, **options).double()
    twin.load_state_dict(module.state_dict())
    return twin


def assert_same(actual, expected, steps=1, source=torch.float64):
    """To the precision of `actual`, or of the `source` dtype behind it if that is coarser."""
    coarser = max(actual.dtype, source, key=lambda dtype: torch.finfo(dtype).eps)
    dtype = str(coarser)[len("torch.") :]
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    scale = float(expected.abs().mean()) if expected.numel() else 0
    rtol = steps * max(EPSILON[dtype], 1e-13 if dtype == "float64" else 3e-6)
    assert_close(actual, expected, dtype, rtol=rtol, scale=scale)


def check(module, x, call=None, steps=1):
    """Compares the output and every gradient with torch's in float64, and returns the output."""
    module.zero_grad()
    twin, x = in_float64(module), x.detach().requires_grad_()
    exact_x = x.detach().cpu().double().requires_grad_()
    y, exact_y = (module if call is None else call)(x), twin(exact_x)
    # Uniform, since a dy that happens to repeat the draw of x would make dx cancel to nothing.
    dy = torch.empty_like(y).uniform_(-2, 2).transpose(0, -1).contiguous().transpose(0, -1)
    y.backward(dy)
    exact_y.backward(dy.cpu().double())
    assert_same(y, exact_y, steps)
    for ours, exact in zip([x, *module.parameters()], [exact_x, *twin.parameters()]):
        if ours.requires_grad:
            assert ours.grad.dtype == ours.dtype
            assert_same(ours.grad, exact.grad, steps, y.dtype)
    return y


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_every_pair_of_dtypes(make, place, memory_efficient):
    for dtype in FLOATS:
        for weight_dtype in FLOATS:
            module = make(dtype=weight_dtype, memory_efficient=memory_efficient)
            x = torch.randn(2, 5, 64, device=place, dtype=dtype)
            assert check(module, x, steps=4 if memory_efficient else 1).dtype == dtype


def test_shapes_and_layouts(make, place):
    images = torch.randn(2, 6, 4, 8, device=place)
    check(make((4, 8)), images)
    check(make((6, 4, 8)), images.contiguous(memory_format=torch.channels_last))
    check(make(6), images.permute(0, 2, 3, 1))
    check(make(3), images[..., 1:7:2])
    check(make(8), images[:1, 0, 0].expand(5, 8))
    check(make(8), images[0, 0, 0])
    check(make(8), images[:0])
    check(make(31), images.flatten()[1:63].view(2, 31))


def test_a_weight_that_is_not_contiguous(make, place):
    module = make((4, 8))
    module.weight.data = module.weight.data.t().contiguous().t()
    check(module, torch.randn(3, 4, 8, device=place))


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_absent_and_frozen_parameters(make, place, memory_efficient):
    x = torch.randn(7, 64, device=place)
    check(make(elementwise_affine=False, memory_efficient=memory_efficient), x)
    module = make(memory_efficient=memory_efficient)
    module.weight.requires_grad_(False)
    check(module, x)
    assert module.weight.grad is None
    check(opkiln.torch.LayerNorm(64, bias=False, device=place), x)


def test_functions_have_the_defaults_of_torch(place):
    for dtype in FLOATS:
        x = (torch.randn(3, 16, device=place) * 1e-3).to(dtype)
        assert_same(opkiln.torch.layer_norm(x, [16]), F.layer_norm(x, [16]), steps=2)
        assert_same(opkiln.torch.rms_norm(x, [16]), F.rms_norm(x, [16]), steps=2)


def test_without_autograd(make, place):
    module, x = make(), torch.randn(7, 64, device=place)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = module(x + 0)
        assert torch.equal(y, module(x))


def test_memory_efficient_frees_the_input(make, place):
    for memory_efficient in (False, True):
        module = make(memory_efficient=memory_efficient)
        x = torch.randn(7, 64, device=place, requires_grad=True) + 1
        storage = weakref.ref(x.untyped_storage())
        y = module(module(x))
        del x
        assert (storage() is None) == memory_efficient
        y.sum().backward()


@parametrize_pairwise(dtype=FLOATS[:3], columns=[1, 64], small=[0.0, 1e-8])
def test_memory_efficient_with_weights_too_small_to_invert(make, place, dtype, columns, small):
    module, x = make(dtype=dtype, memory_efficient=True), torch.randn(9, 64, device=place)
    check(module, x.to(dtype), steps=4)
    # Through .data, which leaves no trace in the parameter's version.
    module.weight.data[:columns] = small
    check(module, x.to(dtype), steps=4)


def test_autocast_gives_the_dtype_that_torch_does(make, classes, place):
    module, theirs = make(), classes[1](64, elementwise_affine=False)
    for dtype in (torch.bfloat16, torch.float32):
        x = torch.randn(7, 64, device=place, dtype=dtype)
        with torch.autocast(place, torch.bfloat16):
            assert check(module, x).dtype == theirs(x).dtype


def test_second_derivatives(make, place):
    module = make(5, dtype=torch.float64)
    x = torch.randn(3, 5, device=place, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x, *_: module(x), (x, *module.parameters()))
    y = make(5, memory_efficient=True)(x)
    with pytest.raises(RuntimeError, match="memory_efficient=False"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_output_gradients_with_no_storage(make, place):
    module, x = make(5), torch.randn(3, 5, device=place)
    jacobian = torch.autograd.functional.jacobian
    assert_same(jacobian(module, x, vectorize=True), jacobian(in_float64(module), x.cpu().double()))
    module(x).sgn().sum().backward()
    assert module.weight.grad.tolist() == [0] * 5


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_derivatives(make, place, mode):
    module, (x, tangent) = make(), torch.randn(2, 7, 64, device=place)
    with mode(), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        actual = forward_ad.unpack_dual(module(dual)).tangent
        expected = forward_ad.unpack_dual(in_float64(module)(dual.cpu().double())).tangent
    assert_same(actual, expected, steps=2)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("affine", [True, False])
def test_compiles_to_one_graph(make, place, affine, backend):
    torch.compiler.reset()
    module = make(elementwise_affine=affine, memory_efficient=True)
    backend = "inductor" if place == "cuda" else backend
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    for rows in (3, 5):
        check(module, torch.randn(64, rows, 2, device=place).transpose(0, 2), call=compiled)


@pytest.mark.slow
@pytest.mark.parametrize("centered", [True, False])
def test_the_custom_op_keeps_the_rules_of_torch(centered):
    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 8), (8,)])
    arguments = x, None, weight, None, centered, 1, 1e-5, x.dtype, x.dtype, 0.0, False
    results = torch.library.opcheck(torch.ops.opkiln.norm.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore")
def test_tracing_transforms_and_meta_tensors(make, place):
    module, x = make(), torch.randn(4, 7, 64, device=place)
    if hasattr(torch.jit, "trace"):
        assert_same(torch.jit.trace(module, x + 1)(x), module(x))
    assert_same(torch.func.vmap(module)(x), module(x))
    assert_same(make_fx(module)(x * x)(x), module(x))
    nested = torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged)
    assert_same(module(nested).unbind()[1], module(x[1, :2]))
    assert module.to("meta")(x.to("meta")).shape == x.shape


def test_state_moves_to_torch_and_back(classes, make, place):
    ours, theirs = make(), classes[1](64, eps=1e-5, device=place)
    assert isinstance(ours, classes[1])
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(7, 64, device=place)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(twin(x), theirs(x))
    ours.reset_parameters()
    for name, value in classes[1](64, device=place).state_dict().items():
        assert torch.equal(ours.state_dict()[name], value)
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours(x), theirs(x))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_wrong_tensors(make, place):
    module, x = make(), torch.randn(7, 64, device=place)
    with pytest.raises(ValueError, match=r"normalized_shape \(64,\) .* \(64, 7\)"):
        module(x.t())
    with pytest.raises(TypeError, match="x must be float16"):
        module(x.long())
    with pytest.raises(TypeError, match="to_dense"):
        module(x.to_sparse())
    with pytest.raises(ValueError, match="dimension 0 of weight must be 64"):
        opkiln.torch.rms_norm(x, 64, x[0, :5])
    with pytest.raises(TypeError, match=r"'weight' .* must be Tensor"):
        opkiln.torch.layer_norm(x, 64, [1.0] * 64)
