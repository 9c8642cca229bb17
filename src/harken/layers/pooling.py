"""From an item's frames to one vector."""

from typing import Literal

import torch
from torch import Tensor, nn

from harken import ops
from harken.core.checks import check_choice, check_instance
from harken.core.context import Context
from harken.core.module import ItemModule, Module
from harken.core.packed import Packed, select_frames

PoolingName = Literal["mean", "max", "sum", "first", "last", "statistics", "ends", "summed_ends"]


class Pooling(ItemModule):
    """Reduce each item's real frames. An empty item gives zeros.

    A frame that a mask or a bias hides from every query is left out, as padding is.

    Args:
        mode: ``"mean"``, ``"max"``, ``"sum"``, ``"first"`` or ``"last"``. ``"statistics"``
            puts the mean and the standard deviation side by side (Snyder et al., 2017). For a
            bidirectional encoder, ``"ends"`` takes each half of the features where its direction
            ends, and ``"summed_ends"`` adds those halves.
        attention: Self-attention of any kind, to run first.

    >>> Pooling(mode="max")(torch.tensor([[[-3.0], [-2.0], [9.0]]]), [2])
    tensor([[-2.]])
    """

    def __init__(self, *, mode: PoolingName = "mean", attention: nn.Module | None = None) -> None:
        super().__init__()
        check_choice("mode", mode, (*ops.POOLINGS, "ends", "summed_ends"))
        if attention is not None:
            check_instance("attention", attention, Module, "harken.SingleHeadAttention(dim=dim)")
        self.mode, self.attention = mode, attention
        self.input_dim = getattr(attention, "input_dim", None)

    def output_dim(self, dim: int) -> int:
        """The features that it makes of frames with ``dim``."""
        dim = getattr(self.attention, "dim", dim)
        return {"summed_ends": dim // 2, "statistics": 2 * dim}.get(self.mode, dim)

    def compute(self, x: Packed, context: Context) -> Tensor:
        context.require_offline("Pooling")
        x = x if self.attention is None else self.attention(x, context=context)
        if x.values.dim() != 2:
            raise ValueError(
                f"Pooling takes [batch, time, dim], got frames of {list(x.values.shape[1:])}. "
                "For one item pass x[None], and embed tokens first"
            )
        context.visibility.check_shapes(x.layout, x.layout)
        if (visible := context.visibility.visible_frames(x.layout)) is not None:
            x = select_frames(x, visible)
        if self.mode in ops.POOLINGS:
            return ops.pool(x, self.mode)
        if x.values.shape[1] % 2:
            raise ValueError(
                f"mode={self.mode!r} needs an even number of features, got {x.values.shape[1]}"
            )
        forward, backward = map(x.with_values, x.values.chunk(2, 1))
        ends = ops.pool(forward, "last"), ops.pool(backward, "first")
        return torch.cat(ends, dim=1) if self.mode == "ends" else torch.add(*ends)
