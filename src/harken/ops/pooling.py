"""One vector from each item's frames."""

import math

import torch
from torch import Tensor

from harken.core.packed import Packed
from harken.ops.dispatch import at_least_float32

POOLINGS = ("mean", "max", "sum", "first", "last")


def pool(x: Packed, mode: str) -> Tensor:
    """Reduce ``[frames, dim]`` to ``[batch, dim]``. An empty item gives zeros."""
    layout, values = x.layout, x.values
    lengths = layout.lengths[:, None]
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
