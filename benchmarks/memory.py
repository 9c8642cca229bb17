"""Growth of peak memory, each job in a new process: python -m benchmarks.memory"""

import multiprocessing
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable
from itertools import product

import torch

import harken
from benchmarks import streams
from benchmarks.batches import draw, runner


def megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def peak_megabytes() -> float:
    return megabytes(resource.getrusage(resource.RUSAGE_SELF))


def growth(job: Callable[[], object]) -> str:
    before = peak_megabytes()
    job()
    return f"{peak_megabytes() - before:.0f} MB"


def long_layer(frames: int, dim: int, mode: str, theirs: bool) -> str:
    ours, peer, table = streams.conformers(1, dim)
    run = (
        runner(peer, lambda x: peer(x, pos_embs=table(x))[0], mode)
        if theirs
        else runner(ours, ours, mode)
    )
    return growth(lambda: run(torch.randn(1, frames, dim)))


def long_training() -> str:
    """The whole process, over steps that all have new lengths."""
    encoder = harken.ConformerEncoder(dim=256, num_layers=2, num_heads=4)
    optimizer = torch.optim.AdamW(encoder.parameters(), fused=True)
    rng, peaks = random.Random(0), []
    for _ in range(500):
        encoder(*draw("mixed", 256)(rng)[:2]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        peaks.append(peak_megabytes())
    return f"{peaks[99]:.0f} MB at step 100, {peaks[-1]:.0f} MB at step 500"


def long_stream() -> str:
    """Steps take turns from the states after a minute and after an hour, at 25 frames a second."""
    encoder = harken.ConformerEncoder(dim=256, num_layers=12, num_heads=4).eval()
    live, states = harken.stream(encoder, window=harken.Window.chunked(16, 4)), {}
    for minute in range(1, 61):
        live.push(torch.randn(1, 1504, 256))
        if minute in (1, 60):
            states[minute] = live.states
    times = {minute: [] for minute in states}
    for x, minute in product(torch.randn(100, 1, 16, 256), states):
        start = time.perf_counter()
        live.step(harken.pack(x), states[minute])
        times[minute].append(time.perf_counter() - start)
    return ", ".join(
        f"{statistics.median(times[minute]) * 1e3:.1f} ms and "
        f"{sum(x.nbytes for x in state.values()) / 1e6:.2f} MB after {minute} min"
        for minute, (state,) in states.items()
    )


def main() -> None:
    def isolated(job: Callable[..., str], *arguments: object) -> str:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(job, arguments)

    def compare(title: str, job: Callable[..., str], *arguments: object) -> None:
        ours, theirs = (isolated(job, *arguments, peer) for peer in (False, True))
        print(f"{title}: {ours}, and the peer {theirs}", flush=True)

    for mode in ("infer", "train"):
        compare(f"One layer, 3,000 frames, {mode}", long_layer, 3000, 256, mode)
    print(
        "One layer at dim 64, 12,000 frames, train:",
        isolated(long_layer, 12_000, 64, "train", False),
    )
    print("A step of a stream:", isolated(long_stream))
    print("A long training run:", isolated(long_training))


if __name__ == "__main__":
    main()
