"""PyTorch's own kernel for packed items, which is CUDA's flash attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.ops.attention.task import Task
from harken.ops.dispatch import is_plain


def supports(queries: Packed, keys: Packed, values: Packed, task: Task) -> bool:
    """Half precision from Ampere on, without positions in the scores, dropout or empty items."""
    q, k, v, window = queries.values, keys.values, values.values, task.window
    return (
        q.is_cuda
        and not (task.needs_grid or task.relative or task.dropout)
        and (window.is_full or (window.chunk == 1 and task.align_end))
        and q.dtype == k.dtype == v.dtype
        and q.dtype in (torch.float16, torch.bfloat16)
        and q.shape[2] == v.shape[2]
        and q.shape[2] in range(8, 129, 8)
        and is_plain(q, k, v)
        and keys.layout.pitch is None
        and min(queries.layout.sizes + keys.layout.sizes, default=0) > 0
        and torch.version.cuda is not None
        and torch.cuda.get_device_capability(q.device) >= (8, 0)
    )


def run(queries: Packed, keys: Packed, values: Packed, task: Task) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    rows, columns = queries.layout, keys.layout
    q, k, v = (x.values.contiguous() for x in (queries, keys, values))
    left, right = (-1 if edge is None else edge for edge in (task.window.left, task.window.right))
    edges, longest = (_edges(rows), _edges(columns)), (rows.longest, columns.longest)
    y = varlen_attn(q, k, v, *edges, *longest, scale=task.scale, window_size=(left, right))
    assert isinstance(y, Tensor)
    return y


def _edges(layout: Layout) -> Tensor:
    return layout.cached("edges", lambda: F.pad(layout.lengths.cumsum(0), (1, 0)).int())
