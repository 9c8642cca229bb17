"""Batches with new lengths on every call, and the two ways to run a model on them."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

_MIXED = (60, 110, 150, 190, 240, 300, 370, 450)

SHAPES: dict[str, Callable[[random.Random], list[int]]] = {
    "mixed": lambda rng: [round(n * rng.uniform(0.9, 1.1)) for n in rng.sample(_MIXED, 8)],
    "near-equal": lambda rng: [rng.randint(255, 300) for _ in range(8)],
    "one": lambda rng: [rng.randint(225, 275)],
    "tiny": lambda rng: [rng.randint(16, 24)],
    "many-short": lambda rng: [rng.randint(4, 24) for _ in range(200)],
    "100-400": lambda rng: [rng.randint(100, 400) for _ in range(16)],
    "about-20": lambda rng: [rng.randint(10, 24) for _ in range(16)],
    "tenfold": lambda rng: [10 * n for n in SHAPES["mixed"](rng) if n < 200],
    "long": lambda rng: [rng.randint(2950, 3050)],
}


class Batch(NamedTuple):
    x: Tensor
    lengths: Tensor
    padding: Tensor


def draw(shape: str, dim: int) -> Callable[[random.Random], Batch]:
    def batch(rng: random.Random) -> Batch:
        lengths = torch.tensor(SHAPES[shape](rng))
        padding = torch.arange(int(lengths.max())) >= lengths[:, None]
        return Batch(torch.randn(*padding.shape, dim), lengths, padding)

    return batch


def runner(module: nn.Module, forward: Callable[..., Tensor], mode: str) -> Callable[..., None]:
    """Inference, or the forward and backward passes of a training step with dropout."""
    module.train(mode == "train")

    def run(batch: object) -> None:
        with torch.set_grad_enabled(module.training):
            y = forward(batch)
        if module.training:
            y.square().mean().backward()
            module.zero_grad()

    return run
