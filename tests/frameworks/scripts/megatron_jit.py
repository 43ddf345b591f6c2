"""Older Megatron-LM builds its modules at the start, drops them, and later imports them by name."""

import importlib
import sys
from pathlib import Path

import torch
from torch.utils import cpp_extension
from training import assert_close, assert_is_softmax, causal_mask, function_of


def build(name, *functions):
    binding, kernel = Path(f"{name}.cpp"), Path(f"{name}_kernel.cu")
    lines = [f'  m.def("{function}",\n        &{function});\n' for function in functions]
    binding.write_text(f"#error This was compiled.\nPYBIND11_MODULE(x, m) {{\n{''.join(lines)}}}")
    kernel.touch()
    built = cpp_extension.load(name=name, sources=[binding, kernel], extra_cflags=["-O3"])
    assert importlib.import_module(name) is built
    return built


mask = torch.rand(2, 1, 32, 32) < 0.3
plain = build("scaled_softmax_cuda", "forward", "backward")
causal = build("scaled_upper_triang_masked_softmax_cuda", "forward", "backward")
masked = build("scaled_masked_softmax_cuda", "forward", "backward", "get_batch_per_block")
assert_is_softmax(function_of(plain))
assert_is_softmax(function_of(causal), causal_mask(), (8, 32, 32))
assert_is_softmax(function_of(masked, mask), mask)

(x, dy), main_grad = torch.randn(2, 5, 24).half(), torch.ones(24, 24)
build("fused_dense_cuda", "wgrad_gemm_accum_fp32").wgrad_gemm_accum_fp32(x, dy, main_grad)
assert_close(main_grad, 1 + dy.double().t() @ x.double())

# Anything else goes to the cache of extensions, as if nothing stood in front of it.
sys.modules["opkiln._jit.cpp_extension.loader"]._serve = lambda *_: "built"
assert build("scaled_softmax_cuda", "forward", "backward", "forward_with_alibi") == "built"
assert build("scaled_softmax_cuda") == "built"
assert build("fused_dense_cuda", "linear_bias_forward") == "built"
assert cpp_extension.load("my_softmax", "scaled_masked_softmax_cuda.cpp") == "built"
