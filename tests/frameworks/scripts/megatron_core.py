"""megatron-core's softmax or linear layer, with the fusion on that is its default."""

import functools
import os
import sys

import torch
from training import SCALE, assert_close, assert_is_softmax, causal_mask

# This concerns only the import: the release predates this torch.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

from megatron.core import ModelParallelConfig
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.enums import AttnMaskType


def check_softmax(dtype):
    padding = torch.rand(2, 1, 32, 32) < 0.3
    for kind, mask, hidden in [
        (AttnMaskType.causal, None, causal_mask()),
        (AttnMaskType.padding, padding, padding),
        (AttnMaskType.padding, None, None),
    ]:
        is_half = dtype == torch.float16
        layer = FusedScaleMaskSoftmax(is_half, not is_half, kind, True, None, True, SCALE)
        assert layer.is_kernel_available(mask, 2, 4, 32, 32)
        assert_is_softmax(functools.partial(layer, mask=mask), hidden, dtype=dtype)


def check_linear(dtype, main_dtype, tolerance):
    config = ModelParallelConfig(
        gradient_accumulation_fusion=True, use_cpu_initialization=True, params_dtype=dtype
    )
    layer = ColumnParallelLinear(
        24, 40, config=config, init_method=torch.nn.init.normal_, tp_group=group
    )
    layer.weight.main_grad = torch.zeros(40, 24, dtype=main_dtype)
    weight = layer.weight.detach().double().requires_grad_()
    for _ in range(2):
        x, dy = torch.randn(7, 3, 24).to(dtype).requires_grad_(), torch.randn(7, 3, 40).to(dtype)
        wide = x.detach().double().requires_grad_()
        y, expected = layer(x)[0], wide @ weight.t()
        y.backward(dy)
        expected.backward(dy.double())
        assert_close(y, expected, torch.finfo(dtype).eps)
        assert_close(x.grad, wide.grad, torch.finfo(dtype).eps)
    assert layer.weight.grad is None
    assert_close(layer.weight.main_grad, weight.grad, tolerance)


torch.manual_seed(0)
if sys.argv[1] == "softmax":
    check_softmax(torch.float16)
    check_softmax(torch.bfloat16)
else:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    group = torch.distributed.group.WORLD
    check_linear(torch.bfloat16, torch.float32, 2e-5)
    check_linear(torch.float16, torch.float32, 2e-5)
    check_linear(torch.float16, torch.float16, 1e-2)
    torch.distributed.destroy_process_group()
