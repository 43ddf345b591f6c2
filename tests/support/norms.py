"""Runs layer_norm or rms_norm forward and backward, and checks every element against float64."""

import numpy as np
import opkiln

from support.numerics import EPSILON, assert_close, rounded

NORMS = ("layer_norm", "rms_norm")
EPS = 1e-5


def reference(norm, x, weight, bias, dy, eps=EPS):
    """Each result, with the size of the terms that it is a sum of."""
    x = np.asarray(x, np.longdouble)
    mean = x.mean(-1, keepdims=True) if norm == "layer_norm" else np.zeros((len(x), 1))
    rstd = 1 / np.sqrt(((x - mean) ** 2).mean(-1, keepdims=True) + eps)
    normalised = ((x - mean) * rstd).astype(np.float64)
    mean, rstd = mean.astype(np.float64), rstd.astype(np.float64)
    scaled = dy * weight
    offset = scaled.mean(-1, keepdims=True) if norm == "layer_norm" else 0
    slope = (scaled * normalised).mean(-1, keepdims=True)
    size = abs(normalised) + 1
    dx_size = abs(scaled) + size * (abs(scaled) * size).mean(-1, keepdims=True)
    return {
        "y": (normalised * weight + bias, size * abs(weight) + abs(bias)),
        "mean": (mean[:, 0], 1 / rstd[:, 0]),
        "rstd": (rstd[:, 0], 0),
        "dx": ((scaled - offset - normalised * slope) * rstd, dx_size * rstd),
        "dweight": ((dy * normalised).sum(0), (abs(dy) * size).sum(0)),
        "dbias": (dy.sum(0), abs(dy).sum(0)),
    }


def _assert_result(name, actual, dtype, values, size, arithmetic):
    """Half a step for the result's own rounding, and a few of the arithmetic's."""
    rtol = 0.51 * EPSILON[dtype] + arithmetic
    assert_close(actual, values, dtype, rtol=rtol, scale=size * arithmetic / rtol, what=name)


class Case:
    """One problem on one device. Keywords name the dtypes that differ from `dtype`; None omits."""

    def __init__(self, device, norm, rows, width, dtype="float32", *, x=None, offsets=(), **dtypes):
        self.device, self.norm, self.op = device, norm, opkiln.load_op(norm)
        given = {"y": dtype, "weight": dtype, **dtypes}
        given.setdefault("bias", given["weight"])
        statistics = "float64" if dtype == "float64" else "float32"
        centered = norm == "layer_norm"
        bias = given["bias"] if centered else None
        self.dtypes = dict(x=dtype, dx=dtype, y=given["y"], dy=given["y"], rstd=statistics)
        self.dtypes.update(weight=given["weight"], dweight=given["weight"], bias=bias, dbias=bias)
        self.dtypes.update(mean=statistics if centered else None)
        self.dtypes = {name: dtype for name, dtype in self.dtypes.items() if dtype}

        random = np.random.default_rng(rows + width)
        drawn = {
            "x": random.normal(0.3, 2, (rows, width)) if x is None else x,
            "dy": random.normal(0.2, 1, (rows, width)),
            "weight": random.uniform(0.5, 2, width) * random.choice([-1, 1], width),
            "bias": random.uniform(-0.5, 0.5, width),
        }
        shapes = dict(y=(rows, width), dx=(rows, width), mean=(rows,), rstd=(rows,))
        self.values, self.tensors = {"weight": 1.0, "bias": 0.0}, {}
        for name, dtype in self.dtypes.items():
            offset = int(name in offsets)
            if name in drawn:
                self.values[name] = rounded(drawn[name], dtype)
                self.tensors[name] = device.tensor(self.values[name], dtype, offset=offset)
            else:
                self.tensors[name] = device.empty(shapes.get(name, (width,)), dtype, offset=offset)

    def _arguments(self, names):
        absent = () if self.norm == "layer_norm" else ("mean", "bias", "dbias")
        return {name: self.tensors.get(name) for name in names.split() if name not in absent}

    def forward(self, **changes):
        self.op.forward(**{**self._arguments("x y weight bias mean rstd"), "eps": EPS, **changes})

    def backward(self, from_output=False, **changes):
        arguments = self._arguments("dy mean rstd dx weight bias dweight dbias")
        saved = self.tensors["y" if from_output else "x"]
        self.op.backward(**{**arguments, "saved": saved, "from_output": from_output, **changes})

    def read(self, name):
        return self.device.read(self.tensors[name])

    def verify(self, names="y mean rstd dx dweight dbias", from_output=False):
        expected = reference(self.norm, **self.values)
        for name in filter(self.dtypes.__contains__, names.split()):
            arithmetic = 8 * EPSILON[self.dtypes["rstd"]]
            if from_output and name in ("dx", "dweight"):
                arithmetic += EPSILON[self.dtypes["y"]]
            _assert_result(name, self.read(name), self.dtypes[name], *expected[name], arithmetic)

    def check(self, from_output=False):
        self.forward()
        self.backward(from_output)
        self.verify(from_output=from_output)


class FusedCase:
    """Either norm may have a bias. `rows` are those of a sample, or with no samples of all."""

    def __init__(
        self,
        device,
        norm,
        samples,
        rows,
        width,
        dtype,
        *,
        residual=None,
        parameters=None,
        y=None,
        bias=True,
        offset=0.0,
    ):
        self.device, self.norm = device, norm
        self.options = {"samples": samples, "weight_offset": offset}
        whole, columns = (max(samples, 1), rows, width), (samples, width) if samples else (width,)
        parameters, statistics = parameters or dtype, "float64" if dtype == "float64" else "float32"
        self.dtypes = {
            **dict.fromkeys(["x", "dx"], dtype),
            **dict.fromkeys(["y", "dy"], y or dtype),
            **dict.fromkeys(["residual", "sum", "dsum"] if residual else [], residual),
            **dict.fromkeys(["dresidual"] if residual not in (None, dtype) else [], residual),
            **dict.fromkeys(["weight", "dweight", *["bias", "dbias"] * bias], parameters),
            **dict.fromkeys(["rstd", "mean"] if norm == "layer_norm" else ["rstd"], statistics),
        }
        random = np.random.default_rng(rows + width)
        self.values, self.tensors = {"residual": 0.0, "dsum": np.zeros(whole)}, {}
        self.values["bias"] = np.zeros(columns)
        for name, its in self.dtypes.items():
            shape = (
                columns
                if name.endswith(("weight", "bias"))
                else whole[: 2 if name in ("mean", "rstd") else 3]
            )
            if name in ("x", "residual", "dy", "dsum", "weight", "bias"):
                self.values[name] = rounded(random.normal(0.3, 1.5, shape), its)
                self.tensors[name] = device.tensor(self.values[name], its)
            else:
                self.tensors[name] = device.empty(shape, its)

    def _given(self, names):
        tensors = {name: self.tensors[name] for name in names.split() if name in self.tensors}
        return {**tensors, **self.options}

    def forward(self):
        given = self._given("x y weight bias mean rstd residual sum")
        opkiln.load_op(self.norm).forward(**given, eps=EPS)

    def backward(self):
        given = self._given("dy mean rstd dx weight dweight dbias dsum dresidual")
        opkiln.load_op(self.norm).backward(
            **given, saved=self.tensors.get("sum", self.tensors["x"])
        )

    def check(self):
        self.forward()
        self.backward()
        values, arithmetic = self.values, 8 * EPSILON[self.dtypes["rstd"]]
        results = {name: self.device.read(tensor) for name, tensor in self.tensors.items()}
        total = values["x"] + values["residual"]
        if "sum" in results:
            exact = total if self.dtypes["sum"] == "float64" else rounded(total, "float32")
            total = rounded(exact, self.dtypes["sum"])
            assert (results["sum"] == total).all(), "it is torch's sum, to the bit"
        for sample, (x, dy, dsum) in enumerate(zip(total, values["dy"], values["dsum"])):
            own = sample if self.options["samples"] else ...
            weight = values["weight"][own] + self.options["weight_offset"]
            expected = reference(self.norm, x, weight, values["bias"][own], dy)
            dx, size = expected["dx"]
            expected["dx"] = expected["dresidual"] = dx + dsum, size + abs(dsum)
            for name in expected.keys() & results.keys():
                actual = results[name][own if name in ("dweight", "dbias") else sample]
                _assert_result(name, actual, self.dtypes[name], *expected[name], arithmetic)
