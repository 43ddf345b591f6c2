"""The optimizers' formulas in float64, and random operands to try them on.

A formula takes one tensor's operands and options by the op's names, and returns what is written.
"""

import itertools

import numpy as np

from support.numerics import assert_close, rounded

FLOATS = ("float32", "float16", "bfloat16")

# Around every vector width, a GPU tile, a GPU block and a CPU chunk.
SIZES = (1, 7, 0, 33, 2048, 8192 + 2048 + 5, 32768 + 17)


def gpt2_shapes(width=768, layers=12):
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    norm = [(width,), (width,)]
    return [(50257, width), (1024, width), *(norm + attention + norm + mlp) * layers, *norm]


def _decayed(p, g, lr, weight_decay, decoupled):
    return (p * (1 - lr * weight_decay), g) if decoupled else (p, g + weight_decay * p)


def _corrections(beta1, beta2, step, bias_correction):
    return (1 - beta1**step, 1 - beta2**step) if bias_correction else (1, 1)


def adam(p, g, m, v, max_v=None, *, step, lr, beta1, beta2, eps, weight_decay, **options):
    g = g * options.get("grad_multiplier", 1)
    p, g = _decayed(p, g, lr, weight_decay, options.get("adamw", True))
    first, second = _corrections(beta1, beta2, step, options.get("bias_correction", True))
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    largest = v if max_v is None else np.maximum(max_v, v)
    p = p - lr * (m / first) / (np.sqrt(largest / second) + eps)
    return {"p": p, "m": m, "v": v, **({} if max_v is None else {"max_v": largest})}


def sgd(p, g, m=None, *, lr, momentum=0, dampening=0, weight_decay=0, **options):
    g = g * options.get("grad_multiplier", 1)
    p, g = _decayed(p, g, lr, weight_decay, options.get("decoupled"))
    if not momentum:
        return {"p": p - lr * g}
    m = g if options.get("first_step") else momentum * m + (1 - dampening) * g
    return {"p": p - lr * (g + momentum * m if options.get("nesterov") else m), "m": m}


def lion(p, g, m, *, lr, beta1, beta2, weight_decay, grad_multiplier=1):
    g = g * grad_multiplier
    p = p * (1 - lr * weight_decay) - lr * np.sign(beta1 * m + (1 - beta1) * g)
    return {"p": p, "m": beta2 * m + (1 - beta2) * g}


def adagrad(p, g, v, *, lr, eps, weight_decay, step=1, lr_decay=0, **options):
    lr = lr / (1 + (step - 1) * lr_decay)
    raw = g * options.get("grad_multiplier", 1)
    p, g = _decayed(p, raw, lr, weight_decay, options.get("decoupled"))
    v = v + g * g
    numerator = raw if options.get("_decay_only_sum") else g
    return {"p": p - lr * numerator / (np.sqrt(v) + eps), "v": v}


def lamb(p, g, m, v, *, step, lr, beta1, beta2, eps, weight_decay, **options):
    """Also gives the `update` and the trust `ratio`."""
    adamw = options.get("adamw", True)
    g = g * options.get("grad_multiplier", 1) + (0 if adamw else weight_decay * p)
    first, second = _corrections(beta1, beta2, step, options.get("bias_correction", True))
    m = beta1 * m + (1 - beta1 if options.get("grad_averaging", True) else 1) * g
    v = beta2 * v + (1 - beta2) * g * g
    inside = options.get("_eps_inside_sqrt")
    spread = np.sqrt(v / second + eps) if inside else np.sqrt(v / second) + eps
    update = m / first / spread + (weight_decay * p if adamw else 0)
    ratio = 1.0
    if (weight_decay or options.get("always_adapt")) and p.any() and update.any():
        ratio = np.linalg.norm(p) / np.linalg.norm(update)
        ratio = np.clip(ratio, options.get("min_ratio", 0), options.get("max_ratio", np.inf))
    return {"p": p - lr * ratio * update, "m": m, "v": v, "update": update, "ratio": ratio}


class Operands:
    """Lists of random tensors. `dtypes` has a dtype for each argument, or several to take in turn.

    Arguments that end in "_to", and `out` and `update`, start as NaN and are not given to formulas.
    """

    def __init__(self, device, dtypes, shapes=SIZES, seed=0, **layout):
        self.device, self.count = device, len(shapes)
        self.dtypes, self.values, self.tensors = {}, {}, {}
        random = np.random.default_rng(seed)
        for name, dtype in dtypes.items():
            turns = itertools.cycle([dtype] if isinstance(dtype, str) else dtype)
            self.dtypes[name] = [next(turns) for _ in shapes]
            self.values[name] = [
                rounded(_draw(random, name, shape), dtype)
                for shape, dtype in zip(shapes, self.dtypes[name])
            ]
            self.tensors[name] = [
                device.tensor(values, dtype, **layout)
                for values, dtype in zip(self.values[name], self.dtypes[name])
            ]

    def replace(self, name, index, values, **layout):
        dtype = self.dtypes[name][index]
        self.values[name][index] = rounded(values, dtype)
        self.tensors[name][index] = self.device.tensor(values, dtype, **layout)

    def inputs(self, index):
        return {name: each[index] for name, each in self.values.items() if not _is_output(name)}

    def read(self, name, index=0):
        return self.device.read(self.tensors[name][index])

    def expect(self, formula, **options):
        for index in range(self.count):
            self.expect_at(index, formula(**self.inputs(index), **options))

    def expect_at(self, index, results):
        """Requires these results, p in `copy_to`, and all other operands as they were."""
        for name, dtypes in self.dtypes.items():
            actual, dtype, what = self.read(name, index), dtypes[index], f"{name}[{index}]"
            if name in results:
                # Terms of about 1 cancel in float32, whatever the format that is stored.
                scale = 0.01 if dtype.endswith("16") else 2
                assert_close(actual, results[name], dtype, scale=scale, what=what)
            elif name == "copy_to" and results:
                assert_close(
                    actual, rounded(self.read("p", index), dtype), dtype, rtol=0, what=what
                )
            else:
                np.testing.assert_array_equal(actual, self.values[name][index], what)

    def expect_unchanged(self):
        self.expect(lambda **_: {})


def _is_output(name):
    return name.endswith("_to") or name in ("out", "update")


def _draw(random, name, shape):
    if _is_output(name):
        return np.full(shape, np.nan)
    return random.uniform(0.1, 1, shape) if name.endswith("v") else random.normal(0, 1, shape)
