"""The parts of NVIDIA's apex that opkiln serves where apex is not installed."""

from . import multi_tensor_apply, normalization, optimizers

__all__ = ["multi_tensor_apply", "normalization", "optimizers"]
