"""Draws docs/speed.svg from the figures in docs/benchmarks.md."""

import math
import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"

# Each bar's label, how its row starts, and the cell that holds its ratio.
BARS = [
    ("Edit to result, against cpp_extension", "Edit to result", 4),
    ("Cold cpu_adam, against DeepSpeed", "Cold `cpu_adam`", 4),
    ("Extension in a second checkout, against ccache", "From a second checkout", 3),
    ("A package from the remote cache, against its build", "causal-conv1d in a second", 4),
    ("Triton on a second node, against compiling", "Triton on a second", 3),
    ("Warm load, against cpp_extension", "Warm `cpu_adam`", 4),
    ("torch.compile on a second node, against cold", "`torch.compile` on a second", 3),
    ("An edit of an extension, against torch", "An edit |", 3),
    ("CPU offload step, against DeepSpeed", "Offload", 4),
    ("fp32 Adam step, against DeepSpeed", "fp32 | 1", 4),
    ("Warm Triton hit, against its file cache", "A warm Triton hit", 3),
]
WIDTH, ONE, DECADE, ROW, TOP = 820, 390, 130, 26, 40


def ratio_in(page, start, cell):
    row = next(line for line in page.splitlines() if line.startswith(f"| {start}"))
    return re.search(r"([\d.]+)x", row.split("|")[cell + 1])[1]


def text(x, y, anchor, words):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{words}</text>'


def draw():
    page = (DOCS / "benchmarks.md").read_text("utf-8")
    bottom = TOP + ROW * len(BARS)
    shapes = [text(WIDTH / 2, 22, "middle", "The peer's time over opkiln's, on a log scale")]
    for power in range(4):
        x = ONE + DECADE * power
        shapes.append(f'<path d="M{x} {TOP}V{bottom}" stroke="#ccc"/>')
        shapes.append(text(x, bottom + 16, "middle", f"{10**power}x"))
    for index, (label, start, cell) in enumerate(BARS):
        ratio, middle = ratio_in(page, start, cell), TOP + ROW * index + ROW // 2
        end = ONE + DECADE * math.log10(float(ratio))
        colour = "#2b6cb0" if end >= ONE else "#c05621"
        shapes.append(f'<path d="M{ONE} {middle}H{end:.0f}" stroke="{colour}" stroke-width="16"/>')
        shapes.append(text(ONE - 50, middle + 4, "end", label))
        shapes.append(text(max(end, ONE) + 6, middle + 4, "start", f"{ratio}x"))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 26}"'
        ' font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw())
