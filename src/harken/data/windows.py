"""Dynamic chunk training (Zhang et al., 2020)."""

from dataclasses import dataclass

import torch

from harken.core.checks import check_counts, check_probabilities
from harken.core.window import FULL, Window


@dataclass(frozen=True, kw_only=True)
class WindowSampler:
    """Call it for each batch's window, and one model will serve offline and at any latency.

    Attributes:
        sizes: The least and the most frames per chunk.
        left_chunks: The least and the most chunks of context.
        full: The share of batches that see everything.
        unlimited: The share of the others that see all of their past.

    >>> WindowSampler(sizes=(4, 4), left_chunks=(2, 2), full=0, unlimited=0)()
    Window(left=8, right=0, chunk=4)
    """

    sizes: tuple[int, int] = (1, 32)
    left_chunks: tuple[int, int] = (2, 32)
    full: float = 0.4
    unlimited: float = 0.25

    def __post_init__(self) -> None:
        check_probabilities(full=self.full, unlimited=self.unlimited)
        for name, minimum in (("sizes", 1), ("left_chunks", 0)):
            pair = getattr(self, name)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{name} must be a pair, the least and the most, got {pair!r}")
            check_counts(minimum=minimum, **{f"{name}[0]": pair[0]})
            check_counts(minimum=pair[0], **{f"{name}[1]": pair[1]})

    def __call__(self) -> Window:
        full, unlimited, *draws = torch.rand(4, device="cpu").tolist()
        size, left = (
            least + int(draw * (most - least + 1))
            for draw, (least, most) in zip(draws, (self.sizes, self.left_chunks), strict=True)
        )
        if full < self.full:
            return FULL
        return Window.chunked(size, None if unlimited < self.unlimited else left)
