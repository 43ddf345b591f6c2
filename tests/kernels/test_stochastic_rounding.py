"""fused_optim's random rounding to bfloat16."""

import numpy as np
import opkiln
import pytest
from support import optim
from support.devices import Cpu
from support.numerics import rounded

SIZE = 8192 + 21
OPTIONS = dict(lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1)
START = dict(p=1.5, g=0.75, m=-0.4375, v=0.3125)


def step(device, number, dtypes=None, **layout):
    dtypes = {**dict.fromkeys(START, "bfloat16"), **(dtypes or {})}
    tensors = {k: device.tensor(np.full(SIZE, START[k]), dtypes[k], **layout) for k in START}
    opkiln.load_op("fused_optim").adam(**tensors, **OPTIONS, step=number, _stochastic=True)
    return {name: device.read(tensors[name]) for name in "pmv"}


def test_each_neighbour_is_as_likely_as_it_is_near(device):
    exact, ups = optim.adam(**START, **OPTIONS, step=5000), {}
    for name, result in step(device, 5000).items():
        spacing = 2 ** np.floor(np.log2(abs(exact[name]))) / 128
        below = np.floor(exact[name] / spacing) * spacing
        assert set(result) == {below, below + spacing}
        chance, ups[name] = (exact[name] - below) / spacing, result != below
        assert abs(ups[name].mean() - chance) < 4 * np.sqrt(chance * (1 - chance) / SIZE)
    later = step(device, 5001)["m"] != np.floor(exact["m"] * 512) / 512
    series = [*ups.values(), later, np.roll(ups["m"], 1)]
    assert np.abs(np.corrcoef(series) - np.eye(5)).max() < 4 / np.sqrt(SIZE)


@pytest.mark.parametrize(
    ("dtypes", "offset"), [({}, 0), ({}, 1), ({"g": "float32"}, 0), ({"g": "float64"}, 0)], ids=str
)
def test_every_device_and_loop_draws_the_same_bits(device, dtypes, offset):
    expected, found = step(Cpu(), 7), step(device, 7, dtypes, offset=offset)
    for name in "pmv":
        # Another order of arithmetic moves the exact result by some 65536ths of a spacing.
        assert (found[name] != expected[name]).mean() < 1e-3


def test_what_needs_no_rounding_is_kept(device):
    values = rounded([0, 1, -3.5, 1e-38, 3.38e38, np.inf, -np.inf, np.nan] * 150, "bfloat16")
    p, counter = device.tensor(values, "bfloat16"), device.tensor(0)
    opkiln.load_op("fused_optim").sgd(p, device.zeros(1200), _steps=counter, _stochastic=True)
    np.testing.assert_array_equal(device.read(p), values)
    assert device.read(counter) == 1
