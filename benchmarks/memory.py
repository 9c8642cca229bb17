"""Peak memory of a training run whose every step has new lengths: python -m benchmarks.memory"""

import random
import resource
import sys

import torch

import harken
from benchmarks.batches import draw


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> None:
    encoder = harken.ConformerEncoder(dim=256, num_layers=2, num_heads=4)
    optimizer = torch.optim.AdamW(encoder.parameters(), fused=True)
    rng, batches = random.Random(0), draw("mixed", 256)
    for step in range(1, 501):
        batch = batches(rng)
        encoder(batch.x, batch.lengths).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            print(f"step {step}: peak {peak_megabytes():.0f} MB", flush=True)


if __name__ == "__main__":
    main()
