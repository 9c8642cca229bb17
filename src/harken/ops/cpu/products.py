"""Products of few rows, the gradients of weights, and the passes around an int8 product."""

from array import array

import torch
from torch import Tensor

from harken.ops.cpu.compiler import Integers, Kernel, inlined
from harken.ops.cpu.functions import CODES, activated, optional
from harken.ops.cpu.matrices import (
    below,
    copy,
    scratch,
    take,
    whole_vectors,
)
from harken.ops.cpu.tiles import (
    COLUMNS,
    multiply,
    multiply_bytes,
    multiply_transposed,
    outer_products,
)
from harken.ops.cpu.vectors import (
    LANES,
    Matrix,
    Vector,
    as_bytes,
    as_words,
    block,
    claim,
    element,
    fma,
    integer_difference,
    largest,
    maximum,
    splat,
    total,
)
from harken.ops.rounding import round_rows

_DEPTH, _WIDTH, _PANEL = 128, 256, 32


@Kernel
def project(
    first: int, end: int, x: Matrix, rows: int, weight: Matrix, bias: Matrix, y: Matrix
) -> None:
    """A job is 16 outputs, so each thread reads its own part of the weight."""
    start, stop = 16 * first, min(16 * end, y.width)
    out = block(y, 0, start, stop - start)
    multiply_transposed(out, x, below(weight, start), rows)
    for row in range(rows if bias.width else 0):
        for column in range(0, out.width, LANES):
            out[row, column] += bias[0, start + column]


@Kernel
def project_back(
    thread: int,
    _: int,
    counter: Integers,
    room: Matrix,
    grad: Matrix,
    rows: int,
    weight: Matrix,
    y: Matrix,
) -> None:
    """``y = grad @ weight``. A job is a panel of the weight's columns."""
    panel, room = take(below(room, thread), _DEPTH, COLUMNS)
    while True:
        column = claim(counter) * COLUMNS
        if column >= y.width:
            break
        width = min(COLUMNS, y.width - column)
        for start in range(0, grad.width, _DEPTH):
            depth = min(_DEPTH, grad.width - start)
            copy(panel, block(weight, start, column, width), depth, 1.0)
            multiply(
                block(y, 0, column, width), block(grad, 0, start, depth), panel, rows, start > 0
            )


@Kernel
def sum_outer_products(
    thread: int,
    _: int,
    counter: Integers,
    room: Matrix,
    left: Matrix,
    right: Matrix,
    rows: int,
    height: int,
    y: Matrix,
) -> None:
    """``y = left.T @ right``. A job is ``height`` rows of ``_WIDTH`` of the result's columns."""
    lefts, room = take(below(room, thread), _DEPTH, height)
    rights, room = take(room, _DEPTH, _WIDTH)
    across = (right.width + _WIDTH - 1) // _WIDTH
    while True:
        job = claim(counter)
        row, column = job // across * height, job % across * _WIDTH
        if row >= left.width:
            break
        own = block(lefts, 0, 0, min(height, left.width - row))
        out = block(y, row, column, min(_WIDTH, right.width - column))
        for start in range(0, rows, _DEPTH):
            depth = min(_DEPTH, rows - start)
            copy(own, block(left, start, row, own.width), depth, 1.0)
            copy(rights, block(right, start, column, out.width), depth, 1.0)
            outer_products(out, own, rights, depth, start > 0)


@inlined
def _round(codes: Matrix, steps: Matrix, x: Matrix, row: int, levels: int) -> None:
    """A row on its own scale, around ``levels + 1``. NaN or infinity makes its step NaN."""
    top, zero = splat(1e-30), splat(0)
    for column in range(0, x.width, LANES):
        value = x[row, column]
        top, zero = maximum(abs(value), top), zero + value * 0
    step = largest(top) / levels
    steps[row, 0], inverse = step + total(zero), 1 / step
    for column in range(0, x.width, LANES):
        codes[row, column] = fma(x[row, column], inverse, levels + 1)


@inlined
def _finished(sums: Vector, step: Vector, bias: Matrix, column: int, code: int) -> Vector:
    return activated(code, fma(sums, step, optional(bias, 0, column, 0)))[0]


@Kernel
def round_to_codes(
    first: int, end: int, x: Matrix, levels: int, codes: Matrix, steps: Matrix
) -> None:
    for row in range(first, end):
        _round(codes, steps, x, row, levels)


@Kernel
def scale_sums(first: int, end: int, y: Matrix, steps: Matrix, bias: Matrix, code: int) -> None:
    for row in range(first, end):
        step = element(steps, row, 0)
        for column in range(0, y.width, LANES):
            y[row, column] = _finished(y[row, column], step, bias, column, code)


@Kernel
def project_bytes(
    thread: int,
    end: int,
    threads: int,
    room: Matrix,
    x: Matrix,
    rows: int,
    weight_bytes: Matrix,
    scale: Matrix,
    bias: Matrix,
    code: int,
    y: Matrix,
) -> None:
    """The whole int8 product. Each thread rounds all rows, and computes some of the columns."""
    weight = as_words(weight_bytes)
    words, room = take(below(room, thread), rows + 1, weight.width)
    steps, room = take(room, rows, 1)
    offsets, room = take(room, 1, _PANEL)
    codes = as_bytes(words, x.width)
    for row in range(rows):
        _round(codes, steps, x, row, 127)
    # The codes of a row of zeros give what the codes' zero adds to each sum.
    for column in range(0, x.width, LANES):
        codes[rows, column] = 128
    share = whole_vectors((y.width + threads - 1) // threads)
    stop = min(end * share, y.width)
    for start in range(thread * share, stop, _PANEL):
        width, panel = min(_PANEL, stop - start), below(weight, start)
        multiply_bytes(block(offsets, 0, 0, width), below(words, rows), panel, 1)
        for top in range(0, rows, _PANEL):
            height = min(_PANEL, rows - top)
            multiply_bytes(block(y, top, start, width), below(words, top), panel, height)
            for row in range(top, top + height):
                for column in range(start, start + width, LANES):
                    sums = integer_difference(y[row, column], offsets[0, column - start])
                    sums *= scale[0, column]
                    y[row, column] = _finished(sums, element(steps, row, 0), bias, column, code)


def few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (rows, depth), outputs = x.shape, weight.shape[0]
    y = x.new_empty((rows, outputs))
    project(-(-outputs // 16), depth * (rows + 3), x, rows, weight, bias, y)
    return y


def few_rows_back(grad: Tensor, weight: Tensor) -> Tensor:
    y, threads = grad.new_empty((grad.shape[0], weight.shape[1])), torch.get_num_threads()
    room = array("q", [0]), scratch(threads, (_DEPTH, COLUMNS))
    project_back(threads, weight.numel(), *room, grad, grad.shape[0], weight, y)
    return y


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    y, threads = left.new_empty((left.shape[1], right.shape[1])), torch.get_num_threads()
    height = min(whole_vectors(-(-left.shape[1] // threads)), _DEPTH)
    room = array("q", [0]), scratch(threads, (_DEPTH, height), (_DEPTH, _WIDTH))
    sum_outer_products(threads, y.numel(), *room, left, right, left.shape[0], height, y)
    return y


def to_codes(x: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """Bytes, with a round number of rows, and what one step of each row's codes is worth."""
    rows, width = x.shape
    codes = x.new_empty((round_rows(rows), width), dtype=torch.uint8)
    steps = x.new_empty((rows, 1), dtype=torch.float32)
    round_to_codes(rows, width, x, levels, codes, steps)
    return codes, steps


def finish(y: Tensor, steps: Tensor, bias: Tensor | None, activation: str) -> None:
    """Undo each row's scale, add the bias and activate, in place."""
    scale_sums(*y.shape, y, steps, bias, CODES[activation])


def in_int8(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, activation: str
) -> Tensor:
    """On a plain, contiguous weight, whose rows are a multiple of four long."""
    rows, (outputs, depth), threads = x.shape[0], weight.shape, torch.get_num_threads()
    y = x.new_empty((rows, outputs))
    room = scratch(threads, (rows + 1, depth // 4), (rows, 1), (1, _PANEL))
    operands = x, rows, weight, scale, bias, CODES[activation], y
    project_bytes(threads, outputs * depth * (rows + 3) // 64, threads, room, *operands)
    return y
