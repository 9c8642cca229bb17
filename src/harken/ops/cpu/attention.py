"""Attention in linear memory, forward and backward (Dao et al., 2022).

A job is one head of up to ``PART`` queries of one item. It lays out the keys that those see,
``KEYS`` at a time, and scores ``BLOCK`` queries at a time against them. The order of its sums
depends on its item alone, so an item gets the same bits in any batch and on any number of threads.
"""

import math
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harken.ops.attention.operator import Operands, Problem
from harken.ops.cpu.compiler import Integers, Kernel, inlined
from harken.ops.cpu.matrices import (
    below,
    copy,
    fill,
    pair_columns,
    pair_rows,
    paired,
    scratch,
    take,
    transpose,
    whole_vectors,
)
from harken.ops.cpu.tiles import multiply, multiply_pairs, multiply_transposed, outer_products
from harken.ops.cpu.vectors import (
    HAS_BFLOAT16,
    LANES,
    Matrix,
    as_floats,
    block,
    claim,
    element,
    exp,
    fma,
    kept,
    largest,
    maximum,
    padded,
    scalar,
    splat,
    strided,
    total,
    where,
)
from harken.ops.dropout_masks import dropout_rule
from harken.ops.rounding import empty_with_room

PART, KEYS, BLOCK = 192, 256, 24
# Room on both sides of the scores, for the ends of the relative term's band.
MARGIN = (BLOCK + 15) // 16 * 16
# Up to this many queries read keys and values where they lie.
FEW_QUERIES = 6
_FAR = 1 << 40


class Window(NamedTuple):
    left: int
    right: int
    chunk: int
    keys: int


@inlined
def _seen(window: Window, time: int, rows: int) -> tuple[int, int]:
    """The first key that any of these queries sees, and the key after the last."""
    first, last = time, time + rows - 1
    if window.chunk > 1:
        first, last = first - first % window.chunk, last - last % window.chunk
    return max(first - window.left, 0), min(last + window.chunk + window.right, window.keys)


@inlined
def _head(x: Matrix, row: int, head: int, heads: int) -> Matrix:
    width = x.width // heads
    return block(x, row, head * width, width)


@inlined
def _by_distance(scores: Matrix, rows: int) -> Matrix:
    """View scores by key as scores by distance: each row begins one column further right."""
    return strided(block(scores, 0, 1 - rows, scores.width + rows - 1), scores.stride + 1)


@inlined
def _hide(scores: Matrix, window: Window, time: int, rows: int, key: int) -> None:
    """Set what queries from ``time`` on do not see of keys from ``key`` on to minus infinity."""
    end = whole_vectors(scores.width)
    for row in range(rows):
        first, stop = _seen(window, time + row, 1)
        first, stop = min(first - key, end), max(min(stop - key, scores.width), 0)
        if first > 0:
            fill(block(scores, row, 0, first), 1, -math.inf)
        if stop < end:
            fill(block(scores, row, stop, end - stop), 1, -math.inf)


@inlined
def _weigh(scores: Matrix, sums: Matrix, stats: Matrix, rows: int) -> None:
    """Turn scores into weights under each row's running maximum, and rescale what it has summed."""
    for row in range(rows):
        top = before = stats[row, 0]
        for key in range(0, scores.width, LANES):
            top = maximum(scores[row, key], top)
        stats[row, 0] = top = largest(top)
        decay = exp(before - top)
        stats[row, LANES] = stats[row, LANES] * decay
        for column in range(0, sums.width, LANES):
            sums[row, column] = sums[row, column] * decay
    for row in range(rows):
        top, mass = stats[row, 0], stats[row, LANES]
        for key in range(0, scores.width, LANES):
            scores[row, key] = weights = exp(scores[row, key] - top)
            mass += weights
        stats[row, LANES] = mass


@Kernel
def attend(
    thread: int,
    _: int,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    relative_q: Matrix,
    table: Matrix,
    query_seeds: Matrix,
    key_seeds: Matrix,
    parts: Integers,
    count: int,
    heads: int,
    left: int,
    right: int,
    chunk: int,
    zero: int,
    scale: float,
    threshold: int,
    factor: float,
    counter: Integers,
    room: Matrix,
    key_heads: int,
    few_queries: int,
    rounded: bool,
    mask: Matrix,
    mask_item: int,
    mask_head: int,
    mask_query: int,
    y: Matrix,
    log_sums: Matrix,
) -> None:
    width, value_width = q.width // heads, v.width // key_heads
    queries, room = take(below(room, thread), PART, width)
    relative_queries, room = take(room, PART, width)
    sums, room = take(room, PART, whole_vectors(value_width))
    stats, room = take(room, PART, 2 * LANES)
    keys, room = take(room, width, KEYS)
    values, room = take(room, KEYS, max(width, value_width))
    values = block(values, 0, 0, value_width)
    band, room = take(room, width, KEYS + PART)
    margined, room = take(room, BLOCK, KEYS + 2 * MARGIN)
    while True:
        job = claim(counter)
        if job >= count * heads:
            break
        part, head = 7 * (job // heads), job % heads
        item, start, query, size = parts[part], parts[part + 1], parts[part + 2], parts[part + 3]
        time, first_key = parts[part + 4], parts[part + 5]
        window = Window(left, right, chunk, parts[part + 6])
        copy(queries, _head(q, query, head, heads), size, scale)
        copy(relative_queries, _head(relative_q, query, head, heads), size, scale)
        in_place = size <= few_queries
        pairs = rounded and not in_place
        if pairs:
            pair_columns(queries, size)
        fill(sums, size, 0.0)
        fill(block(stats, 0, 0, LANES), size, -3e38)
        fill(block(stats, 0, LANES, LANES), size, 0.0)
        begin, end = _seen(window, time, size)
        for key in range(begin, end, KEYS):
            laid = min(KEYS, end - key)
            key_rows = _head(k, first_key + key, head * key_heads // heads, key_heads)
            value_rows = _head(v, first_key + key, head * key_heads // heads, key_heads)
            if pairs:
                staged = block(values, 0, 0, width)
                copy(staged, key_rows, laid, 1.0)
                pair_columns(staged, laid)
                transpose(keys, paired(staged), laid)
                copy(values, value_rows, laid, 1.0)
                pair_rows(values, laid)
            elif not in_place:
                transpose(keys, key_rows, laid)
                copy(values, value_rows, laid, 1.0)
            transpose(
                band, _head(table, zero + key - time - size + 1, head, heads), laid + size - 1
            )
            for row in range(0, size, BLOCK):
                rows = min(BLOCK, size - row)
                first, stop = _seen(window, time + row, rows)
                first, stop = max(first - key, 0) // LANES * LANES, min(stop - key, laid)
                if first >= stop:
                    continue
                scores, panel = (
                    block(margined, 0, MARGIN, stop - first),
                    block(keys, 0, first, KEYS),
                )
                if in_place:
                    multiply_transposed(scores, queries, as_floats(below(key_rows, first)), rows)
                elif pairs:
                    multiply_pairs(scores, below(queries, row), panel, rows, False)
                else:
                    multiply(scores, below(queries, row), panel, rows, False)
                if table.width:
                    distances = block(band, 0, first + size - row - rows, KEYS)
                    terms = _by_distance(scores, rows)
                    multiply(terms, below(relative_queries, row), distances, rows, True)
                _hide(scores, window, time + row, rows, key + first)
                weights = padded(scores)
                for r in range(rows if mask.width else 0):
                    place = item * mask_item + head * mask_head + (start + row + r) * mask_query
                    shown = block(mask, 0, place + key + first, scores.width)
                    for j in range(0, scores.width, LANES):
                        weights[r, j] = where(shown[0, j] > 0, weights[r, j], -math.inf)
                _weigh(weights, padded(below(sums, row)), padded(below(stats, row)), rows)
                for r in range(rows if key_seeds.width else 0):
                    seed = element(query_seeds, query + row + r, head)
                    seeds = block(key_seeds, head, first_key + key + first, scores.width)
                    for j in range(0, scores.width, LANES):
                        weights[r, j] = where(kept(seed, seeds[0, j], threshold), weights[r, j], 0)
                if pairs:
                    pair_columns(scores, rows)
                    multiply_pairs(below(sums, row), scores, below(values, first // 2), rows, True)
                else:
                    source = as_floats(value_rows) if in_place else values
                    multiply(below(sums, row), scores, below(source, first), rows, True)
        out = _head(y, query, head, heads)
        for row in range(size):
            mass = maximum(1e-30, total(stats[row, LANES]))
            share = factor / mass
            for column in range(0, value_width, LANES):
                out[row, column] = sums[row, column] * share
            if log_sums.width:
                block(log_sums, query, head, 1)[row, 0] = stats[row, 0] + math.log(scalar(mass))


@Kernel
def attend_backward(
    thread: int,
    _: int,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    relative_q: Matrix,
    table: Matrix,
    query_seeds: Matrix,
    key_seeds: Matrix,
    parts: Integers,
    count: int,
    heads: int,
    left: int,
    right: int,
    chunk: int,
    zero: int,
    scale: float,
    threshold: int,
    factor: float,
    counter: Integers,
    room: Matrix,
    groups: int,
    distances: int,
    y: Matrix,
    log_sums: Matrix,
    grad: Matrix,
    grad_q: Matrix,
    grad_k: Matrix,
    grad_v: Matrix,
    grad_relative_q: Matrix,
    grad_table: Matrix,
) -> None:
    """A job is one head of a group of items, and is alone in adding to its gradients."""
    width, value_width = q.width // heads, v.width // heads
    queries, room = take(below(room, thread), PART, width)
    relative_queries, room = take(room, PART, width)
    grads, room = take(room, PART, value_width)
    means, room = take(room, PART, LANES)
    keys, room = take(room, width, KEYS)
    key_rows, room = take(room, KEYS, width)
    values, room = take(room, value_width, KEYS)
    band, room = take(room, width, KEYS + PART)
    band_rows, room = take(room, KEYS + PART, width)
    margined, room = take(room, BLOCK, KEYS + 2 * MARGIN)
    grad_margined, room = take(room, BLOCK, KEYS + 2 * MARGIN)
    fill(grad_margined, BLOCK, 0.0)
    while True:
        job = claim(counter)
        if job >= groups * heads:
            break
        group, head, rank = job // heads, job % heads, -1
        for part in range(0, 7 * count, 7):
            rank += parts[part + 1] == 0
            if rank % groups != group:
                continue
            query, size = parts[part + 2], parts[part + 3]
            time, first_key = parts[part + 4], parts[part + 5]
            window = Window(left, right, chunk, parts[part + 6])
            copy(queries, _head(q, query, head, heads), size, scale)
            copy(relative_queries, _head(relative_q, query, head, heads), size, scale)
            copy(grads, _head(grad, query, head, heads), size, 1.0)
            out = _head(y, query, head, heads)
            for row in range(size):
                mean = splat(0)
                for column in range(0, value_width, LANES):
                    mean = fma(grads[row, column], out[row, column], mean)
                means[row, 0] = total(mean)
            begin, end = _seen(window, time, size)
            for key in range(begin, end, KEYS):
                laid, nearest = min(KEYS, end - key), zero + key - time - size + 1
                transpose(keys, _head(k, first_key + key, head, heads), laid)
                copy(key_rows, _head(k, first_key + key, head, heads), laid, scale)
                transpose(values, _head(v, first_key + key, head, heads), laid)
                transpose(band, _head(table, nearest, head, heads), laid + size - 1)
                copy(band_rows, _head(table, nearest, head, heads), laid + size - 1, scale)
                for row in range(0, size, BLOCK):
                    rows = min(BLOCK, size - row)
                    first, stop = _seen(window, time + row, rows)
                    first, stop = max(first - key, 0) // LANES * LANES, min(stop - key, laid)
                    if first >= stop:
                        continue
                    scores = block(margined, 0, MARGIN, stop - first)
                    grad_scores = block(grad_margined, 0, MARGIN, stop - first)
                    offset, key_row = first + size - row - rows, first_key + key + first
                    multiply(scores, below(queries, row), block(keys, 0, first, KEYS), rows, False)
                    if table.width:
                        terms, panel = _by_distance(scores, rows), block(band, 0, offset, KEYS)
                        multiply(terms, below(relative_queries, row), panel, rows, True)
                    _hide(scores, window, time + row, rows, key + first)
                    panel = block(values, 0, first, KEYS)
                    multiply(grad_scores, below(grads, row), panel, rows, False)
                    seeds = block(key_seeds, head, key_row, scores.width)
                    for r in range(rows):
                        log_sum, mean = element(log_sums, query + row + r, head), means[row + r, 0]
                        for j in range(0, scores.width, LANES):
                            weights, gain = exp(padded(scores)[r, j] - log_sum), splat(factor)
                            if key_seeds.width:
                                seed = element(query_seeds, query + row + r, head)
                                gain = where(kept(seed, seeds[0, j], threshold), gain, 0)
                            padded(scores)[r, j] = weights * gain
                            slopes = padded(grad_scores)
                            slopes[r, j] = weights * (slopes[r, j] * gain - mean)
                    target = _head(grad_v, key_row, head, heads)
                    outer_products(target, scores, below(grads, row), rows, True)
                    target = _head(grad_k, key_row, head, heads)
                    outer_products(target, grad_scores, below(queries, row), rows, True)
                    target = _head(grad_q, query + row, head, heads)
                    multiply(target, grad_scores, below(key_rows, first), rows, True)
                    if table.width:
                        fill(block(grad_scores, 0, scores.width, MARGIN), rows, 0.0)
                        terms = _by_distance(grad_scores, rows)
                        target = _head(grad_relative_q, query + row, head, heads)
                        multiply(target, terms, below(band_rows, offset), rows, True)
                        target = _head(
                            grad_table, group * distances + nearest + offset, head, heads
                        )
                        outer_products(target, terms, below(relative_queries, row), rows, True)


def forward(x: Operands, problem: Problem, keep: bool) -> tuple[Tensor, Any]:
    """The output and, if ``keep``, the log-sums."""
    (rows, heads, value_width), dtype = (*x.queries.shape[:2], x.values.shape[2]), x.values.dtype
    y = empty_with_room((rows, heads, value_width), dtype)
    log_sums = y.new_empty((rows, heads), dtype=torch.float32) if keep else None
    width = max(x.queries.shape[2], value_width)
    shapes = [(PART, width)] * 3 + [(PART, 2 * LANES), (width, KEYS), (KEYS, width)]
    shapes += [(width, KEYS + PART), (BLOCK, KEYS + 2 * MARGIN)]
    # The backward pass computes in float32, and needs log-sums that match.
    rounded = HAS_BFLOAT16 and (problem.rounded or dtype is torch.bfloat16) and not keep
    # Products read only float32 where it lies, and values only in whole vectors.
    readable = dtype is torch.float32 and value_width % LANES == 0
    attend(
        *_arguments(x, problem, shapes),
        x.keys.shape[1],
        FEW_QUERIES * readable,
        rounded,
        *_mask(problem, heads),
        y,
        log_sums,
    )
    return y, log_sums


def backward(
    grad: Tensor, x: Operands, problem: Problem, y: Tensor, log_sums: Tensor
) -> list[Tensor]:
    """The gradients of queries, keys, values and, if given, the relative term's two."""
    (_, heads, width), threads = x.queries.shape, torch.get_num_threads()
    width = max(width, x.values.shape[2])
    shapes = [(PART, width)] * 3 + [(PART, LANES), (KEYS, width), (KEYS + PART, width)]
    shapes += [(width, KEYS), (BLOCK, KEYS + 2 * MARGIN)] * 2 + [(width, KEYS + PART)]
    groups = min(threads // math.gcd(threads, heads), problem.rows.batch_size) or 1
    grads = [log_sums.new_zeros(t.shape) for t in x[:4] if t is not None]
    targets: list[Tensor | None] = [*grads]
    if x.table is None:
        targets += [None, None]
    else:
        tables = log_sums.new_zeros(groups, *x.table.shape)
        targets.append(tables.flatten(0, 1))
    sizes = groups, 0 if x.table is None else x.table.shape[0]
    attend_backward(*_arguments(x, problem, shapes), *sizes, y, log_sums, grad, *targets)
    if x.table is not None:
        grads.append(tables[0] if groups == 1 else tables.sum(0))
    return [t.to(y.dtype) for t in grads]


def _arguments(x: Operands, problem: Problem, shapes: list[tuple[int, int]]) -> tuple[object, ...]:
    """The threads, their work, and the arguments that both kernels begin with."""
    rows, columns, window = problem[:3]
    key = "parts", columns.sizes, columns.pitch, problem.align_end
    parts = rows.cached(key, lambda: _parts(problem))
    heads, count = x.queries.shape[1], len(parts) // 7
    threads = min(torch.get_num_threads(), count * heads) or 1
    seeds: Any = None, None
    if x.query_seeds is not None and x.key_seeds is not None:
        seeds = x.query_seeds, x.key_seeds.flatten(1).T
    left, right = (_FAR if n is None else min(n, _FAR) for n in (window.left, window.right))
    sizes = count, heads, left, right, min(window.chunk, _FAR), problem.zero
    numbers = float(problem.scale), *dropout_rule(problem.dropout)
    work = x.queries.numel() * columns.longest // 4 + x.keys.numel()
    memory = array("q", [0]), scratch(threads, *shapes)
    return threads, work, *x[:5], *seeds, parts, *sizes, *numbers, *memory


def _parts(problem: Problem) -> array[int]:
    """Seven numbers for each part, the largest items first.

    They are its item, its place in that, its first row, its queries, the time of the first, and the
    item's first row and number of keys.
    """
    rows, columns = problem[:2]
    items, row, key = [], 0, 0
    for item, (queries, keys) in enumerate(zip(rows.sizes, columns.sizes, strict=True)):
        items.append((queries * keys, item, row, queries, key, keys))
        row, key = row + queries, key + (keys if columns.pitch is None else columns.pitch)
    parts = array("q")
    for _, item, row, queries, key, keys in sorted(items, reverse=True):
        time = keys - queries if problem.align_end else 0
        for start in range(0, queries, PART):
            size = min(PART, queries - start)
            parts.extend((item, start, row + start, size, time + start, key, keys))
    return parts


def _mask(problem: Problem, heads: int) -> tuple[Any, ...]:
    """The mask as one row, and the distances in it to the next item, head and query."""
    if (mask := problem.mask) is None:
        return None, 0, 0, 0
    keys = max(problem.columns.longest, mask.shape[3])
    flat = mask.expand(-1, -1, -1, keys).flatten().contiguous().view(torch.uint8)
    queries = max(problem.rows.longest, mask.shape[2])
    grid = flat.view(*mask.shape[:3], keys).expand(problem.rows.batch_size, heads, queries, keys)
    return flat, *grid.stride()[:3]
