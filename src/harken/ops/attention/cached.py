"""Attention from one step of a search to cached keys."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core.cache import CachedKeys
from harken.core.packed import Packed
from harken.ops.attention.task import Relative


def cache_keys(keys: Packed, values: Packed) -> CachedKeys:
    """Lay a memory out once, for all steps and all of each item's hypotheses."""
    layout = keys.layout
    k, v = (layout.pad(x.values).transpose(1, 2) for x in (keys, values))
    hidden = torch.where(layout.real[:, None, None], 0.0, -math.inf).to(k.dtype)
    times = torch.arange(layout.longest, device=layout.device).expand(layout.batch_size, -1)
    return CachedKeys(k, v, None if layout.uniform else hidden, times)


def attend_cached(
    queries: Tensor, cached: CachedKeys, scale: float, relative: Relative | None, time: int
) -> Tensor:
    """Attend from ``[items, beams, heads, width]`` at ``time``, and return the same axes."""
    bias = cached.hidden
    if relative is not None:
        scaled = relative.queries.view_as(queries).transpose(1, 2) * scale
        rows = (cached.times + (relative.zero - time))[:, None, None]
        term = (scaled @ relative.table.permute(1, 2, 0)).take_along_dim(rows, -1)
        bias = term if bias is None else bias + term
    q = queries.transpose(1, 2)
    y = F.scaled_dot_product_attention(q, cached.keys, cached.values, bias, scale=scale)
    return y.transpose(1, 2)
