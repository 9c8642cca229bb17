"""Run the tests on a GPU, then its benchmark. It needs no network: make gpu

With --device cpu it runs at tiny sizes, with the kernel in Triton's interpreter.
"""

import argparse
import contextlib
import copy
import math
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from itertools import accumulate, groupby, product
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

import harken
from benchmarks.batches import Batch
from benchmarks.encoders import ENCODERS

# The other tests are of CPU routes, files or processes.
SUITE = "tests/kernel/test_kernel.py tests/test_devices.py"
TEST_SECONDS = 300
BATCHES = 6

# Frames of 40 ms. Most of LibriSpeech's training utterances last 12 to 16 s.
LENGTHS: dict[str, Callable[[random.Random], int]] = {
    "LibriSpeech": lambda rng: rng.randint(*((300, 420) if rng.random() < 0.72 else (35, 300))),
    "median 3 s": lambda rng: min(round(rng.lognormvariate(math.log(75), 0.9)) + 1, 750),
}


def epoch(lengths: str, frames: int, seed: int) -> tuple[list[list[int]], list[list[int]]]:
    """The same items in batches of about ``frames`` real frames: as drawn, and sorted by length."""
    rng, items = random.Random(seed), []
    while sum(items) < BATCHES * frames:
        items.append(LENGTHS[lengths](rng))

    def batches(items: list[int]) -> list[list[int]]:
        pairs = zip(accumulate(items), items, strict=True)
        place = groupby(pairs, lambda pair: min(pair[0] // frames, BATCHES - 1))
        return [[n for _, n in batch] for _, batch in place]

    return batches(items), batches(sorted(items))


def compare(device: torch.device, half: torch.dtype, routes: list[str]) -> None:
    on_gpu = device.type == "cuda"
    dim, layers, heads, frames = (512, 12, 8, 16000) if on_gpu else (32, 1, 2, 300)

    def train(module: nn.Module, call: Callable[[Batch], Tensor], sizes: list[list[int]]) -> Any:
        """Milliseconds for each batch, and the most gigabytes."""
        batches = []
        for lengths in map(torch.tensor, sizes):
            padding = (torch.arange(int(lengths.max())) >= lengths[:, None]).to(device)
            x = torch.randn(*padding.shape, dim, device=device)
            batches.append(Batch(x, lengths, padding, None))
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start, before = time.perf_counter(), torch.cuda.memory_allocated()
        for batch in batches:
            with torch.autocast(device.type, half):
                loss = call(batch).float().square().mean()
            loss.backward()
            module.zero_grad()
        loss.item()
        peak = torch.cuda.max_memory_allocated() - before
        return (time.perf_counter() - start) * 1e3 / len(batches), peak / 1e9

    print("\n| Encoder | Lengths | Run | As drawn, ms | GB | Sorted, ms | GB |")
    print("| --- | --- | --- | ---: | ---: | ---: | ---: |")
    for name, lengths in product(
        ("conformer-relative", "conformer-rotary", "transformer-pre"), LENGTHS
    ):
        peer_name, make = ENCODERS[name]
        ours, peer, call_peer = make(dim, heads, layers)
        ours, peer = ours.to(device), peer.to(device)
        runs = {peer_name: (peer, call_peer, "auto")}
        runs |= {r: (ours, lambda b, ours=ours: ours(b.x, b.lengths), r) for r in routes}
        results = defaultdict(list)
        # Each round has new lengths, and the first one warms up.
        for seed, (label, (module, call, route)) in product(range(3), runs.items()):
            with harken.attention_route(route):
                drawn, ordered = (train(module, call, e) for e in epoch(lengths, frames, seed))
            results[label].append(drawn + ordered)
        for label, rounds in results.items():
            figures = " | ".join(f"{mean(x):.1f}" for x in zip(*rounds[1:], strict=True))
            print(f"| {name} | {lengths} | {label} | {figures} |", flush=True)


def loss_curves(device: torch.device, half: torch.dtype, route: str) -> None:
    """Learn to give each frame's earlier neighbour, which needs the relative term."""
    steps, lengths = (200, [200, 37, 120, 64]) if device.type == "cuda" else (4, [9, 5])
    first = harken.TransformerEncoder(
        dim=64, num_layers=2, num_heads=2, positions="relative", dropout=0.0
    )
    print()
    for label, chosen, cast in (
        ("float32, grid", "grid", False),
        (f"{half}, {route}", route, True),
    ):
        torch.manual_seed(0)
        model, losses = copy.deepcopy(first).to(device), []
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(steps):
            x = harken.pack([torch.randn(n, 64, device=device) for n in lengths])
            with harken.attention_route(chosen), torch.autocast(device.type, half, enabled=cast):
                loss = (model(x).values.float() - x.values.roll(1, 0)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"Loss in {label}:", *(f"{loss:.3f}" for loss in losses[:: steps // 4] + losses[-1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    device = parser.parse_args().device
    on_gpu = device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. To try the command itself, pass --device cpu")
    print(torch.cuda.get_device_name(device) if on_gpu else "CPU", "with torch", torch.__version__)
    options = ["-n", "8" if on_gpu else "0"] if find_spec("xdist") else []
    options += [] if on_gpu else ["-k", "autocast"]
    command = [sys.executable, "-m", "pytest", "-q", f"--device={device}", *options, *SUITE.split()]
    status = 1
    with contextlib.suppress(subprocess.TimeoutExpired):
        status = subprocess.run(command, timeout=TEST_SECONDS).returncode
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    half = torch.bfloat16 if on_gpu else torch.float16
    compare(device, half, ["auto", "grid", "kernel"] if on_gpu else ["auto"])
    loss_curves(device, half, "kernel")
    sys.exit("The tests failed, or ran out of time" if status else 0)


if __name__ == "__main__":
    main()
