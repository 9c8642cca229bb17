"""Attention tile by tile, forward and backward: the CPU's back end, in linear memory."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core.packed import Packed
from harken.core.torch_internals import softmax_backward
from harken.ops.attention.operator import (
    PASSES,
    Operands,
    Passes,
    Problem,
    empty_results,
    run_passes,
)
from harken.ops.attention.plan import Tile, plan_tiles
from harken.ops.attention.routes import chosen_route
from harken.ops.attention.task import Task
from harken.ops.dispatch import at_least_float32, is_plain_cpu, needs_gradient, without_autocast
from harken.ops.dropout import dropout_factors
from harken.ops.linear import has_fast_products, linear
from harken.ops.rounding import round_rows

# A grid of up to this many pairs costs less to compute than to cut into tiles.
_SMALL_GRID_PAIRS = 1 << 14
# From this many frames on, attention gains more from faster products than from fusing them.
_LONG_ITEM = 768
_ROWS = 500


def supports(queries: Packed, keys: Packed, values: Packed, task: Task) -> bool:
    """Unless the tiles are forced, they leave to the grid what that does faster."""
    x, rows, columns = (queries.values, keys.values, values.values), queries.layout, keys.layout
    if not x[0].is_cpu or task.needs_grid:
        return False
    if torch.compiler.is_compiling():
        return True
    if chosen_route() != "tiles":
        # The grid of a step's keys is a view, so all of its items are one product.
        items = 1 if rows.streaming and (columns.uniform or columns.pitch) else rows.batch_size
        if items * rows.longest * columns.longest <= _SMALL_GRID_PAIRS:
            return False
        # With no padding and nothing to add, the grid is one call of PyTorch's fused kernel.
        fused = (
            rows.uniform and columns.uniform and task.is_plain and x[1].shape[2] == x[2].shape[2]
        )
        if fused and (rows.longest < _LONG_ITEM or needs_gradient(*x)):
            return False
    return is_plain_cpu(*x, watched=True)


def run(queries: Packed, keys: Packed, values: Packed, task: Task) -> Tensor:
    return run_passes("tiles", at_least_float32(queries.values.dtype), queries, keys, values, task)


def _tiles(problem: Problem, *, whole_items: bool = False) -> list[Tile]:
    rows, columns, window, align_end = problem[:4]
    key = columns.sizes, window, align_end, whole_items, columns.pitch
    return rows.cached(("tiles", *key), lambda: plan_tiles(rows.sizes, *key))


@without_autocast
def forward(
    x: Operands, problem: Problem, keep: bool
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """If ``keep``, it also returns the weights of the short tiles."""
    output, unused = empty_results(*x)
    output.zero_()
    kept: list[Tensor | None] = []
    plain = problem.window.is_full and x.table is None and not problem.dropout
    if plain and not keep and x.keys.shape[2] == x.values.shape[2]:
        _forward_fused(x, problem, output)
        return output, unused, kept
    for tile in _tiles(problem):
        weights = _weights(x, tile, problem)
        kept.append(weights if keep and tile.short else None)
        if problem.dropout:
            weights = _factors(x, tile, problem).mul_(weights)
        tile.queries.copy_to(output, torch.bmm(weights, tile.keys.take(x.values)))
    return output, unused, kept


def _forward_fused(x: Operands, problem: Problem, output: Tensor) -> None:
    """`forward` on PyTorch's kernel, for a task that is `Task.is_plain`."""
    for rows, columns, _, masks, _ in _tiles(problem, whole_items=True):
        parts = rows.take(x.queries), columns.take(x.keys), columns.take(x.values)
        if min(rows.size, columns.size) >= _LONG_ITEM and has_fast_products(x.queries):
            _attend_long(*parts, problem.scale, rows.take(output))
            continue
        # A group's heads stand where the kernel expects items, and its items where heads.
        q, k, v = (t.unflatten(0, (x.queries.shape[1], -1)) if masks else t[None] for t in parts)
        mask = masks[0][1][None].to(q.dtype) if masks else None
        y = F.scaled_dot_product_attention(q, k, v, mask, scale=problem.scale)
        rows.copy_to(output, y.flatten(0, 1))


def _attend_long(q: Tensor, k: Tensor, v: Tensor, scale: float, output: Tensor) -> None:
    """Head by head on `linear`, whose products may be far faster than those of the fused kernel."""
    size = k.shape[1]
    hidden = F.pad(k.new_zeros(size), (0, round_rows(size) - size), value=-math.inf)
    keys, values = k.new_zeros(2, len(hidden), k.shape[2])
    for head in range(len(q)):
        torch.mul(k[head], scale, out=keys[:size])
        values[:size] = v[head]
        for block, target in zip(q[head].split(_ROWS), output[head].split(_ROWS), strict=True):
            scores = linear(block, keys, hidden)
            target.copy_(linear(torch.softmax(scores, -1, out=scores), values.T))


@without_autocast
def backward(
    grad: Tensor, x: Operands, problem: Problem, unused: Tensor, kept: Sequence[Tensor | None]
) -> list[Tensor]:
    """Return the gradients of queries, keys, values and, if given, the relative term's two."""
    grads = [t.new_zeros(t.shape) for t in x[:5] if t is not None]
    for tile, weights in zip_longest(_tiles(problem), kept):
        rows, columns = tile.queries, tile.keys
        if weights is None:
            weights = _weights(x, tile, problem)
        grad_output = rows.take_real(grad)
        grad_weights = torch.bmm(grad_output, columns.take(x.values).mT)
        dropped = weights
        if problem.dropout:
            factors = _factors(x, tile, problem)
            grad_weights.mul_(factors)
            dropped = factors.mul_(weights)
        columns.add_to(grads[2], torch.bmm(dropped.mT, grad_output))
        grad_scores = softmax_backward(grad_weights, weights)
        rows.copy_to(grads[0], torch.bmm(grad_scores, columns.take(x.keys)))
        columns.add_to(grads[1], torch.bmm(grad_scores.mT, rows.take(x.queries)))
        if x.relative_queries is not None and x.table is not None:
            queries, band = _by_head(x.relative_queries, tile), _band(x.table, tile, problem)
            grad_term = queries.new_zeros(*queries.shape[:2], band.shape[1])
            _skew(grad_term, tile).copy_(grad_scores)
            rows.copy_to(grads[3], torch.bmm(grad_term, band))
            _band(grads[4], tile, problem).add_(torch.bmm(grad_term.mT, queries))
    for scored in grads[:2] + grads[3:]:
        scored.mul_(problem.scale)
    return grads


def _weights(x: Operands, tile: Tile, problem: Problem) -> Tensor:
    queries, keys = tile.queries.take(x.queries), tile.keys.take(x.keys).mT
    if x.relative_queries is None or x.table is None:
        scores = queries.new_empty(*queries.shape[:2], keys.shape[2])
        scores.baddbmm_(queries, keys, beta=0, alpha=problem.scale)
    else:
        term = torch.bmm(_by_head(x.relative_queries, tile), _band(x.table, tile, problem).mT)
        scale = problem.scale
        scores = torch.baddbmm(_skew(term, tile), queries, keys, beta=scale, alpha=scale)
    for first, mask in tile.masks:
        by_item = scores.view(x.queries.shape[1], -1, *scores.shape[1:])
        by_item[..., first : first + mask.shape[-1]].add_(mask)
    return torch.softmax(scores, -1, out=scores)


def _factors(x: Operands, tile: Tile, problem: Problem) -> Tensor:
    assert x.query_seeds is not None
    assert x.key_seeds is not None
    seeds = tile.queries.take(x.query_seeds).contiguous(), tile.keys.take(x.key_seeds).contiguous()
    return dropout_factors(seeds[0], seeds[1].mT, problem.dropout).to(x.queries.dtype)


def _by_head(queries: Tensor, tile: Tile) -> Tensor:
    """``[heads, items * queries, width]``, so that all items share one product with the table."""
    return tile.queries.take(queries).view(queries.shape[1], -1, queries.shape[2])


def _band(table: Tensor, tile: Tile, problem: Problem) -> Tensor:
    """The table's rows from the last query's first key to the first query's last key."""
    middle = problem.zero + tile.distance
    return table[middle - tile.queries.size + 1 : middle + tile.keys.size].transpose(0, 1)


def _skew(term: Tensor, tile: Tile) -> Tensor:
    """View scores by distance as scores by key: each query starts one column further left."""
    queries, keys, distances = tile.queries.size, tile.keys.size, term.shape[2]
    shape = (term.numel() // (queries * distances), queries, keys)
    return term.as_strided(shape, (queries * distances, distances - 1, 1), queries - 1)


PASSES["tiles"] = Passes(forward, backward)
