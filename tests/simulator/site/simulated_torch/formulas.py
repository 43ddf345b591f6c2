"""Operators that the CPU lacks, or for which it gives other dtypes than CUDA does."""

import torch

aten = torch.ops.aten


def _wide(tensor):
    return tensor if tensor is None or tensor.dtype == torch.float64 else tensor.float()


def _like(result, tensor):
    return None if result is None or tensor is None else result.to(tensor.dtype)


def _row_means(values, shape):
    return values.mean(list(range(-len(shape), 0)), keepdim=True)


def _rms_norm(x, shape, weight, eps):
    wide = _wide(x).contiguous()
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (_row_means(wide * wide, shape) + eps).rsqrt()
    return _like(wide * rstd if weight is None else wide * rstd * weight, x), rstd


def _rms_norm_backward(dy, x, shape, rstd, weight, wanted):
    normal, dy = x.contiguous() * rstd, _wide(dy).contiguous()
    scaled = dy if weight is None else dy * weight
    dx = rstd * (scaled - normal * _row_means(scaled * normal, shape))
    dweight = (dy * normal).reshape(-1, *shape).sum(0)
    return _like(dx if wanted[0] else None, x), _like(dweight if wanted[1] else None, weight)


def _layer_norm(x, shape, weight, bias, eps):
    for parameter in (weight, bias):
        if parameter is not None and parameter.dtype != x.dtype:
            raise RuntimeError(f"expected scalar type {x.dtype} but found {parameter.dtype}")
    y, mean, rstd = aten.native_layer_norm(_wide(x), shape, _wide(weight), _wide(bias), eps)
    return _like(y, x), mean, rstd


def _layer_norm_backward(dy, x, shape, mean, rstd, weight, bias, wanted):
    wide = _wide(dy), _wide(x), shape, mean, rstd, _wide(weight), _wide(bias), wanted
    return tuple(map(_like, aten.native_layer_norm_backward(*wide), (x, weight, bias)))


def _widening(product):
    """For the overloads of a product that name their result's dtype."""

    def compute(*arguments, out=None, **factors):
        *tensors, dtype = arguments
        result = product(*(tensor.to(dtype) for tensor in tensors), **factors)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return compute


def _softmax_backward(operator):
    return lambda dy, y, dim, dtype: operator(dy, y, dim, y.dtype).to(dtype)


FORMULAS = {
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "_softmax": lambda x, dim, widens: aten._softmax(x.float() if widens else x, dim, False),
    "_log_softmax": lambda x, dim, widens: aten._log_softmax(
        x.float() if widens else x, dim, False
    ),
    "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
    **{
        f"{name}.{overload}": _widening(getattr(torch, name))
        for name in ("mm", "addmm", "bmm", "baddbmm")
        for overload in ("dtype", "dtype_out")
    },
}
