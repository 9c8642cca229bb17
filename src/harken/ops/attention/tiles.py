"""Attention tile by tile, forward and backward: the CPU route, in linear memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core.torch_internals import softmax_backward
from harken.ops.attention.plan import Tile
from harken.ops.dispatch import without_autocast
from harken.ops.dropout import dropout_factors
from harken.ops.linear import has_fast_products, linear
from harken.ops.rounding import round_rows

# From this many frames on, attention gains more from faster products than from fusing them.
LONG_ITEM = 768
_ROWS = 500


class Operands(NamedTuple):
    """The tensors of one attention, each ``[rows, heads, width]``. Seeds have a width of 1."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    relative_queries: Tensor | None
    table: Tensor | None
    query_seeds: Tensor | None
    key_seeds: Tensor | None


class Tiling(NamedTuple):
    """The tiles of one attention and its scalar options."""

    tiles: Sequence[Tile]
    scale: float
    zero: int
    dropout: float


@without_autocast
def forward(x: Operands, tiling: Tiling, *, keep: bool) -> tuple[Tensor, list[Tensor | None]]:
    """Return the output and, if ``keep``, the weights of the short tiles."""
    output = x.values.new_zeros(x.queries.shape[0], *x.values.shape[1:])
    kept = []
    for tile in tiling.tiles:
        weights = _weights(x, tile, tiling)
        kept.append(weights if keep and tile.short else None)
        if tiling.dropout:
            weights = _factors(x, tile, tiling).mul_(weights)
        tile.queries.copy_to(output, torch.bmm(weights, tile.keys.take(x.values)))
    return output, kept


@without_autocast
def forward_fused(x: Operands, tiling: Tiling) -> Tensor:
    """`forward` on PyTorch's kernel, for a task that is `Task.is_plain`."""
    output = x.values.new_zeros(x.queries.shape)
    for rows, columns, _, masks, _ in tiling.tiles:
        parts = rows.take(x.queries), columns.take(x.keys), columns.take(x.values)
        if min(rows.size, columns.size) >= LONG_ITEM and has_fast_products(x.queries):
            _attend_long(*parts, tiling.scale, rows.take(output))
            continue
        # A group's heads stand where the kernel expects items, and its items where heads.
        q, k, v = (t.unflatten(0, (x.queries.shape[1], -1)) if masks else t[None] for t in parts)
        mask = masks[0][1][None].to(q.dtype) if masks else None
        y = F.scaled_dot_product_attention(q, k, v, mask, scale=tiling.scale)
        rows.copy_to(output, y.flatten(0, 1))
    return output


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
    grad: Tensor, x: Operands, tiling: Tiling, kept: Sequence[Tensor | None]
) -> list[Tensor]:
    """Return the gradients of queries, keys, values and, if given, the relative term's two."""
    grads = [t.new_zeros(t.shape) for t in x[:5] if t is not None]
    for tile, weights in zip(tiling.tiles, kept, strict=True):
        rows, columns = tile.queries, tile.keys
        if weights is None:
            weights = _weights(x, tile, tiling)
        grad_output = rows.take_real(grad)
        grad_weights = torch.bmm(grad_output, columns.take(x.values).mT)
        dropped = weights
        if tiling.dropout:
            factors = _factors(x, tile, tiling)
            grad_weights.mul_(factors)
            dropped = factors.mul_(weights)
        columns.add_to(grads[2], torch.bmm(dropped.mT, grad_output))
        grad_scores = softmax_backward(grad_weights, weights)
        rows.copy_to(grads[0], torch.bmm(grad_scores, columns.take(x.keys)))
        columns.add_to(grads[1], torch.bmm(grad_scores.mT, rows.take(x.queries)))
        if x.relative_queries is not None and x.table is not None:
            queries, band = _by_head(x.relative_queries, tile), _band(x.table, tile, tiling)
            grad_term = queries.new_zeros(*queries.shape[:2], band.shape[1])
            _skew(grad_term, tile).copy_(grad_scores)
            rows.copy_to(grads[3], torch.bmm(grad_term, band))
            _band(grads[4], tile, tiling).add_(torch.bmm(grad_term.mT, queries))
    for scored in grads[:2] + grads[3:]:
        scored.mul_(tiling.scale)
    return grads


def _weights(x: Operands, tile: Tile, tiling: Tiling) -> Tensor:
    queries, keys = tile.queries.take(x.queries), tile.keys.take(x.keys).mT
    if x.relative_queries is None or x.table is None:
        scores = queries.new_empty(*queries.shape[:2], keys.shape[2])
        scores.baddbmm_(queries, keys, beta=0, alpha=tiling.scale)
    else:
        term = torch.bmm(_by_head(x.relative_queries, tile), _band(x.table, tile, tiling).mT)
        scale = tiling.scale
        scores = torch.baddbmm(_skew(term, tile), queries, keys, beta=scale, alpha=scale)
    for first, mask in tile.masks:
        by_item = scores.view(x.queries.shape[1], -1, *scores.shape[1:])
        by_item[..., first : first + mask.shape[-1]].add_(mask)
    return torch.softmax(scores, -1, out=scores)


def _factors(x: Operands, tile: Tile, tiling: Tiling) -> Tensor:
    assert x.query_seeds is not None
    assert x.key_seeds is not None
    seeds = tile.queries.take(x.query_seeds).contiguous(), tile.keys.take(x.key_seeds).contiguous()
    return dropout_factors(seeds[0], seeds[1].mT, tiling.dropout).to(x.queries.dtype)


def _by_head(queries: Tensor, tile: Tile) -> Tensor:
    """``[heads, items * queries, width]``, so that all items share one product with the table."""
    return tile.queries.take(queries).view(queries.shape[1], -1, queries.shape[2])


def _band(table: Tensor, tile: Tile, tiling: Tiling) -> Tensor:
    """The table's rows from the last query's first key to the first query's last key."""
    middle = tiling.zero + tile.distance
    return table[middle - tile.queries.size + 1 : middle + tile.keys.size].transpose(0, 1)


def _skew(term: Tensor, tile: Tile) -> Tensor:
    """View scores by distance as scores by key: each query starts one column further left."""
    queries, keys, distances = tile.queries.size, tile.keys.size, term.shape[2]
    shape = (term.numel() // (queries * distances), queries, keys)
    return term.as_strided(shape, (queries * distances, distances - 1, 1), queries - 1)
