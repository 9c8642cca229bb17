"""A joiner and the transducer loss, forward and backward, beside torchaudio's ``rnnt_loss``.

    python -m benchmarks.transducer

torchaudio's compiled part loads only beside a CUDA build of torch, though it runs on the CPU.
"""

import random
from typing import Any

import torch
import torchaudio
from torch import nn

import harken
from benchmarks.harness import Contest, machine, measure

# Items, their fewest and most frames, the joiner's width, and the tokens' number.
SIZES = [
    (8, 45, 300, 320, 1000),
    (16, 30, 200, 512, 500),
    (1, 250, 260, 320, 1000),
    (64, 5, 40, 128, 100),
]


def contest(items: int, fewest: int, most: int, dim: int, vocab_size: int) -> Contest:
    joiner = nn.Sequential(nn.ReLU(), harken.Linear(dim, vocab_size))
    plain = nn.Sequential(nn.ReLU(), nn.Linear(dim, vocab_size))

    def draw(rng: random.Random) -> Any:
        """Lengths are spread evenly, and there is a token for five frames."""
        steps = (n / max(items - 1, 1) * rng.uniform(0.95, 1) for n in range(items))
        frames = torch.tensor([round(fewest + (most - fewest) * step) for step in steps])
        tokens = frames // 5
        shapes = (items, frames.max(), dim), (items, tokens.max() + 1, dim)
        x, y = (torch.randn(shape, requires_grad=True) for shape in shapes)
        return x, y, torch.randint(1, vocab_size, (items, tokens.max())), frames, tokens

    def ours(batch: Any) -> None:
        x, y, targets, frames, tokens = batch
        parts = harken.pack(x, frames), harken.pack(y, tokens + 1)
        harken.transducer_loss(harken.join(*parts, targets, tokens, joiner=joiner)).backward()

    def theirs(batch: Any) -> None:
        x, y, *integers = batch
        logits = plain(x[:, :, None] + y[:, None])
        torchaudio.functional.rnnt_loss(logits, *(n.int() for n in integers), blank=0).backward()

    return Contest(draw, ours, theirs)


def main() -> None:
    print(machine(), "\n\n| Items | Frames | Width | Tokens | Seconds | Speed-up | Memory, MB |")
    print("| ---: | --- | ---: | ---: | --- | ---: | --- |")
    for items, fewest, most, *widths in SIZES:
        result = measure(contest(items, fewest, most, *widths), seconds=1, seed=2, memory=True)
        times, memory = (
            f"{result.seconds:.2f}",
            "{:.0f} / {:.0f}".format(*result.megabytes),
        )
        cells = items, f"{fewest} to {most}", *widths, times, f"{result.speedups['']:.1f}", memory
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
