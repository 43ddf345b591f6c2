"""PyTorch optimizers and layers that run on opkiln's ops. Ops are loaded on first use."""

from ._extensions import load, load_inline
from ._norm import LayerNorm, RMSNorm, layer_norm, rms_norm
from ._optimizers import LAMB, SGD, Adagrad, Adam, AdamW, Lion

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
]
