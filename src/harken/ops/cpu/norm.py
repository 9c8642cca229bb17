"""A residual sum with dropout, then layer normalisation and an activation, in one pass.

The sum is left out if there is no branch.
"""

import torch
from torch import Tensor

from harken.ops.cpu.compiler import Kernel, inlined
from harken.ops.cpu.functions import CODES, activated, gain, optional
from harken.ops.cpu.matrices import fill
from harken.ops.cpu.vectors import (
    LANES,
    Matrix,
    Vector,
    block,
    first_lanes,
    fma,
    splat,
    sqrt,
    total,
    where,
)
from harken.ops.dropout_masks import Mask
from harken.ops.rounding import empty_with_room

# The rows of a backward job. Each job sums its own part of the weights' gradients.
_ROWS = 64


@inlined
def _moments(x: Matrix, row: int, eps: float, centred: bool) -> tuple[Vector, Vector]:
    """A row's mean, or zero if it is not to be centred, and the inverse of its deviation."""
    mean = squares = splat(0)
    for column in range(0, x.width if centred else 0, LANES):
        mean += x[row, column]
    mean = total(mean) / x.width
    for column in range(0, x.width, LANES):
        offset = where(first_lanes(x.width - column), x[row, column] - mean, 0)
        squares = fma(offset, offset, squares)
    return mean, 1 / sqrt(total(squares) / x.width + eps)


@Kernel
def add_norm(
    first: int,
    end: int,
    x: Matrix,
    branch: Matrix,
    seeds: Matrix,
    threshold: int,
    factor: float,
    weight: Matrix,
    bias: Matrix,
    eps: float,
    centred: bool,
    code: int,
    sums: Matrix,
    y: Matrix,
) -> None:
    for row in range(first, end):
        for column in range(0, branch.width, LANES):
            share = gain(seeds, row, column, threshold, factor)
            sums[row, column] = fma(branch[row, column], share, x[row, column])
        mean, scale = _moments(sums, row, eps, centred)
        for column in range(0, y.width, LANES):
            normed = (sums[row, column] - mean) * scale
            affine = fma(normed, weight[0, column], optional(bias, 0, column, 0))
            y[row, column], _ = activated(code, affine)


@Kernel
def add_norm_backward(
    first: int,
    end: int,
    rows: int,
    sums: Matrix,
    seeds: Matrix,
    threshold: int,
    factor: float,
    weight: Matrix,
    bias: Matrix,
    eps: float,
    centred: bool,
    code: int,
    grad_sums: Matrix,
    grad_y: Matrix,
    grad_x: Matrix,
    grad_branch: Matrix,
    parts: Matrix,
) -> None:
    """A row of ``parts`` holds a job's gradients of weight and bias, and room for one row."""
    width = sums.width
    for job in range(first, end):
        grad_weight, grad_bias = block(parts, job, 0, width), block(parts, job, width, width)
        grad_normed = block(parts, job, 2 * width, width)
        fill(block(parts, job, 0, 2 * width), 1, 0.0)
        for row in range(job * _ROWS, min(job * _ROWS + _ROWS, rows)):
            mean, scale = _moments(sums, row, eps, centred)
            shift = tilt = splat(0)
            for column in range(0, width, LANES):
                normed, gains = (sums[row, column] - mean) * scale, weight[0, column]
                _, slope = activated(code, fma(normed, gains, optional(bias, 0, column, 0)))
                grad = grad_y[row, column] * slope
                grad_weight[0, column] = fma(grad, normed, grad_weight[0, column])
                grad_bias[0, column] += grad
                grad_normed[0, column] = grad = grad * gains
                shift, tilt = shift + grad, fma(grad, normed, tilt)
            shift, tilt = total(shift) / width if centred else splat(0), total(tilt) / width * scale
            for column in range(0, width, LANES):
                grad = grad_normed[0, column] - fma(sums[row, column] - mean, tilt, shift)
                grad_x[row, column] = grad = fma(grad, scale, optional(grad_sums, row, column, 0))
                if grad_branch.width:
                    grad_branch[row, column] = grad * gain(seeds, row, column, threshold, factor)


def forward(
    x: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    mask: Mask,
    eps: float,
    centred: bool,
    activation: str,
) -> tuple[Tensor, Tensor]:
    """The sum, which without a branch is ``x``, and its norm."""
    shape, sums, dtype = x.shape, x, x.dtype
    if branch is not None:
        dtype = dtype if branch.dtype is dtype else torch.float32
        sums = empty_with_room(shape, dtype)
    y = empty_with_room(shape, dtype)
    add_norm(*shape, x, branch, *mask, weight, bias, eps, centred, CODES[activation], sums, y)
    return sums, y


def backward(
    grads: tuple[Tensor | None, Tensor],
    sums: Tensor,
    branch_dtype: torch.dtype | None,
    weight: Tensor,
    bias: Tensor | None,
    mask: Mask,
    eps: float,
    centred: bool,
    activation: str,
) -> tuple[Tensor | None, ...]:
    """The gradients of ``x``, the branch, the weight and the bias."""
    (rows, width), jobs = sums.shape, -(-sums.shape[0] // _ROWS)
    grad_x = empty_with_room(sums.shape, sums.dtype)
    grad_branch = None if branch_dtype is None else empty_with_room(sums.shape, branch_dtype)
    parts = sums.new_empty((jobs, 3 * width), dtype=torch.float32)
    operands = rows, sums, *mask, weight, bias, eps, centred, CODES[activation]
    add_norm_backward(jobs, _ROWS * width, *operands, *grads, grad_x, grad_branch, parts)
    grad_bias = None if bias is None else parts[:, width : 2 * width].sum(0)
    return grad_x, grad_branch, parts[:, :width].sum(0), grad_bias
