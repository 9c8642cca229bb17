"""Attention on padded grids, one for each length group: any device, any task, and export."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.attention import SDPBackend, sdpa_kernel

from harken.core.devices import to_device
from harken.core.groups import Grids, length_groups
from harken.core.layout import Layout
from harken.core.masks import with_four_axes
from harken.core.packed import Packed
from harken.core.settings import Shared
from harken.core.torch_internals import is_exporting, is_transformed
from harken.ops.attention.routes import chosen_route
from harken.ops.attention.task import Task
from harken.ops.dispatch import at_least_float32, needs_gradient, no_autocast
from harken.ops.pointwise import dropout
from harken.ops.softmax import masked_softmax

# A GPU's products and biases need sizes that are multiples of this, or run slower or are copied.
_ALIGNMENT = 8

# Not cuDNN, which plans anew for each shape, and has NaN gradients at some masked lengths.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_without_cudnn = Shared(lambda: sdpa_kernel(_KERNELS))


class _Group(NamedTuple):
    """``[items, heads, length, width]`` tensors, and their items' indices, or None for all."""

    rows: Layout
    columns: Layout
    items: Tensor | None
    q: Tensor
    k: Tensor
    v: Tensor
    relative_q: Tensor | None = None


def supports(queries: Packed, keys: Packed, values: Packed, task: Task) -> bool:
    return True


def run(queries: Packed, keys: Packed, values: Packed, task: Task) -> Tensor:
    rows, columns = queries.layout, keys.layout
    x = [queries.values, keys.values, values.values]
    x += [] if task.relative is None else [task.relative.queries * task.scale]
    if (grids := _grids(rows, columns, task)) is None:
        layouts = rows, columns, columns, rows
        padded = (layout.pad(t).transpose(1, 2) for layout, t in zip(layouts, x, strict=False))
        groups = [_Group(rows, columns, None, *padded)]
    else:
        sides = (side.pad(t) for side, t in zip((*grids, *grids[::-1]), x, strict=False))
        heads = ([grid.transpose(1, 2) for grid in side] for side in sides)
        groups = list(
            map(_Group, grids[0].layouts, grids[1].layouts, grids[0].items, *heads, strict=False)
        )
    if task.observe is None:
        outputs = [_attend(group, task) for group in groups]
    else:
        weights = _observed(
            [_weights(g, task, *_pairs(g, task)) for g in groups], groups, rows, columns, task
        )
        outputs = [_weighted(w, group, task) for w, group in zip(weights, groups, strict=True)]
    outputs = [y.transpose(1, 2) for y in outputs]
    return rows.unpad(outputs[0]) if grids is None else grids[0].unpad(outputs)


def _grids(rows: Layout, columns: Layout, task: Task) -> tuple[Grids, Grids] | None:
    """None if the batch is one grid of its own length, as keys that a state has laid out are."""
    if (
        is_compiling()
        or columns.pitch is not None
        or (rows.uniform and columns.uniform and task.is_plain)
    ):
        return None
    if not (rows.total and columns.total):
        return None
    members = length_groups(rows, columns, slack=1.15, overhead=1 << 15)
    multiple = 1 if rows.device.type == "cpu" else _ALIGNMENT
    if members is None and multiple == 1:
        return None
    groups = members or (tuple(range(rows.batch_size)),)

    def grids(layout: Layout) -> Grids:
        return layout.cached(("grids", groups), lambda: Grids(layout, groups, multiple))

    return grids(rows), grids(columns)


def _attend(group: _Group, task: Task) -> Tensor:
    visible, bias = _pairs(group, task)
    q = group.q
    if not _suits_fused(group, bias, task):
        return _weighted(_weights(group, task, visible, bias), group, task)
    if bias is not None:
        bias = bias.to(q.dtype)
        visible = bias if visible is None else torch.where(visible, bias, -math.inf)
    k, v = _with_extra(group.k, task, 0), _with_extra(group.v, task, 1)
    kernels = sdpa_kernel(_KERNELS) if q.is_cuda and is_compiling() else _without_cudnn
    with kernels if q.is_cuda else nullcontext():
        return F.scaled_dot_product_attention(q, k, v, visible, task.dropout, scale=task.scale)


def _suits_fused(group: _Group, bias: Tensor | None, task: Task) -> bool:
    q = group.q
    # Runtimes disagree on a row with no visible key, so an exported graph spells that case out.
    if is_exporting():
        return False
    # The kernels would round the bias to the queries' type, and lack rules for torch.func.
    if is_transformed() or (task.bias is not None and task.bias.dtype.itemsize > q.dtype.itemsize):
        return False
    if not q.is_cpu:
        return True
    # On the CPU they are slow with these, and have no second derivative.
    exact = chosen_route() == "grid" or q.dtype == torch.float64
    twice = exact and needs_gradient(q, group.k, group.v)
    return not (task.dropout or twice or (bias is not None and bias.requires_grad))


def _pairs(group: _Group, task: Task) -> tuple[Tensor | None, Tensor | None]:
    """What is visible and what is added, each broadcasting to ``[items, heads, queries, keys]``."""
    rows, columns, window = group.rows, group.columns, task.window
    visible = None if columns.uniform else columns.real[:, None, None]
    if not window.is_full:
        key = "visible", window, task.align_end
        inside = rows.paired(key, columns, lambda: window.visible(*_times(rows, columns, task)))
        visible = inside if visible is None else inside & visible
    if task.mask is not None:
        mask = _crop(task.mask, group)
        visible = mask if visible is None else visible & mask
    bias = None if task.bias is None else _crop(task.bias, group)
    if bias is not None and not rows.uniform:
        # Whatever stands in the rows of padded queries would reach the keys' gradients.
        bias = torch.where(rows.real[:, None, :, None], bias, 0.0)
    if task.relative is not None:
        bias = _relative_term(group, task) if bias is None else bias + _relative_term(group, task)
    if task.extra is None:
        return visible, bias

    def widened(pairs: Tensor | None, fill: float) -> Tensor | None:
        if pairs is None:
            return None
        return F.pad(pairs.expand(-1, -1, -1, columns.longest), (0, task.extra_keys), value=fill)

    return widened(visible, True), widened(bias, 0.0)


def _weights(group: _Group, task: Task, visible: Tensor | None, bias: Tensor | None) -> Tensor:
    dtype = at_least_float32(group.q.dtype)
    with no_autocast(group.q.device):
        scores = (group.q.to(dtype) * task.scale) @ _with_extra(group.k, task, 0).to(dtype).mT
    if bias is not None:
        scores = scores + bias.to(dtype)
    if task.bias is not None:
        visible = scores != -math.inf if visible is None else visible & (scores != -math.inf)
    if task.observe:
        real = group.rows.real[:, None, :, None]
        visible = real if visible is None else visible & real
    return masked_softmax(scores, visible)


def _weighted(weights: Tensor, group: _Group, task: Task) -> Tensor:
    v = _with_extra(group.v, task, 1)
    with no_autocast(v.device):
        return (dropout(weights, task.dropout) @ v.to(weights.dtype)).to(v.dtype)


def _observed(
    weights: list[Tensor], groups: Sequence[_Group], rows: Layout, columns: Layout, task: Task
) -> list[Tensor]:
    """Show the whole batch's weights, and go on with parts of those, which so get gradients."""
    assert task.observe is not None

    def resized(x: Tensor, queries: int, keys: int) -> Tensor:
        ordinary, extra = x.split([x.shape[3] - task.extra_keys, task.extra_keys], 3)
        both = torch.cat([F.pad(ordinary, (0, keys - ordinary.shape[3])), extra], 3)
        return F.pad(both, (0, 0, 0, queries - x.shape[2]))

    indices = [group.items for group in groups if group.items is not None]
    if not indices:
        task.observe(weights[0])
        return weights
    whole = torch.cat([resized(x, rows.longest, columns.longest) for x in weights])
    task.observe(whole := whole[torch.cat(indices).argsort()])
    return [resized(whole[g.items], g.rows.longest, g.columns.longest) for g in groups]


def _times(rows: Layout, columns: Layout, task: Task) -> tuple[Tensor, Tensor]:
    """The times of queries and of keys, which broadcast to ``[items, 1, queries, keys]``."""
    queries = torch.arange(rows.longest, device=rows.device)[None, None, :, None]
    if task.align_end and rows is not columns:
        queries = queries + (columns.lengths - rows.lengths)[:, None, None, None]
    return queries, torch.arange(columns.longest, device=rows.device)


def _relative_term(group: _Group, task: Task) -> Tensor:
    assert task.relative is not None
    assert group.relative_q is not None
    rows, columns, (_, table, zero), queries = (
        group.rows,
        group.columns,
        task.relative,
        group.relative_q,
    )
    if group.items is not None and task.distances is None:
        past, future = (columns, rows) if task.align_end else (rows, columns)
        table = table[max(zero - past.longest + 1, 0) : zero + future.longest]
        zero = min(zero, past.longest - 1) if past.longest else 0
        table = table if table.is_cpu else F.pad(table, (0, 0, 0, 0, 0, -len(table) % _ALIGNMENT))

    def table_rows() -> Tensor:
        query_times, key_times = _times(rows, columns, task)
        # Only padding reaches past the table.
        return (key_times - query_times + zero).clamp(0, table.shape[0] - 1)

    if task.distances is None:
        index = rows.paired(("table", task.align_end, zero, table.shape[0]), columns, table_rows)
    else:
        index = _crop(task.distances, group) + zero
    if is_exporting() and rows is columns:
        # ONNX has no views: each transposed score and each expanded index would be a copy.
        firsts = table.shape[0] * torch.arange(rows.longest, device=rows.device)
        cells = index[0, 0] + firsts[:, None]
        scores = (queries @ table.permute(1, 2, 0)).flatten(2)
        return scores.index_select(2, cells.flatten()).unflatten(2, cells.shape)
    # One product per head. Broadcasting would copy the table for each item.
    scores = torch.bmm(queries.transpose(0, 1).flatten(1, 2), table.permute(1, 2, 0))
    scores = scores.unflatten(1, (queries.shape[0], queries.shape[2])).transpose(0, 1)
    return scores.gather(-1, index.expand(*scores.shape[:3], columns.longest))


def _with_extra(x: Tensor, task: Task, side: int) -> Tensor:
    """Keys (side 0) or values (side 1), and then the extra ones."""
    if task.extra is None:
        return x
    return torch.cat([x, task.extra[side].transpose(0, 1).expand(x.shape[0], -1, -1, -1)], dim=2)


def _crop(pairs: Tensor, group: _Group) -> Tensor:
    """Bring a mask or a bias to four axes that hold the group's items and end with its longest."""
    pairs = with_four_axes(pairs)
    for axis, layout in ((2, group.rows), (3, group.columns)):
        # Negative padding crops. A traced or rounded layout may be longer than the padded length.
        if pairs.shape[axis] != 1 and (change := layout.longest - pairs.shape[axis]):
            pairs = F.pad(pairs, (0, change) if axis == 3 else (0, 0, 0, change))
    pairs = to_device(pairs, group.q.device)
    return pairs if group.items is None or len(pairs) == 1 else pairs.index_select(0, group.items)
