"""causal-conv1d as `opkiln install` builds it for the GPU that is here."""

import os
import sys

import pytest
from support.driver import has_real_driver

CHECK = """
import torch
from causal_conv1d import causal_conv1d_fn

shapes = (2, 64, 300), (64, 4), (64,)
ours = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
x, weight, bias = exact = [each.detach().cpu().double().requires_grad_() for each in ours]
result = causal_conv1d_fn(*ours)
wanted = torch.nn.functional.conv1d(x, weight[:, None], bias, padding=3, groups=64)[..., :300]
gradient = torch.randn_like(result)
result.backward(gradient)
wanted.backward(gradient.cpu().double())
for got, want in [(result, wanted), *((a.grad, b.grad) for a, b in zip(ours, exact))]:
    torch.testing.assert_close(got.cpu().double(), want, atol=1e-3, rtol=1e-4)
"""


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_causal_conv1d_gives_the_right_results(node):
    """A machine with no network needs the sdist, and ninja, in a folder of PIP_FIND_LINKS."""
    target = node.folder / "site"
    # The simulator runs only PTX.
    arch = [] if has_real_driver() else ["--arch", "9.0+PTX"]
    node.opkiln("install", "--no-deps", *arch, "--target", target, "causal-conv1d==1.7.0")
    node.run(sys.executable, "-c", CHECK, PYTHONPATH=os.fspath(target))
