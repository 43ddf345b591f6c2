"""All that is listed here must keep working in later releases. Add to it, and change nothing."""

import inspect
import pkgutil
import re
import subprocess
from pathlib import Path

import opkiln
import opkiln.torch
import pytest

ROOT = Path(__file__).parents[2]

BUILT_INS = {
    "cpu_adam": {
        "step": "p g m v step lr=0.001 beta1=0.9 beta2=0.999 eps=1e-08 weight_decay=0.0 adamw=True"
        " grad_multiplier=1.0 copy_to=None bias_correction=True"
    },
    "fused_optim": {
        "adagrad": "p g v step=0 lr=0.01 eps=1e-10 weight_decay=0.0 lr_decay=0.0 decoupled=False"
        " grad_multiplier=1.0 copy_to=None steps=None step_tensor=None lr_tensor=None"
        " inv_scale=None unscaled_to=None skip=None",
        "adam": "p g m v step=0 lr=0.001 beta1=0.9 beta2=0.999 eps=1e-08 weight_decay=0.0"
        " adamw=True grad_multiplier=1.0 copy_to=None bias_correction=True max_v=None steps=None"
        " step_tensor=None lr_tensor=None inv_scale=None unscaled_to=None skip=None",
        "axpby": "x y out a b found_inf=None check_x=True check_y=True",
        "l2norm": "x total each=None inv_scale=None found_inf=None",
        "lamb": "p g m v step=0 lr=0.001 beta1=0.9 beta2=0.999 eps=1e-06 weight_decay=0.01"
        " adamw=True grad_multiplier=1.0 copy_to=None bias_correction=True grad_averaging=True"
        " grad_norm=None max_grad_norm=1.0 always_adapt=False min_ratio=0.0 max_ratio=1e+300"
        " ratios=None steps=None step_tensor=None lr_tensor=None inv_scale=None unscaled_to=None"
        " skip=None found_inf=None",
        "lion": "p g m lr=0.0001 beta1=0.9 beta2=0.99 weight_decay=0.0 grad_multiplier=1.0"
        " copy_to=None lr_tensor=None inv_scale=None unscaled_to=None skip=None",
        "scale": "x out factor found_inf=None",
        "sgd": "p g m=None lr=0.001 momentum=0.0 dampening=0.0 weight_decay=0.0 nesterov=False"
        " first_step=False decoupled=False grad_multiplier=1.0 copy_to=None lr_tensor=None"
        " inv_scale=None unscaled_to=None skip=None",
    },
    "layer_norm": {
        "backward": "dy saved mean rstd dx weight=None bias=None dweight=None dbias=None dims=1"
        " from_output=False dsum=None dresidual=None weight_offset=0.0 samples=0",
        "forward": "x y weight=None bias=None mean=None rstd=None eps=1e-05 dims=1 residual=None"
        " sum=None weight_offset=0.0 samples=0",
    },
    "rms_norm": {
        "backward": "dy saved rstd dx weight=None dweight=None dims=1 from_output=False dsum=None"
        " dresidual=None weight_offset=0.0 samples=0 dbias=None",
        "forward": "x y weight=None rstd=None eps=1e-05 dims=1 residual=None sum=None"
        " weight_offset=0.0 samples=0 bias=None",
    },
    "softmax": {"backward": "dy y dx scale=1.0", "forward": "x y scale=1.0 mask=None causal=False"},
}
TORCH = {
    "LAMB": "params lr=0.001 betas=(0.9, 0.999) eps=1e-06 weight_decay=0.01 *"
    " bias_correction=True grad_averaging=True max_grad_norm=1.0 always_adapt=False"
    " maximize=False capturable=False master_weights=False stochastic_rounding=False"
    " fused=None shard_group=None",
    "SGD": "params lr=0.001 momentum=0 dampening=0 weight_decay=0 nesterov=False *"
    " maximize=False foreach=None differentiable=False fused=None master_weights=False"
    " max_grad_norm=None stochastic_rounding=False shard_group=None",
    "Adagrad": "params lr=0.01 lr_decay=0 weight_decay=0 initial_accumulator_value=0 eps=1e-10"
    " foreach=None * maximize=False differentiable=False fused=None master_weights=False"
    " max_grad_norm=None stochastic_rounding=False shard_group=None",
    "Adam": "params lr=0.001 betas=(0.9, 0.999) eps=1e-08 weight_decay=0 amsgrad=False *"
    " foreach=None maximize=False capturable=False differentiable=False fused=None"
    " decoupled_weight_decay=False master_weights=False max_grad_norm=None"
    " stochastic_rounding=False shard_group=None",
    "AdamW": "params lr=0.001 betas=(0.9, 0.999) eps=1e-08 weight_decay=0.01 amsgrad=False"
    " **options",
    "LayerNorm": "normalized_shape eps=1e-05 elementwise_affine=True bias=True device=None"
    " dtype=None * memory_efficient=False weight_offset=0.0",
    "Lion": "params lr=0.0001 betas=(0.9, 0.99) weight_decay=0 * maximize=False"
    " master_weights=False max_grad_norm=None stochastic_rounding=False fused=None"
    " shard_group=None",
    "RMSNorm": "normalized_shape eps=None elementwise_affine=True device=None dtype=None *"
    " memory_efficient=False weight_offset=0.0",
    "layer_norm": "input normalized_shape weight=None bias=None eps=1e-05 * memory_efficient=False"
    " residual=None weight_offset=0.0 scale=None shift=None",
    "rms_norm": "input normalized_shape weight=None eps=None * memory_efficient=False"
    " residual=None weight_offset=0.0 scale=None shift=None",
    "scaled_softmax": "x scale mask=None causal=False",
    "swap_norms": "model",
}
C_FUNCTIONS = "call function_name last_error launch load release version"

# A program or an op that was built against an earlier header has these numbers in it.
# client/runtime/call_context.hpp says how op.h can grow without changing them.
LAYOUT = """
    #include <opkiln/read.h>
    #include <opkiln/opkiln.hpp>
    using namespace opkiln;
    #define AT(type, member, offset) static_assert(offsetof(type, member) == offset)
    static_assert(OPKILN_ABI_VERSION == 1);
    static_assert(sizeof(Tensor) == 48 && sizeof(opkiln_tensor) == 48 && sizeof(TensorList) == 16);
    AT(Tensor, device, 8); AT(Tensor, ndim, 16); AT(Tensor, dtype, 20); AT(Tensor, shape, 24);
    AT(Tensor, strides, 32); AT(Tensor, byte_offset, 40); AT(TensorList, size, 8);
    AT(DType, bits, 1); AT(DType, lanes, 2); AT(Device, index, 4); AT(Dim3, y, 4); AT(Dim3, z, 8);
    static_assert(sizeof(LaunchShape) == 28 && sizeof(Gpu) == 16 && sizeof(Context) >= 80);
    static_assert(sizeof(half) == 2 && sizeof(bfloat16) == 2);
    AT(opkiln_tensor, dtype, 20); AT(opkiln_tensor, strides, 32);
    AT(LaunchShape, block, 12); AT(LaunchShape, shared_bytes, 24);
    AT(opkiln_launch_shape, block, 12); AT(opkiln_launch_shape, shared_bytes, 24);
    AT(Gpu, multiprocessors, 4); AT(Gpu, max_shared_bytes, 8);
    AT(Gpu, max_threads_per_multiprocessor, 12); AT(Context, size, 0);
    AT(Context, device, 8); AT(Context, stream, 16); AT(Context, gpu, 24); AT(Context, threads, 40);
    AT(Context, parallel_for_fn, 48); AT(Context, launch_fn, 56); AT(Context, workspace_fn, 64);
    AT(Context, fail_fn, 72); AT(LaunchContext, launch_with_fn, 80); AT(LaunchOptions, cluster, 4);
    AT(ReadContext, read_fn, 88);
    static_assert(sizeof(opkiln_value) == 64); AT(opkiln_value, name, 8); AT(opkiln_value, as, 16);
    AT(opkiln_load_options, source, 8); AT(opkiln_load_options, defines, 16);
    AT(opkiln_load_options, include_dirs, 24); AT(opkiln_load_options, flags, 32);
    static_assert(int(Failure::type) == 1 && int(Failure::value) == 2);
    static_assert(int(Failure::runtime) == 3);
    static_assert(OPKILN_TYPE_ERROR == 1 && OPKILN_VALUE_ERROR == 2 && OPKILN_ERROR == 3);
    static_assert(OPKILN_INTEGER == 1 && OPKILN_UNSIGNED == 2 && OPKILN_REAL == 3);
    static_assert(OPKILN_TENSOR == 4 && OPKILN_CONST_TENSOR == 5 && OPKILN_LIST == 6);
"""


def public(names):
    return {name for name in names if not name.startswith("_")}


def spelled(function):
    signature = inspect.signature(function)
    kept = [each for each in signature.parameters.values() if not each.name.startswith("_")]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in kept])
    return re.sub(r", (?![\d.]+\))", " ", str(bare)[1:-1])


def test_the_package():
    # `annotations` is from __future__.
    assert public(dir(opkiln)) - {"annotations"} == {"Error", "load_op", "torch"}
    assert public(module.name for module in pkgutil.iter_modules(opkiln.__path__)) <= {"torch"}
    assert spelled(opkiln.load_op) == "op * source=None defines=None include_dirs=None flags=None"


def test_the_torch_layer():
    assert public(dir(opkiln.torch)) == {*opkiln.torch.__all__} == {*TORCH, "load", "load_inline"}
    assert {name: spelled(getattr(opkiln.torch, name)) for name in TORCH} == TORCH


@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in ROOT.glob("kernels/*/*/op.toml"))
)
def test_a_built_in(name):
    op = opkiln.load_op(name)
    assert {function: spelled(op[function]) for function in dir(op)} == BUILT_INS[name]


def test_a_context_tells_an_op_how_large_it_is():
    source = """
        #include <opkiln/read.h>
        extern "C" long given(const opkiln::Context& context) { return context.size; }
        extern "C" long declared() { return sizeof(opkiln::ReadContext); }
    """
    op = opkiln.load_op("context_size.cpp", source=source)
    assert op.given() == op.declared()


def test_the_c_library_and_the_headers():
    library = Path(opkiln.__file__).parent / "lib/libopkiln.so"
    exported = subprocess.check_output(["nm", "-Dj", "--defined-only", library], text=True)
    assert exported.split() == [f"opkiln_{name}" for name in C_FUNCTIONS.split()]
    folders = [f"-I{ROOT}/{part}/include" for part in ("client", "kernels")]
    command = ["clang++-19", "-std=c++17", "-fsyntax-only", *folders, "-xc++", "-"]
    subprocess.run(command, input=LAYOUT, text=True, check=True)
