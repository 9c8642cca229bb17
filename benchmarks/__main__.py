"""Print harken's time, its peer's and the floor, as a Markdown table."""

import argparse
import re
import warnings

import torch

from benchmarks import encoders, layers, page, parts, recognisers, slp, streams, ways
from benchmarks.harness import machine, measure

SUITES = (encoders, ways, streams, recognisers, layers, slp, parts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows whose name matches")
    parser.add_argument("--seconds", type=float, default=0.7, help="least time for each row")
    parser.add_argument("--seed", type=int, default=1, help="draws the lengths and the weights")
    parser.add_argument("--write", action="store_true", help="rewrite the manual's table and chart")
    options = parser.parse_args()
    rows = [row for s in SUITES for row in s.rows() if re.search(options.pattern, row.name)]
    if not rows:
        parser.error(f"no row matches {options.pattern!r}; try 'conformer-relative 256'")
    warnings.filterwarnings("ignore", module="torch|speechbrain|slp")
    print(title := machine(), page.HEADER, sep="\n\n")
    results = {}
    for row in rows:
        torch.manual_seed(options.seed)
        results[row] = measure(row.build(), seconds=options.seconds, seed=options.seed)
        print(page.line(row, results[row]), flush=True)
    if options.write:
        page.write(title, results)


if __name__ == "__main__":
    main()
