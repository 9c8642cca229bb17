"""Print harken's time, its peer's and the floor, as a Markdown table."""

import argparse
import re
import warnings

import torch

from benchmarks import encoders, layers, recognisers, slp, streams
from benchmarks.harness import machine, measure

SUITES = (encoders, layers, recognisers, slp, streams)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows whose name matches")
    parser.add_argument("--seconds", type=float, default=4, help="time to spend on each row")
    parser.add_argument("--seed", type=int, default=0, help="draws the lengths and the weights")
    options = parser.parse_args()
    rows = [row for s in SUITES for row in s.rows() if re.search(options.pattern, row.name)]
    if not rows:
        parser.error(f"no row matches {options.pattern!r}; try 'conformer-relative 256'")
    warnings.filterwarnings("ignore", module="torch|speechbrain")
    print(machine(), end="\n\n")
    print("| Row | Peer | harken, ms | Peer, ms | Speed-up | Floor, ms | Over floor |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for row in rows:
        torch.manual_seed(options.seed)
        r = measure(row.build(), seconds=options.seconds, seed=options.seed)
        floor = f"{r.floor * 1e3:.1f} | {r.over_floor:.2f}" if r.floor else " | "
        times = f"{r.ours * 1e3:.1f} | {r.peer * 1e3:.1f} | {r.speedup:.2f}"
        print(f"| {row.name} | {row.peer} | {times} | {floor} |", flush=True)


if __name__ == "__main__":
    main()
