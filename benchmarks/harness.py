"""Time harken and its peers in turns, on inputs that none of them has seen."""

import functools
import os
import platform
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Contest:
    """Ways to do one job.

    Attributes:
        draw: Makes a new input.
        ours, peer: Do the job on it, the peer on the padded batch. Some jobs have no peer.
        flops: The input's linear and attention products on real frames. At the speed of a large
            product, they bound the time from below.
        dtype: That of those products.
        others: Other ways to do it without harken, by name.
    """

    draw: Callable[[random.Random], Any]
    ours: Callable[[Any], object]
    peer: Callable[[Any], object] | None
    flops: Callable[[Any], float] | None = None
    dtype: torch.dtype = torch.float32
    others: dict[str, Callable[[Any], object]] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    """A line of the table. Its contest is built only if the row is run."""

    name: str
    peer: str
    build: Callable[[], Contest]
    target: float = 1


@dataclass(frozen=True)
class Result:
    """Medians over the rounds. Ratios are taken within a round, where conditions are alike.

    Attributes:
        seconds: harken's.
        speedups: Over each way without harken. That of the peer itself is under ``""``.
        over_bound: harken's time over that of the products alone.
        megabytes: harken's and the peer's.
    """

    seconds: float
    speedups: dict[str, float]
    over_bound: float | None
    megabytes: tuple[float, ...]

    @property
    def fastest(self) -> str:
        return min(self.speedups, key=self.speedups.__getitem__)


def measure(contest: Contest, *, seconds: float, seed: int, memory: bool = False) -> Result:
    """Run rounds for about ``seconds``, after one to warm up: five, or fewer if they are long."""
    peers = ({"": contest.peer} if contest.peer else {}) | contest.others
    rng, runs = random.Random(seed), [contest.ours, *peers.values()]
    rounds, start = [], time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds or len(rounds) < (
        6 if spent < 12 else 3 if spent < 30 else 1
    ):
        batch = contest.draw(rng)
        times = {run: _time(run, batch) for run in runs[:: 1 if len(rounds) % 2 else -1]}
        bound = contest.flops and contest.flops(batch) / flops_per_second(contest.dtype)
        rounds.append((times, bound))
    rounds, ours = rounds[1:] or rounds, contest.ours
    return Result(
        seconds=statistics.median(times[ours] for times, _ in rounds),
        speedups={
            name: statistics.median(times[run] / times[ours] for times, _ in rounds)
            for name, run in peers.items()
        },
        over_bound=contest.flops and statistics.median(t[ours] / bound for t, bound in rounds),
        megabytes=tuple(_peak_megabytes(run, batch) for run in runs[:2] if memory),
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
