"""What the native module needs of torch. It imports this on meeting its first torch tensor."""

from __future__ import annotations

import torch

Tensor = torch.Tensor
Parameter = torch.nn.Parameter
dtype = torch.dtype
EXCHANGE_API = getattr(Tensor, "__dlpack_c_exchange_api__", None)

_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5}
_DLPACK_TYPES = {
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
    "float8_e8m0fnu": (14, 8),
    **{
        f"{family}{bits}": (code, bits)
        for family, code in _DLPACK_CODES.items()
        for bits in (8, 16, 32, 64, 128)
    },
}
# Each dtype's DLDataType, as a little-endian integer.
DTYPES = {
    vars(torch)[name]: code | bits << 8 | 1 << 16
    for name, (code, bits) in _DLPACK_TYPES.items()
    if name in vars(torch)
}


def intercepts_operators(kind: type) -> bool:
    """True for fake tensors and wrappers, whose storage is not their value."""
    return getattr(kind, "__torch_dispatch__", None) is not getattr(
        Tensor, "__torch_dispatch__", None
    )


def refusal(tensor: torch.Tensor) -> str:
    """Why an op cannot take this tensor, or "" for no reason that is known here."""
    if intercepts_operators(type(tensor)):
        return f"is a {type(tensor).__name__}, which has no storage of its own; pass a plain tensor"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"is on device {tensor.device}, but ops run on the CPU and on CUDA"
    if tensor.layout != torch.strided:
        return f"has layout {tensor.layout}; pass to_dense()"
    if tensor.is_conj() or tensor.is_neg():
        return "is a lazily conjugated or negated view; pass resolve_conj().resolve_neg()"
    if tensor.dtype not in DTYPES:
        return f"has dtype {tensor.dtype}, which no op takes"
    return ""


def current_stream(device: int) -> int:
    if hasattr(torch._C, "_cuda_getCurrentRawStream"):
        return torch._C._cuda_getCurrentRawStream(device)
    return torch.cuda.current_stream(device).cuda_stream


def empty_bytes(size: int, device: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def bump_version(tensor: torch.Tensor) -> None:
    torch.autograd.graph.increment_version(tensor)
