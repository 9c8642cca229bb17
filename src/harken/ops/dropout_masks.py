"""Dropout masks that are cheap to make, and are made again instead of kept.

PyTorch draws one number per element from a serial generator. Here each row and each column
draws one odd 32-bit seed, and an element's number is their product modulo 2**32: multiply-shift
hashing (Dietzfelbinger et al., 1997). Any three of these numbers are independent and uniform.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Mask(NamedTuple):
    """Which elements of a matrix stay, and what they are multiplied by.

    ``seeds`` has one for each column, then one for each row, the last row first. None keeps all.
    """

    seeds: Tensor | None = None
    threshold: int = 0
    factor: float = 1.0

    def apply(self, x: Tensor) -> Tensor:
        if self.seeds is not None:
            columns, rows = (self.seeds | 1).split_with_sizes(x.shape[::-1])
            x = x * (rows.flip(0)[:, None] * columns >= self.threshold)
        return x if self.factor == 1 else x * self.factor


NO_MASK = Mask()


def draw_mask(rows: int, columns: int, p: float, weight: float = 1.0) -> Mask:
    """A mask for a matrix on the CPU, which also multiplies by ``weight``."""
    if not p:
        return NO_MASK if weight == 1 else Mask(factor=float(weight))
    threshold, factor = dropout_rule(p)
    seeds = torch.randint(-(2**31), 2**31, (rows + columns,), dtype=torch.int32, device="cpu")
    return Mask(seeds, threshold, factor * weight)


def draw_seeds(*shape: int, device: torch.device | str = "cpu") -> Tensor:
    """Draw odd 32-bit numbers from PyTorch's generator."""
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device) | 1


def dropout_rule(p: float) -> tuple[int, float]:
    """The least product of seeds with which an element stays, and the factor that it then gets."""
    p = float(p)
    return min(round(p * 2**32), 2**32 - 1) - 2**31, 1 / (1 - p) if p < 1 else 0.0
