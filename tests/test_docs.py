"""The manual's links, chart and marks. tests/manual runs its samples."""

import re

import pytest
from bench.chart import draw
from support.pages import MANUAL, PAGES, ROOT, RUNNABLE, samples


def test_the_chart_shows_the_benchmark_pages_figures():
    assert (ROOT / "docs/speed.svg").read_text("utf-8") == draw(), "run python tests/bench/chart.py"


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text("utf-8"), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, f"{page.name} links to {name}#{anchor}"


def blocks_that_no_test_runs(page):
    code = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    tests = re.findall(r"^def (test_\w+)\([^)]*\bmarked_samples\b", code, re.MULTILINE)
    blocks = samples(page)
    assert page.read_text("utf-8").count("```") == 2 * len(blocks), "a fence is malformed"

    def is_run(sample):
        if sample.test:
            return sample.test in tests
        if sample.file:  # Every command reads the settings. Other files must be named somewhere.
            name = sample.file.split("/")[0]
            return name == "~" or any(name in other.text for other in blocks if other != sample)
        return sample.language in (*RUNNABLE, "text")

    return [sample.text for sample in blocks if not is_run(sample)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_some_test_runs_each_block(page):
    assert blocks_that_no_test_runs(page) == [], "see docs/contributing/testing.md"


@pytest.mark.parametrize(
    "start", ["```cpp", "```", "```sh test_that_is_gone", "`unused.py` is this:\n\n```python"]
)
def test_a_block_with_no_test_is_noticed(start, tmp_path):
    (tmp_path / "page.md").write_text(f"# A page\n\n{start}\nnew\n```\n")
    assert blocks_that_no_test_runs(tmp_path / "page.md") == ["new\n"]


@pytest.mark.extended
def test_the_readmes_samples_run_as_they_stand(shared_node):
    programs = [sample.text for sample in samples("README.md") if sample.language == "python"]
    assert programs
    for program in programs:
        shared_node.python(program)
