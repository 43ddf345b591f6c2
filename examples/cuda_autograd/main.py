"""CUDA kernels behind a torch autograd function. Needs a GPU, but no CUDA toolkit."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import opkiln
import torch

op = opkiln.load_op(Path(__file__).with_name("swiglu.cu"))
C_TYPES = {torch.float32: "float", torch.float64: "double"}
BLOCK = 256


def launch(kernel: str, *tensors: torch.Tensor) -> None:
    size, c_type = tensors[0].numel(), C_TYPES[tensors[0].dtype]
    op[f"{kernel}<{c_type}>"][(size + BLOCK - 1) // BLOCK, BLOCK](*tensors, size)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if gate.shape != up.shape:
            raise ValueError("gate and up must have the same shape")
        gate, up = gate.contiguous(), up.contiguous()
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(gate)
        launch("forward", gate, up, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad, up_grad = torch.empty_like(gate), torch.empty_like(up)
        launch("backward", grad.contiguous(), gate, up, gate_grad, up_grad)
        return gate_grad, up_grad


def main() -> None:
    for dtype in C_TYPES:
        gate, up = (
            torch.randn(8, 100, dtype=dtype, device="cuda", requires_grad=True) for _ in range(2)
        )
        ours, theirs = SwiGLU.apply(gate, up), torch.nn.functional.silu(gate) * up
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(
            torch.autograd.grad(ours.sum(), (gate, up)),
            torch.autograd.grad(theirs.sum(), (gate, up)),
        )
    print("values and gradients agree with torch")


if __name__ == "__main__":
    main()
