"""One vector from each item's frames."""

import math

import torch
from torch import Tensor

from harken.core.packed import Packed
from harken.ops.dispatch import at_least_float32

POOLINGS = ("mean", "max", "sum", "first", "last", "statistics")
# Keeps the slope of the square root finite.
_LEAST_VARIANCE = 1e-10


def pool(x: Packed, mode: str) -> Tensor:
    """Reduce ``[frames, dim]`` to ``[batch, dim]``, or twice that. An empty item gives zeros."""
    layout, values = x.layout, x.values
    lengths = layout.lengths[:, None]
    if mode == "statistics":
        exact = x.with_values(values.to(at_least_float32(values.dtype)))
        mean = pool(exact, "mean")
        variance = pool(x.with_values((exact.values - mean[layout.items]).square()), "mean")
        both = torch.cat([mean, variance.clamp(min=_LEAST_VARIANCE).sqrt()], dim=1)
        return torch.where(lengths > 0, both, 0.0).to(values.dtype)
    if mode in ("mean", "sum"):
        frames = values.to(at_least_float32(values.dtype))
        sums = frames.new_zeros(layout.batch_size, frames.shape[1])
        sums = sums.index_add_(0, layout.items, frames)
        return (sums / lengths.clamp(min=1) if mode == "mean" else sums).to(values.dtype)
    if mode == "max":
        least = values.new_full((layout.batch_size, values.shape[1]), -math.inf)
        chosen = least.scatter_reduce(0, layout.items[:, None].expand_as(values), values, "amax")
    else:
        # One more row gives empty items something to read.
        rows = layout.offsets + ((layout.lengths - 1).clamp(min=0) if mode == "last" else 0)
        chosen = torch.cat([values, values.new_zeros(1, values.shape[1])]).index_select(0, rows)
    return torch.where(lengths > 0, chosen, 0.0)
