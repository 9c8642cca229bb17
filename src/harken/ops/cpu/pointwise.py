"""Activation, gating and dropout in one pass, and rotary positions."""

from torch import Tensor

from harken.ops.cpu.compiler import Kernel
from harken.ops.cpu.functions import CODES, activated, gain
from harken.ops.cpu.vectors import LANES, Matrix, block, fma, interleave, swap_pairs
from harken.ops.dropout_masks import Mask
from harken.ops.rounding import empty_with_room


@Kernel
def activate(
    first: int,
    end: int,
    x: Matrix,
    code: int,
    seeds: Matrix,
    threshold: int,
    factor: float,
    y: Matrix,
) -> None:
    """If ``x`` is twice as wide as ``y``, its activated second half gates its first."""
    start = x.width - y.width
    for row in range(first, end):
        for column in range(0, y.width, LANES):
            value, _ = activated(code, x[row, start + column])
            if start:
                value *= x[row, column]
            y[row, column] = value * gain(seeds, row, column, threshold, factor)


@Kernel
def activate_backward(
    first: int,
    end: int,
    x: Matrix,
    code: int,
    seeds: Matrix,
    threshold: int,
    factor: float,
    grad: Matrix,
    grad_x: Matrix,
) -> None:
    start = x.width - grad.width
    grad_content = block(grad_x, 0, 0, start)
    for row in range(first, end):
        for column in range(0, grad.width, LANES):
            value, slope = activated(code, x[row, start + column])
            passed = grad[row, column] * gain(seeds, row, column, threshold, factor)
            if start:
                grad_content[row, column] = passed * value
                passed *= x[row, column]
            grad_x[row, start + column] = passed * slope


@Kernel
def rotate(first: int, end: int, x: Matrix, table: Matrix, sign: float, y: Matrix) -> None:
    """Each head of a row turns by the same angles."""
    for row in range(first, end):
        for column in range(0, table.width, LANES):
            pairs = table[row, column]
            swapped = swap_pairs(pairs)
            cosines, sines = interleave(swapped, pairs), interleave(-pairs, swapped) * sign
            for head in range(0, x.width, table.width):
                value = block(x, row, head, table.width)[0, column]
                turned = fma(value, cosines, swap_pairs(value) * sines)
                block(y, row, head, table.width)[0, column] = turned


def forward(x: Tensor, name: str, gated: bool, mask: Mask, in_place: bool = False) -> Tensor:
    rows, width = x.shape
    y = x if in_place else empty_with_room((rows, width // 2 if gated else width), x.dtype)
    activate(rows, width, x, CODES[name], *mask, y)
    return y


def backward(grad: Tensor, x: Tensor, name: str, mask: Mask) -> Tensor:
    grad_x = empty_with_room(x.shape, x.dtype)
    activate_backward(*x.shape, x, CODES[name], *mask, grad, grad_x)
    return grad_x


def rotated(x: Tensor, table: Tensor, sign: float) -> Tensor:
    """``x`` is ``[rows, heads, width]``, and ``table`` is ``[rows, 1, width]``."""
    y, (rows, heads, width) = empty_with_room(x.shape, x.dtype), x.shape
    rotate(rows, heads * width, x, table, sign, y)
    return y
