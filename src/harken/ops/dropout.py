"""Dropout whose CPU masks are cheap to make, and are made again instead of kept.

PyTorch draws one number per element from a serial generator. Here each row and each column
draws one odd 32-bit seed, and an element's number is their product modulo 2**32: multiply-shift
hashing (Dietzfelbinger et al., 1997). Any three of these numbers are independent and uniform.
"""

import struct
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.ops.dispatch import is_plain_cpu

# Below this size the fixed cost of the extra calls outweighs PyTorch's cost per element.
_MIN_ELEMENTS = 4096


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each element with probability ``p`` and scale the rest by ``1 / (1 - p)``."""
    if p == 0:
        return x
    if not is_plain_cpu(x) or x.numel() < _MIN_ELEMENTS or p == 1:
        return F.dropout(x, p)
    return _Dropout.apply(x, draw_seeds(*x.shape[:-1], 1), draw_seeds(x.shape[-1]), p)


def draw_seeds(*shape: int, device: torch.device | str = "cpu") -> Tensor:
    """Draw odd 32-bit numbers from PyTorch's generator."""
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device) | 1


def dropout_threshold(p: float) -> int:
    """An element stays if the product of its seeds is at least this."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def dropout_factors(row_seeds: Tensor, column_seeds: Tensor, p: float) -> Tensor:
    """Return float32 factors, 0 or ``1 / (1 - p)``, in the shape that the seeds broadcast to."""
    # Multiplying 0 or 1 by the factor's bits converts and scales without a second buffer.
    (bits,) = struct.unpack("i", struct.pack("f", 1 / (1 - p) if p < 1 else 0))
    return (row_seeds * column_seeds).ge_(dropout_threshold(p)).mul_(bits).view(torch.float32)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_seeds: Tensor, column_seeds: Tensor, p: float) -> Tensor:
        ctx.mask = (row_seeds, column_seeds, p)
        return dropout_factors(*ctx.mask).to(x.dtype).mul_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Dropout.apply(grad, *ctx.mask), None, None, None
