"""PyTorch optimizers and layers that run on opkiln's ops. Ops are loaded on first use."""

from opkiln._jit.cpp_extension.loader import load, load_inline

from ._norm import LayerNorm, RMSNorm, layer_norm, rms_norm
from ._optimizers import LAMB, SGD, Adagrad, Adam, AdamW, Lion
from ._softmax import scaled_softmax
from ._swap import swap_norms

__all__ = [
    "LAMB",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "LayerNorm",
    "Lion",
    "RMSNorm",
    "layer_norm",
    "load",
    "load_inline",
    "rms_norm",
    "scaled_softmax",
    "swap_norms",
]
