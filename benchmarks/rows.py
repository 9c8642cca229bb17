"""Print harken's time and its speed-up over each peer, as a Markdown table."""

import argparse
import multiprocessing
import os
import re
import warnings

import torch

from benchmarks import (
    encoders,
    functions,
    layers,
    options,
    page,
    parts,
    recognisers,
    slp,
    streams,
    tools,
    ways,
)
from benchmarks.harness import Result, Row, import_seconds, machine, measure

SUITES = (encoders, ways, streams, recognisers, layers, options, slp, parts, functions, tools)


AVX2_ALONE = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "znver3",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+avx",
}


def all_rows() -> dict[str, Row]:
    return {row.name: row for suite in SUITES for row in suite.rows()}


def run(names: list[str], seconds: float, seed: int, memory: bool) -> tuple[str, list[Result]]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "9")  # The memory profiler announces each run.
    warnings.filterwarnings("ignore", module="torch|speechbrain|slp")
    print(title := machine(), page.HEADER, sep="\n\n")
    results = []
    for row in map(all_rows().__getitem__, names):
        torch.manual_seed(seed)
        profiled = memory and row.name.endswith(("train", "long infer"))
        results.append(measure(row.build(), seconds=seconds, seed=seed, memory=profiled))
        print(page.line(row, results[-1]) + page.verdict(row, results[-1]), flush=True)
    return title, results


def write(seconds: float, seed: int) -> None:
    """The libraries read the processor's instructions once, so AVX2 needs a process of its own."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        raise SystemExit("the manual's figures need a processor with AVX-512")
    rows, arguments = [all_rows()[name] for name in page.MANUAL], (list(page.MANUAL), seconds, seed)
    title, wide = run(*arguments, memory=False)
    title += f". `import harken` adds {import_seconds():.2f} s to importing torch"
    os.environ.update(AVX2_ALONE)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        _, narrow = pool.apply(run, (*arguments, False))
    page.write(title, *(dict(zip(rows, results, strict=True)) for results in (wide, narrow)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the rows whose name matches")
    parser.add_argument("--seconds", type=float, default=0.7, help="least time for each row")
    parser.add_argument("--seed", type=int, default=3, help="draws the lengths and the weights")
    parser.add_argument("--write", action="store_true", help="rewrite the manual's table and chart")
    given = parser.parse_args()
    if given.write and given.pattern:
        parser.error("--write chooses its own rows")
    if not (names := [name for name in all_rows() if re.search(given.pattern, name)]):
        parser.error(f"no row matches {given.pattern!r}; try 'conformer-relative 256'")
    if given.write:
        write(max(given.seconds, 4), given.seed)
    else:
        run(names, given.seconds, given.seed, memory=True)
