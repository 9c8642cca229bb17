"""PyTorch's own kernel for packed items, which is CUDA's flash attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.ops.attention.task import Task


def suits_varlen(queries: Packed, keys: Packed, values: Packed, task: Task) -> bool:
    """It takes no position term, dropout or chunks, and is not asked about empty items."""
    q, k, v = queries.values, keys.values, values.values
    return (
        task.is_plain
        and q.is_cuda
        and q.dtype == k.dtype == v.dtype
        and q.dtype in (torch.float16, torch.bfloat16)
        and q.shape[2] == v.shape[2]
        and q.shape[2] in range(8, 257, 8)
        and not torch.compiler.is_compiling()
        and min(queries.layout.sizes + keys.layout.sizes, default=0) > 0
    )


def attend_varlen(queries: Packed, keys: Packed, values: Packed, task: Task) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    rows, columns = queries.layout, keys.layout
    x = queries.values, keys.values, values.values
    y = varlen_attn(
        *x, _edges(rows), _edges(columns), rows.longest, columns.longest, scale=task.scale
    )
    assert isinstance(y, Tensor)
    return y


def _edges(layout: Layout) -> Tensor:
    return layout.cached("edges", lambda: F.pad(layout.lengths.cumsum(0), (1, 0)).int())
