import re

import numpy as np
import opkiln
from bench.chart import draw
from support.numerics import assert_close, rounded
from support.pages import ROOT, samples


def test_the_chart_shows_the_benchmark_pages_figures():
    assert (ROOT / "docs/speed.svg").read_text("utf-8") == draw(), "run python tests/bench/chart.py"


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text("utf-8"), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name} links to {name}#{anchor}"


def test_the_readmes_samples_run_as_they_stand(shared_node):
    programs = [text for language, text, _ in samples("README.md") if language == "python"]
    assert len(programs) == 2
    for program in programs:
        shared_node.python(program)


def test_the_tutorials_kernels(cuda_device, tmp_path):
    """tests/packages/test_real_packages.py follows the tutorial, but without a GPU."""
    (tmp_path / "softsign").mkdir()
    for _, text, file in samples("docs/tutorial.md"):
        if file:
            (tmp_path / file).write_text(text)
    if cuda_device.name == "driver":
        cuda_device.driver.add_source(tmp_path / "softsign")
    op, values = opkiln.load_op(tmp_path / "softsign"), rounded(np.linspace(-9, 9, 300), "float32")
    x, y, dx = cuda_device.tensor(values), cuda_device.empty(300), cuda_device.empty(300)
    op.softsign(x, y, 300)
    op.softsign_gradient(x, x, dx, 300)
    assert_close(cuda_device.read(y), values / (1 + abs(values)), "float32")
    assert_close(cuda_device.read(dx), values / (1 + abs(values)) ** 2, "float32")
