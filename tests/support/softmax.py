"""Runs the softmax op forward and backward, and checks every element against float64."""

import numpy as np
import opkiln

from support.numerics import EPSILON, assert_close, rounded


def reference(x, scale, hidden):
    """The result, and each exponent's distance from its row's largest."""
    with np.errstate(invalid="ignore"):
        scores = np.where(hidden, -np.inf, x.astype(np.longdouble) * scale)
    largest = scores.max(-1, keepdims=True)
    distance = scores - np.where(np.isinf(largest), 0, largest)
    powers = np.exp(distance)
    y = powers / np.maximum(powers.sum(-1, keepdims=True), 1)
    return y.astype(np.float64), np.where(y > 0, -distance, 0).astype(np.float64)


class Case:
    """`mask` is a shape. A fifth of its rows hide everything."""

    def __init__(
        self,
        device,
        shape,
        dtype,
        *,
        x=None,
        scale=0.6,
        mask=None,
        mask_layout=(),
        causal=False,
        offset=0,
    ):
        self.device, self.dtype, self.scale, self.causal = device, dtype, scale, causal
        random = np.random.default_rng(sum(shape))
        self.values = rounded(random.normal(0, 3, shape) if x is None else x, dtype)
        self.dy_values = rounded(random.normal(0.2, 1, shape), dtype)
        self.hidden, self.mask = np.zeros(shape, bool), None
        if mask:
            hides = (random.random(mask) < 0.3) | (random.random((*mask[:-1], 1)) < 0.2)
            self.mask = device.tensor(
                hides * random.integers(1, 256, mask), "uint8", **dict(mask_layout)
            )
            self.hidden |= hides
        if causal:
            self.hidden |= ~np.tri(*shape[-2:], shape[-1] - shape[-2], dtype=bool)
        self.x = device.tensor(self.values, dtype, offset=offset)
        self.y = device.empty(shape, dtype)

    def forward(self):
        opkiln.load_op("softmax").forward(self.x, self.y, self.scale, self.mask, self.causal)

    def check(self, rows=slice(None)):
        device, dtype = self.device, self.dtype
        self.forward()
        dx = device.empty(self.values.shape, dtype)
        opkiln.load_op("softmax").backward(
            device.tensor(self.dy_values, dtype), self.y, dx, self.scale
        )
        x, hidden, dy, y, dx = (
            it[..., rows, :]
            for it in (
                self.values,
                self.hidden,
                self.dy_values,
                device.read(self.y),
                device.read(dx),
            )
        )
        assert not y[hidden].any()
        # An exponent's rounding error grows with its size, and subnormal results become zero.
        step = EPSILON["float64" if dtype == "float64" else "float32"]
        smallest = 1e-300 if dtype == "float64" else 1e-37
        rtol = 0.53 * EPSILON[dtype] + 8 * step
        expected, distance = reference(x, self.scale, hidden)
        scale = (2 * step * distance * expected + smallest) / rtol
        assert_close(y, expected, dtype, rtol=rtol, scale=scale, what="y")
        size = abs(self.scale) * y * (abs(dy) + (abs(dy) * y).sum(-1, keepdims=True))
        expected = self.scale * y * (dy - (dy * y).sum(-1, keepdims=True))
        assert_close(
            dx, expected, dtype, rtol=rtol, scale=(8 * step * size + smallest) / rtol, what="dx"
        )
