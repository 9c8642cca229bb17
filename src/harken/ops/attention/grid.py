"""Attention on the padded grid: the plain route, for any device and for export."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core.layout import Layout
from harken.core.masks import with_four_axes
from harken.core.packed import Packed
from harken.core.torch_internals import is_exporting, is_transformed
from harken.ops.attention.task import Relative, Task
from harken.ops.dispatch import at_least_float32, no_autocast
from harken.ops.dropout import dropout
from harken.ops.softmax import masked_softmax

T = TypeVar("T")


def attend_grid(
    queries: Packed, keys: Packed, values: Packed, task: Task, *, explicit: bool
) -> Tensor:
    """Pad, attend, and return the real rows. ``explicit`` rules out the fused kernels."""
    rows, columns = queries.layout, keys.layout
    q, k, v = (x.layout.pad(x.values).transpose(1, 2) for x in (queries, keys, values))
    hides = not (columns.uniform and task.window.is_full)
    visible, bias = _kept(_visible, rows, columns, task) if hides else None, None
    if task.mask is not None:
        mask = _crop(task.mask, rows, columns)
        visible = mask if visible is None else visible & mask
    if task.bias is not None:
        bias = _crop(task.bias, rows, columns)
    if task.relative is not None:
        term = _relative_term(task.relative, rows, columns, task)
        bias = term if bias is None else bias + term
    if task.extra is not None:
        k, v = (_append(x, more) for x, more in zip((k, v), task.extra, strict=True))
        visible, bias = _widen(visible, columns, k, True), _widen(bias, columns, k, 0.0)
    if explicit or task.observe or not _suits_fused(q, bias, task):
        y = _attend_explicitly(q, k, v, visible, bias, rows, task)
    else:
        if bias is not None:
            bias = bias.to(q.dtype)
            visible = bias if visible is None else torch.where(visible, bias, -math.inf)
        y = F.scaled_dot_product_attention(q, k, v, visible, task.dropout, scale=task.scale)
    return rows.unpad(y.transpose(1, 2))


def _suits_fused(q: Tensor, bias: Tensor | None, task: Task) -> bool:
    # Runtimes disagree on a row with no visible key, so an exported graph spells that case out.
    if is_exporting():
        return False
    # The kernels would round the bias to the queries' type, and lack rules for torch.func.
    if is_transformed() or (task.bias is not None and task.bias.dtype.itemsize > q.dtype.itemsize):
        return False
    return not q.is_cpu or not (task.dropout or (bias is not None and bias.requires_grad))


def _attend_explicitly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor | None,
    bias: Tensor | None,
    rows: Layout,
    task: Task,
) -> Tensor:
    dtype = at_least_float32(q.dtype)
    with no_autocast(q.device):
        scores = (q.to(dtype) * task.scale) @ k.to(dtype).mT
        if bias is not None:
            scores = scores + bias.to(dtype)
        if task.bias is not None:
            finite = scores != -math.inf
            visible = finite if visible is None else visible & finite
        if task.observe:
            real = rows.real[:, None, :, None]
            visible = real if visible is None else visible & real
        weights = masked_softmax(scores, visible)
        if task.observe:
            task.observe(weights)
        return (dropout(weights, task.dropout) @ v.to(dtype)).to(v.dtype)


def _times(rows: Layout, columns: Layout, task: Task) -> tuple[Tensor, Tensor]:
    """The times of queries and of keys, which broadcast to ``[batch, 1, queries, keys]``."""
    queries = torch.arange(rows.longest, device=rows.device)[None, None, :, None]
    if task.align_end and rows is not columns:
        queries = queries + (columns.lengths - rows.lengths)[:, None, None, None]
    return queries, torch.arange(columns.longest, device=rows.device)


def _visible(rows: Layout, columns: Layout, task: Task) -> Tensor | None:
    real = None if columns.uniform else columns.real[:, None, None]
    if task.window.is_full:
        return real
    inside = task.window.visible(*_times(rows, columns, task))
    return inside if real is None else inside & real


def _relative_term(relative: Relative, rows: Layout, columns: Layout, task: Task) -> Tensor:
    queries = rows.pad(relative.queries * task.scale)
    table, index = relative.table.permute(1, 2, 0), _kept(_table_rows, rows, columns, task)
    if is_exporting() and rows is columns:
        # ONNX has no views: each transposed score and each expanded index would be a copy.
        cells = (
            index[0, 0] + table.shape[2] * torch.arange(rows.longest, device=rows.device)[:, None]
        )
        scores = (queries.transpose(1, 2) @ table).flatten(2)
        return scores.index_select(2, cells.flatten()).unflatten(2, cells.shape)
    # One product per head. Broadcasting would copy the table for each item.
    scores = torch.bmm(queries.flatten(0, 1).transpose(0, 1), table)
    scores = scores.unflatten(1, queries.shape[:2]).transpose(0, 1)
    return scores.gather(-1, index.expand(*scores.shape[:2], -1, -1))


def _table_rows(rows: Layout, columns: Layout, task: Task) -> Tensor:
    assert task.relative is not None
    query_times, key_times = _times(rows, columns, task)
    # Only padding reaches past the table.
    return (key_times - query_times + task.relative.zero).clamp(0, task.relative.table.shape[0] - 1)


def _kept(
    build: Callable[[Layout, Layout, Task], T], rows: Layout, columns: Layout, task: Task
) -> T:
    """Build a grid that depends on no weights once for all layers."""
    if torch.compiler.is_compiling():
        return build(rows, columns, task)
    table = None if task.relative is None else (task.relative.zero, len(task.relative.table))
    key = (build.__name__, task.window, task.align_end, table)
    return rows.paired(key, columns, lambda: build(rows, columns, task))


def _append(x: Tensor, extra: Tensor) -> Tensor:
    return torch.cat([x, extra.transpose(0, 1).expand(x.shape[0], -1, -1, -1)], dim=2)


def _widen(pairs: Tensor | None, columns: Layout, keys: Tensor, fill: float) -> Tensor | None:
    """Give a mask or a bias a column for each of the extra keys."""
    if pairs is None:
        return None
    pairs = pairs.expand(-1, -1, -1, columns.longest)
    return F.pad(pairs, (0, keys.shape[2] - columns.longest), value=fill)


def _crop(pairs: Tensor, rows: Layout, columns: Layout) -> Tensor:
    """Bring a mask or a bias to four axes that end with the longest items."""
    pairs = with_four_axes(pairs).to(rows.device)
    for axis, layout in ((2, rows), (3, columns)):
        if pairs.shape[axis] != 1:
            # Negative padding crops. A traced layout may be longer than its padded length.
            change = layout.longest - pairs.shape[axis]
            pairs = (
                F.pad(pairs, (0, change) if axis == 3 else (0, 0, 0, change)) if change else pairs
            )
    if pairs.is_floating_point() and not rows.uniform:
        # Whatever stands in the rows of padded queries would reach the keys' gradients.
        pairs = torch.where(rows.real[:, None, :, None], pairs, 0.0)
    return pairs
