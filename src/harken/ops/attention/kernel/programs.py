"""Triton programs for attention over packed items, in linear memory (after Dao, 2023).

A program takes one block of one head of one item. The relative term of a tile is one product with
a band of the table, skewed by a gather. All tensors are contiguous ``[rows, heads, width]``.
"""

import triton
import triton.language as tl

# Triton compiles again for integers that equal 1 or divide by 16, and these change with each batch.
_VARYING = ["zero", "distances", "left", "right", "chunk", "align_end", "threshold"]


@triton.jit
def _item(spans, heads, align_end):
    """The head, the first rows and lengths of queries and keys, and the first query's time."""
    entry = spans + 4 * (tl.program_id(0) // heads)
    num_queries, num_keys = tl.load(entry + 1).to(tl.int32), tl.load(entry + 3).to(tl.int32)
    shift = (num_keys - num_queries) * align_end
    return (
        tl.program_id(0) % heads,
        tl.load(entry),
        num_queries,
        tl.load(entry + 2),
        num_keys,
        shift,
    )


@triton.jit
def _cells(first, count, places, head, heads, width, WIDTH: tl.constexpr):
    """The offsets of a block of one head, and which of them exist."""
    channels = tl.arange(0, WIDTH)
    offsets = ((first + places.to(tl.int64))[:, None] * heads + head) * width + channels[None, :]
    return offsets, ((places >= 0) & (places < count))[:, None] & (channels < width)[None, :]


@triton.jit
def _load(x, first, count, places, head, heads, width, WIDTH: tl.constexpr):
    offsets, real = _cells(first, count, places, head, heads, width, WIDTH)
    return tl.load(x + offsets, real, other=0)


@triton.jit
def _store(x, block, first, count, places, head, heads, width, WIDTH: tl.constexpr):
    offsets, real = _cells(first, count, places, head, heads, width, WIDTH)
    tl.store(x + offsets, block.to(x.dtype.element_ty), real)


@triton.jit
def _numbers(x, first, count, places, head, heads):
    """One number for each row of a block."""
    return tl.load(x + (first + places) * heads + head, places < count, other=0)


@triton.jit
def _dot(a, b):
    # Three TF32 products give nearly float32's precision, on tensor cores.
    return tl.dot(a.to(b.dtype), b, input_precision="tf32x3")


@triton.jit
def _chunk_start(time, chunk):
    # Division rounds towards zero, and times before the first key are negative.
    return time - (time % chunk + chunk) % chunk


@triton.jit
def _key_range(time, num_keys, left, right, chunk, BLOCK: tl.constexpr):
    """The keys that a block of queries from ``time`` on can see."""
    stop = _chunk_start(time + BLOCK - 1, chunk) + chunk + right
    return tl.maximum(_chunk_start(time, chunk) - left, 0), tl.minimum(stop, num_keys)


@triton.jit
def _band_rows(zero, time, key, BLOCK: tl.constexpr):
    """The table's rows from a tile's last query and first key to its first query and last key."""
    return zero + key - time - (BLOCK - 1) + tl.arange(0, 2 * BLOCK)


@triton.jit
def _scores(
    q, k, relative_q, band, time, key, real_queries, num_keys, scale, left, right, chunk,
    BLOCK: tl.constexpr, RELATIVE: tl.constexpr,
):  # fmt: skip
    steps = tl.arange(0, BLOCK)
    scores = _dot(q, tl.trans(k))
    if RELATIVE:
        skew = steps[None, :] - steps[:, None] + (BLOCK - 1)
        scores += tl.gather(_dot(relative_q, tl.trans(band)), skew, 1)
    keys, starts = (key + steps)[None, :], _chunk_start(time + steps, chunk)[:, None]
    visible = (keys >= starts - left) & (keys < tl.minimum(starts + chunk + right, num_keys))
    return tl.where(visible & real_queries[:, None], scores * scale, float("-inf"))


@triton.jit
def _dropped(x, query_seeds, key_seeds, threshold, gain):
    """The hash of `harken.ops.dropout_masks`. Without dropout, the threshold lets all pass."""
    return tl.where(query_seeds[:, None] * key_seeds[None, :] >= threshold, x * gain, 0.0)


@triton.jit(do_not_specialize=_VARYING)
def forward(
    queries, keys, values, relative_queries, table, query_seeds, key_seeds, spans, output, log_sums,
    heads, width, value_width, zero, distances, left, right, chunk, align_end, threshold, scale,
    gain, BLOCK: tl.constexpr, WIDTH: tl.constexpr, RELATIVE: tl.constexpr,
):  # fmt: skip
    head, first_q, num_q, first_k, num_k, shift = _item(spans, heads, align_end)
    if tl.program_id(1) * BLOCK >= num_q:
        return
    rows, time = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + shift
    q = _load(queries, first_q, num_q, rows, head, heads, width, WIDTH)
    relative_q = (
        _load(relative_queries, first_q, num_q, rows, head, heads, width, WIDTH) if RELATIVE else q
    )
    row_seeds = _numbers(query_seeds, first_q, num_q, rows, head, heads)
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    sums, y = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    start, stop = _key_range(time, num_k, left, right, chunk, BLOCK)
    for key in range(start, stop, BLOCK):
        columns, places = key + tl.arange(0, BLOCK), _band_rows(zero, time, key, BLOCK)
        k = _load(keys, first_k, num_k, columns, head, heads, width, WIDTH)
        band = _load(table, 0, distances, places, head, heads, width, WIDTH) if RELATIVE else k
        scores = _scores(
            q, k, relative_q, band, time, key, rows < num_q, num_k, scale, left, right, chunk,
            BLOCK, RELATIVE,
        )  # fmt: skip
        higher = tl.maximum(peaks, tl.max(scores, 1))
        base = tl.where(higher == float("-inf"), 0.0, higher)
        weights, fade = tl.exp(scores - base[:, None]), tl.exp(peaks - base)
        sums, peaks = sums * fade + tl.sum(weights, 1), higher
        column_seeds = _numbers(key_seeds, first_k, num_k, columns, head, heads)
        v = _load(values, first_k, num_k, columns, head, heads, value_width, WIDTH)
        y = y * fade[:, None] + _dot(_dropped(weights, row_seeds, column_seeds, threshold, gain), v)
    # A query that sees nothing gives zeros.
    peaks, sums = tl.where(sums == 0, 0.0, peaks), tl.where(sums == 0, 1.0, sums)
    _store(output, y / sums[:, None], first_q, num_q, rows, head, heads, value_width, WIDTH)
    tl.store(log_sums + (first_q + rows) * heads + head, peaks + tl.log(sums), rows < num_q)


@triton.jit(do_not_specialize=_VARYING)
def backward_queries(
    queries, keys, values, relative_queries, table, query_seeds, key_seeds, spans, grad, log_sums,
    row_sums, grad_queries, grad_relative_queries, grad_table,
    heads, width, value_width, zero, distances, left, right, chunk, align_end, threshold, scale,
    gain, BLOCK: tl.constexpr, WIDTH: tl.constexpr, RELATIVE: tl.constexpr,
):  # fmt: skip
    """Its first sweep finds the softmax's row sums in float32, and its second uses them.

    Taking them from the rounded output would be cheaper, but spoils training in bfloat16.
    """
    head, first_q, num_q, first_k, num_k, shift = _item(spans, heads, align_end)
    if tl.program_id(1) * BLOCK >= num_q:
        return
    steps = tl.arange(0, BLOCK)
    rows, time = tl.program_id(1) * BLOCK + steps, tl.program_id(1) * BLOCK + shift
    q = _load(queries, first_q, num_q, rows, head, heads, width, WIDTH)
    relative_q = (
        _load(relative_queries, first_q, num_q, rows, head, heads, width, WIDTH) if RELATIVE else q
    )
    dy = _load(grad, first_q, num_q, rows, head, heads, value_width, WIDTH)
    row_seeds = _numbers(query_seeds, first_q, num_q, rows, head, heads)
    logs = _numbers(log_sums, first_q, num_q, rows, head, heads)
    sums, dq = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    relative_dq = tl.zeros([BLOCK, WIDTH], tl.float32)
    start, stop = _key_range(time, num_k, left, right, chunk, BLOCK)
    for sweep in tl.static_range(2):
        for key in range(start, stop, BLOCK):
            columns, places = key + steps, _band_rows(zero, time, key, BLOCK)
            k = _load(keys, first_k, num_k, columns, head, heads, width, WIDTH)
            v = _load(values, first_k, num_k, columns, head, heads, value_width, WIDTH)
            band = _load(table, 0, distances, places, head, heads, width, WIDTH) if RELATIVE else k
            scores = _scores(
                q, k, relative_q, band, time, key, rows < num_q, num_k, scale, left, right, chunk,
                BLOCK, RELATIVE,
            )  # fmt: skip
            weights = tl.exp(scores - logs[:, None])
            column_seeds = _numbers(key_seeds, first_k, num_k, columns, head, heads)
            dweights = _dropped(_dot(dy, tl.trans(v)), row_seeds, column_seeds, threshold, gain)
            if sweep == 0:
                sums += tl.sum(weights * dweights, 1)
            else:
                dscores = weights * (dweights - sums[:, None]) * scale
                dq += _dot(dscores, k)
                if RELATIVE:
                    unskew = tl.arange(0, 2 * BLOCK)[None, :] + steps[:, None] - (BLOCK - 1)
                    inside = (unskew >= 0) & (unskew < BLOCK)
                    dterm = tl.where(inside, tl.gather(dscores, unskew & (BLOCK - 1), 1), 0.0)
                    relative_dq += _dot(dterm, band)
                    offsets, real = _cells(0, distances, places, head, heads, width, WIDTH)
                    dband = _dot(tl.trans(dterm), relative_q)
                    tl.atomic_add(grad_table + offsets, dband, real, sem="relaxed")
    tl.store(row_sums + (first_q + rows) * heads + head, sums, rows < num_q)
    _store(grad_queries, dq, first_q, num_q, rows, head, heads, width, WIDTH)
    if RELATIVE:
        _store(grad_relative_queries, relative_dq, first_q, num_q, rows, head, heads, width, WIDTH)


@triton.jit(do_not_specialize=_VARYING)
def backward_keys(
    queries, keys, values, relative_queries, table, query_seeds, key_seeds, spans, grad, log_sums,
    row_sums, grad_keys, grad_values,
    heads, width, value_width, zero, distances, left, right, chunk, align_end, threshold, scale,
    gain, BLOCK: tl.constexpr, WIDTH: tl.constexpr, RELATIVE: tl.constexpr,
):  # fmt: skip
    head, first_q, num_q, first_k, num_k, shift = _item(spans, heads, align_end)
    key = tl.program_id(1) * BLOCK
    if key >= num_k:
        return
    columns = key + tl.arange(0, BLOCK)
    k = _load(keys, first_k, num_k, columns, head, heads, width, WIDTH)
    v = _load(values, first_k, num_k, columns, head, heads, value_width, WIDTH)
    column_seeds = _numbers(key_seeds, first_k, num_k, columns, head, heads)
    dk, dv = tl.zeros([BLOCK, WIDTH], tl.float32), tl.zeros([BLOCK, WIDTH], tl.float32)
    start = tl.maximum(_chunk_start(key - right, chunk) - shift, 0)
    stop = tl.minimum(_chunk_start(key + BLOCK - 1 + left, chunk) + chunk - shift, num_q)
    for row in range(start, stop, BLOCK):
        rows, places = row + tl.arange(0, BLOCK), _band_rows(zero, row + shift, key, BLOCK)
        q = _load(queries, first_q, num_q, rows, head, heads, width, WIDTH)
        relative_q = (
            _load(relative_queries, first_q, num_q, rows, head, heads, width, WIDTH)
            if RELATIVE
            else q
        )
        band = _load(table, 0, distances, places, head, heads, width, WIDTH) if RELATIVE else k
        scores = _scores(
            q, k, relative_q, band, row + shift, key, rows < num_q, num_k, scale, left, right,
            chunk, BLOCK, RELATIVE,
        )  # fmt: skip
        weights = tl.exp(scores - _numbers(log_sums, first_q, num_q, rows, head, heads)[:, None])
        row_seeds = _numbers(query_seeds, first_q, num_q, rows, head, heads)
        dy = _load(grad, first_q, num_q, rows, head, heads, value_width, WIDTH)
        dv += _dot(tl.trans(_dropped(weights, row_seeds, column_seeds, threshold, gain)), dy)
        dweights = _dropped(_dot(dy, tl.trans(v)), row_seeds, column_seeds, threshold, gain)
        sums = _numbers(row_sums, first_q, num_q, rows, head, heads)
        dk += _dot(tl.trans(weights * (dweights - sums[:, None]) * scale), q)
    _store(grad_keys, dk, first_k, num_k, columns, head, heads, width, WIDTH)
    _store(grad_values, dv, first_k, num_k, columns, head, heads, value_width, WIDTH)
