"""Files that users saved hold private names of ours, which therefore stay where they are."""

import sys
from pathlib import Path

import opkiln
import torch

FIXTURES = Path(__file__).parent / "fixtures/v1"


def test_a_saved_model_and_fx_graph_compute_what_they_did():
    saved = torch.load(FIXTURES / "model.pt", weights_only=False)
    torch.testing.assert_close(saved["model"](saved["x"]), saved["y"])
    y, _ = saved["graph"](saved["x"], torch.zeros_like(saved["x"]))
    torch.testing.assert_close(y, saved["graph_y"])


def test_saved_optimizers_take_the_step_that_they_would_have():
    saved = torch.load(FIXTURES / "optimizers.pt", weights_only=False)
    assert len(saved["optimizers"]) == 6
    for optimizer, stepped in zip(saved["optimizers"], saved["stepped"]):
        (param,) = optimizer.param_groups[0]["params"]
        param.grad = torch.linspace(-1, 1, 8)
        optimizer.step()
        torch.testing.assert_close(param.detach(), stepped)


def test_the_pth_file_of_an_earlier_enable_still_enables(node):
    line = (FIXTURES / "enable.pth.in").read_text()
    pth = node.write("site/opkiln.pth", line.format(package=Path(opkiln.__file__).parent))
    code = f"""import importlib.util, site; site.addsitedir({str(Path(pth).parent)!r})
print(importlib.util.find_spec("apex").origin)"""
    assert "/_frameworks/apex/" in node.run(sys.executable, "-c", code).stdout
