"""Print harken's time, its peer's and the floor, as a Markdown table."""

import argparse
import os
import re
import warnings

import torch

from benchmarks import (
    encoders,
    functions,
    layers,
    page,
    parts,
    recognisers,
    slp,
    streams,
    tools,
    ways,
)
from benchmarks.harness import machine, measure

SUITES = (encoders, ways, streams, recognisers, layers, slp, parts, functions, tools)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows whose name matches")
    parser.add_argument("--seconds", type=float, default=0.7, help="least time for each row")
    parser.add_argument("--seed", type=int, default=2, help="draws the lengths and the weights")
    parser.add_argument("--write", action="store_true", help="rewrite the manual's table and chart")
    options = parser.parse_args()
    pattern = f"{page.CHART}|{page.TABLE}" if options.write else options.pattern
    rows = [row for s in SUITES for row in s.rows() if re.search(pattern, row.name)]
    if not rows:
        parser.error(f"no row matches {options.pattern!r}; try 'conformer-relative 256'")
    if options.write and options.pattern:
        parser.error("--write chooses its own rows")
    os.environ.setdefault("KINETO_LOG_LEVEL", "9")  # The memory profiler announces each run.
    warnings.filterwarnings("ignore", module="torch|speechbrain|slp")
    print(title := machine(), page.HEADER, sep="\n\n")
    results = {}
    for row in rows:
        torch.manual_seed(options.seed)
        contest, memory = row.build(), row.name.endswith(("train", "long infer"))
        results[row] = measure(contest, seconds=options.seconds, seed=options.seed, memory=memory)
        print(page.line(row, results[row]) + page.verdict(row, results[row]), flush=True)
    if options.write:
        page.write(title, results)


if __name__ == "__main__":
    main()
