"""Masks for ``mask=``. True is visible. Prefer ``lengths`` and windows, which cost less."""

import functools
import math

import torch
from torch import Tensor

from harken.core.checks import (
    Lengths,
    check_counts,
    check_instance,
    check_mask,
    check_sizes,
    lengths_tensor,
)
from harken.core.window import Window

__all__ = ["from_lengths", "from_padding_token", "intersection", "look_ahead"]


def from_lengths(lengths: Lengths, length: int | None = None) -> Tensor:
    """Hide the keys past each length: ``[batch, 1, length]``, by default as long as the longest.

    >>> from_lengths([2, 1])[:, 0]
    tensor([[ True,  True],
            [ True, False]])
    """
    lengths = lengths_tensor("lengths", lengths, None)
    sizes = lengths.tolist()
    length = max([0, *sizes]) if length is None else length
    check_counts(length=length, minimum=0)
    check_sizes("lengths", sizes, length)
    return torch.arange(length, device=lengths.device) < lengths[:, None, None]


def from_padding_token(x: Tensor, padding: float) -> Tensor:
    """Hide the frames of ``[batch, time, ...]`` that hold only ``padding``: ``[batch, 1, time]``.

    >>> from_padding_token(torch.tensor([[7, 0, 5, 0]]), 0)
    tensor([[[ True, False,  True, False]]])
    """
    check_instance("x", x, Tensor, "torch.tensor([[7, 5, 0]])")
    if x.dim() < 2:
        raise ValueError(f"x must be [batch, time, ...], got shape {list(x.shape)}")
    real = ~x.isnan() if math.isnan(padding) else x != padding
    return real[..., None].flatten(2).any(2)[:, None]


def look_ahead(length: int, device: torch.device | None = None) -> Tensor:
    """Hide the future: ``[length, length]``.

    >>> look_ahead(2)
    tensor([[ True, False],
            [ True,  True]])
    """
    check_counts(length=length, minimum=0)
    times = torch.arange(length, device=device)
    return Window.causal().visible(times[:, None], times)


def intersection(*masks: Tensor | None) -> Tensor | None:
    """Show what all of the masks show: ``[batch, heads, queries, keys]``, with axes of 1.

    >>> intersection(look_ahead(3), from_lengths([3, 2]), None).shape
    torch.Size([2, 1, 3, 3])
    """
    given = [mask for mask in masks if mask is not None]
    for mask in given:
        check_mask("each of masks", mask)
    return functools.reduce(torch.logical_and, map(with_four_axes, given)) if given else None


def with_four_axes(pairs: Tensor) -> Tensor:
    """View a mask or a bias as ``[batch, heads, queries, keys]``."""
    if not 2 <= pairs.dim() <= 4:
        raise ValueError(f"a mask must have 2 to 4 axes, got shape {list(pairs.shape)}")
    return pairs if pairs.dim() == 4 else pairs[:, None] if pairs.dim() == 3 else pairs[None, None]
