"""Products of few rows, and the passes before and after an int8 product."""

import torch
from torch import Tensor

from harken.ops.cpu.compiler import Kernel
from harken.ops.cpu.functions import CODES, activated, optional
from harken.ops.cpu.matrices import below, multiply_transposed
from harken.ops.cpu.vectors import (
    LANES,
    Matrix,
    block,
    element,
    fma,
    largest,
    maximum,
    splat,
    total,
)
from harken.ops.rounding import round_rows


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
def round_to_codes(
    first: int, end: int, x: Matrix, levels: int, codes: Matrix, steps: Matrix
) -> None:
    """Each row on its own scale, around ``levels + 1``. NaN or infinity makes its step NaN."""
    for row in range(first, end):
        top, zero = splat(1e-30), splat(0)
        for column in range(0, x.width, LANES):
            top, zero = maximum(abs(x[row, column]), top), fma(x[row, column], 0, zero)
        step = largest(top) / levels
        steps[row, 0], inverse = step + total(zero), 1 / step
        for column in range(0, x.width, LANES):
            codes[row, column] = fma(x[row, column], inverse, levels + 1)


@Kernel
def scale_sums(first: int, end: int, y: Matrix, steps: Matrix, bias: Matrix, code: int) -> None:
    for row in range(first, end):
        step = element(steps, row, 0)
        for column in range(0, y.width, LANES):
            y[row, column], _ = activated(
                code, fma(y[row, column], step, optional(bias, 0, column, 0))
            )


def few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (rows, depth), outputs = x.shape, weight.shape[0]
    y = x.new_empty((rows, outputs))
    project(-(-outputs // 16), depth * (rows + 3), x, rows, weight, bias, y)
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
