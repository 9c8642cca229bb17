"""Batches with new lengths on every call, and the two ways to run a model on them."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import harken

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
    packed: harken.Packed


def draw(shape: str, frame: int | str) -> Callable[[random.Random], Batch]:
    """A frame is a number of features, one of 1,000 ``"tokens"``, or 160 ``"samples"``."""

    def batch(rng: random.Random) -> Batch:
        lengths = torch.tensor(SHAPES[shape](rng)) * (160 if frame == "samples" else 1)
        padding = torch.arange(int(lengths.max())) >= lengths[:, None]
        if isinstance(frame, int):
            x = torch.randn(*padding.shape, frame)
        else:
            x = (
                torch.randint(1000, padding.shape)
                if frame == "tokens"
                else torch.randn(padding.shape)
            )
        return Batch(x, lengths, padding, harken.pack(x, lengths))

    return batch


def runner(module: nn.Module, forward: Callable[..., Tensor], mode: str) -> Callable[..., None]:
    """Inference, or the forward and backward passes of a training step with dropout."""
    module.train(mode == "train")

    def run(batch: object) -> None:
        with torch.set_grad_enabled(module.training):
            y = forward(batch)
        if module.training and y.requires_grad:
            y.square().mean().backward()
            module.zero_grad()

    return run


def in_groups(run: Callable[[Batch], object], count: int | None) -> Callable[[Batch], None]:
    """Run on so many groups of like length, each padded by itself. None is item by item."""

    def grouped(batch: Batch) -> None:
        for items in batch.lengths.argsort().chunk(count or len(batch.x)):
            cells = items, slice(int(batch.lengths[items].max()))
            run(Batch(batch.x[cells], batch.lengths[items], batch.padding[cells], batch.packed))

    return grouped


def with_less_padding(run: Callable[[Batch], object], shape: str) -> dict[str, Callable[..., None]]:
    """What a user can do about padding without harken."""
    if len(SHAPES[shape](random.Random(0))) == 1:
        return {}
    return {"sorted": in_groups(run, 3), "item by item": in_groups(run, None)}
