"""A CPU op, called on NumPy arrays."""

from pathlib import Path

import numpy as np
import opkiln

op = opkiln.load_op(Path(__file__).with_name("smooth.cpp"))

signals = np.ones((2, 4), np.float32)
op.smooth(signals, decay=0.5)
print("smoothed:", signals[0].tolist())
print("above 0.8:", op.count_above(signals, signals.size, 0.8))

try:
    op.count_above(signals.astype(np.float64), signals.size, 0.8)
except TypeError as error:
    print("refused:", error)
