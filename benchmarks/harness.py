"""Time harken, a peer and the floor in turns, on inputs that none of them has seen."""

import platform
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Contest:
    """Two ways to do one job.

    Attributes:
        draw: Makes a new input.
        ours, peer: Do the job on it.
        flops: The input's linear and attention products on real frames, if the job has a floor.
    """

    draw: Callable[[random.Random], Any]
    ours: Callable[[Any], object]
    peer: Callable[[Any], object]
    flops: Callable[[Any], float] | None = None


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
    peer: float
    speedup: float
    floor: float | None
    over_floor: float | None


def measure(contest: Contest, *, seconds: float, seed: int) -> Result:
    """Run rounds for about ``seconds``, after one to warm up: five, or fewer if they are long."""
    rng, floor = random.Random(seed), _Floor()
    rounds, start = [], time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds or len(rounds) < (
        6 if spent < 8 else 3 if spent < 30 else 1
    ):
        batch = contest.draw(rng)
        order = [contest.ours, contest.peer][:: 1 if len(rounds) % 2 else -1]
        times = {run: _time(run, batch) for run in order}
        least = contest.flops(batch) / floor.rate() if contest.flops else None
        rounds.append((times[contest.ours], times[contest.peer], least))
    rounds = rounds[1:] or rounds
    ours, peer, least = zip(*rounds, strict=True)
    return Result(
        ours=statistics.median(ours),
        peer=statistics.median(peer),
        speedup=statistics.median(b / a for a, b, _ in rounds),
        floor=statistics.median(least) if contest.flops else None,
        over_floor=statistics.median(a / c for a, _, c in rounds) if contest.flops else None,
    )


def machine() -> str:
    """Name the processor and the settings that the figures depend on."""
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor()
    return (
        f"{name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, {_Floor().rate() / 1e9:.0f} GFLOP/s"
    )


class _Floor:
    """The speed of a large product, on the faster of PyTorch's two routes."""

    def __init__(self) -> None:
        self.x, self.weight = torch.randn(1024, 1024), torch.randn(1024, 1024)
        routes = [lambda x: F.linear(x, self.weight)]
        if torch.backends.mkldnn.is_available():
            onednn = torch.ops.mkldnn._linear_pointwise
            routes.append(lambda x: onednn(x, self.weight, None, "none", [], ""))
        self.route = min(routes, key=lambda route: min(_time(route, self.x) for _ in range(4)))

    def rate(self) -> float:
        return 2 * 1024**3 / _time(self.route, self.x)


def _time(run: Callable[[Any], object], batch: Any) -> float:
    start = time.perf_counter()
    run(batch)
    return time.perf_counter() - start
