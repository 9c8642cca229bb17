"""Augmentation of spectrograms."""

import torch
from torch import Tensor

from harken import ops
from harken.core.checks import check_counts, check_probabilities
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed


class SpecAugment(SequenceModule):
    """In training, fill random bands and spans of each item with its mean (Park et al., 2019).

    Args:
        bands, band_width: How many bands of features, and the most features in each.
        spans, span_width: How many spans of frames, and the most frames in each.
        span_share: The largest part of an item that one span covers.
        warp: First move a random frame by up to this many, and stretch the time on both sides.

    >>> SpecAugment(warp=5)(torch.ones(2, 100, 80), [100, 40]).shape
    torch.Size([2, 100, 80])
    """

    warp = 0

    def __init__(
        self,
        *,
        bands: int = 2,
        band_width: int = 27,
        spans: int = 2,
        span_width: int = 100,
        span_share: float = 0.1,
        warp: int = 0,
    ) -> None:
        super().__init__()
        check_counts(bands=bands, band_width=band_width, minimum=0)
        check_counts(spans=spans, span_width=span_width, warp=warp, minimum=0)
        check_probabilities(span_share=span_share)
        self.bands, self.band_width, self.warp = bands, band_width, warp
        self.spans, self.span_width, self.span_share = spans, span_width, span_share

    def compute(self, x: Packed, context: Context) -> Packed:
        if not self.training:
            return x
        layout, dim = x.layout, x.values.shape[1]
        means = ops.pool(x, "mean").mean(1, keepdim=True)[layout.items]
        values = _warped(x, self.warp) if self.warp else x.values
        sizes = torch.full_like(layout.lengths, dim)
        first, stop = _intervals(sizes, sizes.clamp(max=self.band_width), self.bands)
        features = torch.arange(dim, device=layout.device)
        bands = ((first[..., None] <= features) & (features < stop[..., None])).any(1)
        widest = (layout.lengths * self.span_share).long().clamp(max=self.span_width)
        first, stop = (t[layout.items] for t in _intervals(layout.lengths, widest, self.spans))
        times = layout.positions[:, None]
        spans = ((first <= times) & (times < stop)).any(1, keepdim=True)
        return x.with_values(torch.where(bands[layout.items] | spans, means, values))


def _intervals(sizes: Tensor, widest: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Draw ``[batch, count]`` intervals that lie within ``sizes``."""
    draws = torch.rand(2, len(sizes), count, device=sizes.device)
    widths = (draws[0] * (widest[:, None] + 1)).long()
    firsts = (draws[1] * (sizes[:, None] - widths + 1)).long()
    return firsts, firsts + widths


def _warped(x: Packed, most: int) -> Tensor:
    """Each item keeps its length and its ends. In a short one, the frame moves less."""
    layout = x.layout
    draws, last = torch.rand(2, len(x), device=layout.device), layout.lengths - 1
    reach = (last / 4).clamp(max=most)
    source = 2 * reach + draws[0] * (last - 4 * reach)
    target = source + (2 * draws[1] - 1) * reach
    source, target, last = (t[layout.items] for t in (source, target, last))
    before = layout.positions * source / target.clamp(min=1e-6)
    after = last - (last - layout.positions) * (last - source) / (last - target).clamp(min=1e-6)
    times = torch.where(layout.positions < target, before, after)
    earlier = times.long()
    rows = (layout.offsets[layout.items] + t for t in (earlier, torch.minimum(earlier + 1, last)))
    low, high = (x.values.index_select(0, row) for row in rows)
    return low.lerp(high, (times - earlier)[:, None].to(low.dtype))
