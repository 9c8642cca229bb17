"""Time harken, a peer and the floor in turns, on inputs that none of them has seen."""

import functools
import os
import platform
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Contest:
    """Two ways to do one job.

    Attributes:
        draw: Makes a new input.
        ours, peer: Do the job on it. Some jobs have no peer.
        flops: The input's linear and attention products on real frames, if the job has a floor.
        dtype: That of the floor's products.
    """

    draw: Callable[[random.Random], Any]
    ours: Callable[[Any], object]
    peer: Callable[[Any], object] | None
    flops: Callable[[Any], float] | None = None
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Row:
    """A line of the table. Its contest is built only if the row is run."""

    name: str
    peer: str
    build: Callable[[], Contest]
    target: float = 1


@dataclass(frozen=True)
class Result:
    """Medians over the rounds. Ratios are taken within a round, where conditions are alike."""

    ours: float
    peer: float | None
    speedup: float | None
    over_floor: float | None
    megabytes: tuple[float, ...]


def measure(contest: Contest, *, seconds: float, seed: int, memory: bool = False) -> Result:
    """Run rounds for about ``seconds``, after one to warm up: five, or fewer if they are long."""
    rng, runs = random.Random(seed), [run for run in (contest.ours, contest.peer) if run]
    rounds, start = [], time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds or len(rounds) < (
        6 if spent < 8 else 3 if spent < 30 else 1
    ):
        batch = contest.draw(rng)
        times = {run: _time(run, batch) for run in runs[:: 1 if len(rounds) % 2 else -1]}
        floor = contest.flops and contest.flops(batch) / flops_per_second(contest.dtype)
        rounds.append((times[contest.ours], times.get(contest.peer), floor))
    rounds = rounds[1:] or rounds
    return Result(
        ours=statistics.median(ours for ours, _, _ in rounds),
        peer=contest.peer and statistics.median(peer for _, peer, _ in rounds),
        speedup=contest.peer and statistics.median(peer / ours for ours, peer, _ in rounds),
        over_floor=contest.flops and statistics.median(ours / floor for ours, _, floor in rounds),
        megabytes=tuple(_peak_megabytes(run, batch) for run in runs if memory),
    )


def machine() -> str:
    """Name the processor and the settings that the figures depend on."""
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor()
    return (
        f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, {flops_per_second(torch.float32) / 1e9:.0f} GFLOP/s"
    )


def import_seconds() -> float:
    """What ``import harken`` adds to ``import torch``: the median of five new processes."""
    code = (
        "import time, torch; t = time.perf_counter(); import harken; print(time.perf_counter() - t)"
    )
    command = [sys.executable, "-c", code]
    compiled = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # As after pip install.
    return statistics.median(
        float(subprocess.check_output(command, env=compiled)) for _ in range(5)
    )


def flops_per_second(dtype: torch.dtype) -> float:
    """The speed of a large product just now, on the faster of PyTorch's two routes."""
    return 2 * 1024**3 / _time(*_large_product(dtype))


@functools.cache
def _large_product(dtype: torch.dtype) -> tuple[Callable[[Any], object], torch.Tensor]:
    x, weight = torch.randn(2, 1024, 1024, dtype=dtype)
    routes = [lambda x: F.linear(x, weight)]
    if torch.backends.mkldnn.is_available() and dtype == torch.float32:
        routes.append(lambda x: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
    return min(routes, key=lambda route: min(_time(route, x) for _ in range(4))), x


def _peak_megabytes(run: Callable[[Any], object], batch: Any) -> float:
    """The most that the tensors which one call makes take at once."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run(batch)
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profile.kineto_results.events()
        if event.name() == "[memory]"
    )
    return max(accumulate(size for _, size in changes)) / 1e6


def _time(run: Callable[[Any], object], batch: Any) -> float:
    start = time.perf_counter()
    run(batch)
    return time.perf_counter() - start
