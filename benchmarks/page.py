"""The manual's table of results and its chart."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.encoders import ENCODERS
from benchmarks.harness import Result, Row, import_seconds

DOCS = Path(__file__).parent.parent / "docs"
HEADER = (
    "| Row | Peer | harken, ms | Peer, ms | Speed-up | Over floor | Memory, MB |\n"
    "| --- | --- | ---: | ---: | ---: | ---: | ---: |"
)
# The rows of the chart, and those of the table.
CHART = rf"^({'|'.join(ENCODERS)}) 256 (mixed|near-equal|one) "
TABLE = (
    r"^(conformer-relative|transformer-pre) 256 (mixed|one|tiny) |^frozen conformer-relative 256"
    r"|^(bfloat16|int8) .* mixed|^stream \d+ frozen|^slp (lstm|gru) 128 100-400"
    r"|^beam-search (one|mixed)"
)


def line(row: Row, r: Result) -> str:
    if r.peer is None or r.speedup is None:
        return f"| {row.name} | | {r.ours * 1e3:.2f} | | | | |"
    times = f"{r.ours * 1e3:.2f} | {r.peer * 1e3:.2f} | {r.speedup:.2f}"
    floor = f"{r.over_floor:.2f}" if r.over_floor else ""
    memory = " / ".join(f"{size:.{0 if size >= 10 else 1}f}" for size in r.megabytes)
    return f"| {row.name} | {row.peer} | {times} | {floor} | {memory} |"


def verdict(row: Row, r: Result) -> str:
    near_floor = r.over_floor and r.over_floor <= (1.5 if row.name.endswith("train") else 1.3)
    met = r.speedup is None or r.speedup >= row.target or near_floor
    return "" if met else f" under {row.target:g}"


def write(machine: str, results: dict[Row, Result]) -> None:
    lines = [line(row, result) for row, result in results.items() if re.search(TABLE, row.name)]
    paragraphs = [
        "# Benchmark results",
        "`make figures` writes this page. [Speed](speed.md) has the method.",
        f"{machine}. `import harken` adds {import_seconds():.2f} s to importing torch. "
        "Memory is harken's, then the peer's.",
        "\n".join([HEADER, *lines]),
    ]
    text = "\n\n".join(paragraphs)
    (DOCS / "results.md").write_text(text + "\n", "utf-8")
    speedups = {row.name: result.speedup for row, result in results.items()}
    figure = Figure((9, 3.4), layout="constrained")
    figure.suptitle(f"Speed-up over the peer at dim 256. {machine}", fontsize="medium")
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, shape in zip(panels, ("mixed", "near-equal", "one"), strict=True):
        for shift, mode, label in ((-0.2, "infer", "inference"), (0.2, "train", "training")):
            values = [speedups[f"{name} 256 {shape} {mode}"] for name in ENCODERS]
            bars = axes.barh([i + shift for i in range(len(values))], values, 0.4, label=label)
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize="small")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=shape, yticks=range(len(ENCODERS)), yticklabels=list(ENCODERS))
        axes.margins(x=0.15)
    panels[0].invert_yaxis()
    panels[-1].legend(loc="lower right")
    figure.savefig(DOCS / "speed.png", dpi=90)
