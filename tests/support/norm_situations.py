"""Ways to use a norm other than a plain call. Each takes a module and an input, and gives tensors.

A norm that is a true stand-in for torch's gives the same tensors as torch's in each.
"""

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

SITUATIONS = {}


def situation(function):
    SITUATIONS[function.__name__] = function
    return function


def make_pair(ours, theirs, place="cpu", **options):
    """Two float64 modules with the same state, and an input for them."""
    torch.manual_seed(0)
    pair = [ours(8, eps=1e-5, **options), theirs(8, eps=1e-5)]
    for parameter in pair[1].parameters():
        torch.nn.init.uniform_(parameter, 0.5, 2)
    pair[0].load_state_dict(pair[1].state_dict())
    x = torch.randn(2, 3, 8, dtype=torch.float64, device=place)
    return *(module.to(place, torch.float64) for module in pair), x


def loss_of(y):
    return y.sin().sum()


def trained(norm, x, call=None, **options):
    x = x.detach().requires_grad_()
    y = (call or norm)(x)
    return y, *torch.autograd.grad(loss_of(y), [x, *norm.parameters()], **options)


def with_weight(norm, weight):
    return lambda x: torch.func.functional_call(norm, {"weight": weight}, x)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **(keywords or {}))


class Listening(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **(keywords or {}))


class RefusingEmpty(TorchDispatchMode):
    """As a mode that checks each new tensor for NaN would."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert "empty" not in function.__name__, f"{function} gives memory that is not initialised"
        return function(*arguments, **(keywords or {}))


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        return 2 * result if function in (F.layer_norm, F.rms_norm) else result


class Doubled(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        return 2 * result if function in (F.layer_norm, F.rms_norm) else result


@situation
def dispatch_mode(norm, x):
    x.requires_grad_()
    with RefusingEmpty():
        y = norm(x)
        return y, torch.autograd.grad(loss_of(y), [x, *norm.parameters()])


@situation
def dispatch_mode_in_the_backward_pass(norm, x):
    loss = loss_of(norm(x.requires_grad_()))
    with RefusingEmpty():
        return torch.autograd.grad(loss, [x, *norm.parameters()])


@situation
def function_mode(norm, x):
    with Doubling():
        return trained(norm, x)


@situation
def default_device(norm, x):
    with torch.device("meta"):
        return trained(norm, x)


@situation
def subclass_as_input(norm, x):
    return [it.as_subclass(torch.Tensor) for it in trained(norm, x.as_subclass(Doubled))]


@situation
def subclass_as_weight(norm, x):
    return with_weight(norm, norm.weight.as_subclass(Doubled))(x).as_subclass(torch.Tensor)


@situation
def wrapper_as_input(norm, x):
    return [(it.a, it.b) for it in trained(norm, TwoTensor(x, x.cos()))]


@situation
def wrapper_as_weight(norm, x):
    y = with_weight(norm, TwoTensor(norm.weight.detach(), norm.weight.detach().cos()))(x)
    return y.a, y.b


@situation
def wrapper_as_gradient(norm, x):
    (dx,) = torch.autograd.grad(norm(x.requires_grad_()), x, TwoTensor(x.cos(), x.sin()))
    return dx.a, dx.b


@situation
def jagged(norm, x):
    return norm(torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged)).unbind()


@situation
def lazy_views(norm, x):
    zeros = torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)
    negated = with_weight(norm, torch._neg_view(norm.weight.detach()))
    return norm(torch._neg_view(x)), negated(x), norm(zeros)


@situation
def lazy_gradient(norm, x):
    return torch.autograd.grad(norm(x.requires_grad_()), x, torch._neg_view(x.cos()))


@situation
def gradients_enabled_in_inference_mode(norm, x):
    with torch.inference_mode(), torch.enable_grad():
        y = norm(x + 1)
    return y, torch.tensor(y.requires_grad)


@situation
def forward_derivative(norm, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(norm(forward_ad.make_dual(x, x.cos()))))


@situation
def vmap(norm, x):
    return torch.func.vmap(norm)(x)


@situation
def vmap_over_weights(norm, x):
    return torch.func.vmap(lambda weight: with_weight(norm, weight)(x))(x[0])


@situation
def vmap_of_grad(norm, x):
    return torch.func.vmap(torch.func.grad(lambda x: loss_of(norm(x))))(x)


@situation
def jvp(norm, x):
    return torch.func.jvp(norm, (x,), (x.cos(),))


@situation
def hessian(norm, x):
    return torch.func.hessian(lambda x: loss_of(norm(x)))(x[0, 0])


@situation
def vmap_of_the_backward_pass(norm, x):
    y = norm(x.requires_grad_())
    batch = torch.stack([x.sin(), x.cos()]).detach()
    return (
        torch.func.vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True))(batch),
        torch.autograd.grad(y, [x, norm.weight], batch, is_grads_batched=True),
    )


@situation
def tangent_of_the_backward_pass(norm, x):
    y = norm(x.requires_grad_())
    with forward_ad.dual_level():
        dy = forward_ad.make_dual(x.detach().sin(), x.detach().cos())
        return tuple(forward_ad.unpack_dual(torch.autograd.grad(y, x, dy)[0]))


@situation
def functionalize(norm, x):
    return torch.func.functionalize(norm)(x)


@situation
def second_derivative(norm, x):
    (slope,) = torch.autograd.grad(loss_of(norm(x.requires_grad_())), x, create_graph=True)
    return torch.autograd.grad(loss_of(slope), [x, *norm.parameters()])


@situation
def second_derivative_of_a_shared_and_hooked_weight(norm, x):
    norm.weight.register_hook(lambda gradient: gradient / 2)
    _, _, dweight, *_ = trained(norm, x, lambda x: norm(norm(x).tanh()), create_graph=True)
    return dweight, *torch.autograd.grad(loss_of(dweight), norm.weight)


@situation
def one_tensor_as_input_and_weight(norm, x):
    row = x[0, 0].requires_grad_()
    return torch.autograd.grad(loss_of(with_weight(norm, row)(row)), row, create_graph=True)


def checkpointed(norm, **options):
    return lambda x: checkpoint.checkpoint(
        lambda x: norm(x).cos(), x, use_reentrant=False, **options
    )


@situation
def checkpoint_rerun_outside_a_mode(norm, x):
    results = []
    for mode in (Watching, Listening):
        results += trained(norm, x, mode_around(mode, checkpointed(norm)))
    return results


def mode_around(mode, call):
    def call_in_mode(x):
        with mode():
            return call(x)

    return call_in_mode


@situation
def checkpoint_rerun_inside_a_mode(norm, x):
    loss = loss_of(checkpointed(norm)(x.requires_grad_()))
    with Watching():
        return torch.autograd.grad(loss, [x, *norm.parameters()])


@situation
def selective_checkpoint(norm, x):
    def contexts():
        kept = [torch.ops.aten.native_layer_norm.default, torch.ops.aten.mul.Tensor]
        return checkpoint.create_selective_checkpoint_contexts(kept)

    return trained(norm, x, checkpointed(norm, context_fn=contexts))


@situation
def traced_with_gradients(norm, x):
    return make_fx(lambda x: trained(norm, x))(x.cos())(x)


@situation
def traced_before_dispatch(norm, x):
    return make_fx(norm, pre_dispatch=True)(x.cos())(x)


@situation
def traced_symbolically(norm, x):
    return trained(norm, x, torch.fx.symbolic_trace(torch.nn.Sequential(norm)))


# torch has these two only for LayerNorm.
def strided_nested(norm, x):
    return norm(torch.nested.nested_tensor([x[0], x[1, :2]])).unbind()


def per_sample_gradients(norm, x):
    loss_of(call_for_per_sample_grads(norm)(x)).backward()
    return [parameter.grad_sample for parameter in norm.parameters()]
