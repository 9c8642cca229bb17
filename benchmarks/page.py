"""The printed table, and the manual's table and chart."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import Result, Row

DOCS = Path(__file__).parent.parent / "docs"
HEADER = (
    "| Row | harken, ms | Peer | Speed-up | Fastest way | Speed-up | Over bound | Memory, MB |\n"
    "| --- | ---: | --- | ---: | --- | ---: | ---: | ---: |"
)
# The manual's rows, and their titles there.
MANUAL = {
    "conformer-relative 256 mixed train": "Conformer, training",
    "conformer-relative 256 near-equal train": "Conformer, training, near-equal lengths",
    "conformer-rotary 256 mixed train": "Rotary Conformer, training",
    "branchformer 256 mixed train": "Branchformer, training",
    "transformer-pre 256 mixed train": "Transformer, training",
    "option llama mixed train": "Llama's blocks, training",
    "slp lstm 128 100-400 train": "LSTM, training",
    "conformer-relative 256 mixed infer": "Conformer",
    "conformer-relative 256 one infer": "Conformer, one item",
    "branchformer 256 mixed infer": "Branchformer",
    "transformer-pre 256 mixed infer": "Transformer",
    "option llama mixed infer": "Llama's blocks",
    "slp lstm 128 100-400 infer": "LSTM",
    "frozen conformer-relative 256 mixed infer": "Frozen Conformer",
    "frozen conformer-relative 256 one infer": "Frozen Conformer, one item",
    "frozen conformer-relative 256 tiny infer": "Frozen Conformer, 20 frames",
    "int8 conformer-relative 256 mixed infer": "Conformer in int8",
    "stream 1 frozen": "One stream, 12 frozen layers",
    "stream 16 frozen": "Sixteen such streams",
    "beam-search one": "Beam search, one item",
}


def line(row: Row, r: Result) -> str:
    cells = [row.name, f"{r.seconds * 1e3:.2f}", *[""] * 4]
    if r.speedups:
        fastest = f"{r.speedups[r.fastest]:.2f}"
        cells[2:] = row.peer, f"{r.speedups['']:.2f}", _way(row, r), fastest
    cells.append(f"{r.over_bound:.2f}" if r.over_bound else "")
    cells.append(" / ".join(f"{size:.{0 if size >= 10 else 1}f}" for size in r.megabytes))
    return f"| {' | '.join(cells)} |"


def verdict(row: Row, r: Result) -> str:
    near_bound = r.over_bound and r.over_bound <= (1.5 if row.name.endswith("train") else 1.3)
    met = not r.speedups or r.speedups[""] >= row.target or near_bound
    return "" if met else f" under {row.target:g}"


def _way(row: Row, r: Result) -> str:
    if r.fastest in ("", "sorted", "item by item"):
        return f"{row.peer}, {r.fastest}".removesuffix(", ")
    return r.fastest


def write(machine: str, wide: dict[Row, Result], narrow: dict[Row, Result]) -> None:
    """``wide`` has the results with all of the processor's instructions, ``narrow`` with AVX2."""
    lines = [
        "| Work | harken, ms | Fastest way without harken | Speed-up | With AVX2 alone | Padded peer | Speed-up |",  # noqa: E501
        "| --- | ---: | --- | ---: | ---: | --- | ---: |",
    ]
    for row, r in wide.items():
        best = (f"{x.speedups[x.fastest]:.1f}" for x in (r, narrow[row]))
        cells = MANUAL[row.name], f"{r.seconds * 1e3:.0f}", _way(row, r), *best, row.peer
        lines.append(f"| {' | '.join(cells)} | {r.speedups['']:.1f} |")
    page, text = DOCS / "speed.md", "\n".join([f"{machine}.", "", *lines])
    marked = r"(?s)(?<=<!-- make figures -->\n).*(?=\n<!-- end -->)"
    page.write_text(re.sub(marked, lambda _: f"\n{text}\n", page.read_text("utf-8")), "utf-8")

    draw(machine, wide, narrow)


def draw(machine: str, wide: dict[Row, Result], narrow: dict[Row, Result]) -> None:
    figure = Figure((8, 7), layout="constrained")
    axes, places = figure.subplots(), range(len(wide))
    for shift, results, label in ((-0.2, wide, "AVX-512"), (0.2, narrow, "AVX2 alone")):
        values = [r.speedups[r.fastest] for r in results.values()]
        bars = axes.barh([n + shift for n in places], values, 0.4, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize="x-small")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        yticks=places,
        yticklabels=[MANUAL[row.name] for row in wide],
        xlabel=machine.partition(", torch")[0],
    )
    axes.set_title("Speed-up over the fastest way without harken")
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    figure.savefig(DOCS / "speed.png", dpi=90)
