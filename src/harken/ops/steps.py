"""Packed frames in time-major order, as recurrent kernels take them."""

from typing import NamedTuple

import torch
from torch import Tensor

from harken.core.devices import to_device
from harken.core.layout import Layout


class Steps(NamedTuple):
    """Longer items come first in each step, so those that go on are a prefix.

    Attributes:
        counts: The items in each step.
        ranked: The items, longest first.
        ranks: The reverse of ``ranked``.
        rows: For each direction, the packed row that each cell of the steps reads.
        cells: The reverse of ``rows``.
        finals: Each item's last cell, counted after one cell per item for the first states.
    """

    counts: list[int]
    ranked: Tensor
    ranks: Tensor
    rows: Tensor
    cells: Tensor
    finals: Tensor


def steps_of(layout: Layout) -> Steps:
    """Worked out on the host, once for all layers. Some item must have frames."""

    def build() -> Steps:
        host = Layout.from_sizes(layout.sizes, torch.device("cpu"))
        lengths, items, positions = host.lengths, host.items, host.positions
        ranked = lengths.argsort(descending=True, stable=True)
        ranks, counts = ranked.argsort(), positions.bincount()
        firsts = counts.cumsum(0) - counts
        cells = firsts[torch.stack([positions, lengths[items] - 1 - positions])] + ranks[items]
        order = torch.arange(host.total, device="cpu").expand(2, -1)
        rows = torch.empty_like(cells).scatter_(1, cells, order)
        finals = ranks + torch.where(lengths > 0, firsts[lengths - 1] + len(lengths), 0)
        indices = (to_device(t, layout.device) for t in (ranked, ranks, rows, cells, finals))
        return Steps(counts.tolist(), *indices)

    return layout.cached("steps", build)
