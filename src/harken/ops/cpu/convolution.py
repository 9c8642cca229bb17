"""Depthwise convolution over packed items."""

from typing import NamedTuple

import torch
from numba.core import cgutils
from torch import Tensor

from harken.ops.cpu.compiler import Integers, Kernel, inlined
from harken.ops.cpu.matrices import below, transpose
from harken.ops.cpu.vectors import (
    FLOATS,
    INDEX,
    LANES,
    Builder,
    Matrix,
    Value,
    block,
    floats,
    fma,
    padded,
    primitive,
    splat,
    strided,
)
from harken.ops.rounding import empty_with_room

# The channels of a job. Its four vectors keep as many sums in flight.
_CHANNELS = 4 * LANES
_ROWS = 128
MOST_TAPS = 256


class Reach(NamedTuple):
    """The taps before the present frame, their spacing, the window's edge, and the padding."""

    past: int
    dilation: int
    right: int
    chunk: int
    reflect: bool


@primitive(floats)
def _on_stack(b: Builder) -> Value:
    """Room for the taps of a job's channels."""
    room = cgutils.alloca_once(b, FLOATS, MOST_TAPS * _CHANNELS // LANES)
    return cgutils.pack_struct(b, [b.bitcast(room, cgutils.voidptr_t), INDEX(0), INDEX(0)])


@inlined
def _taps(reach: Reach, taps: int, time: int, length: int) -> tuple[int, int]:
    """The first tap of a frame that reads anything, and the tap after the last."""
    if reach.reflect:
        return 0, taps
    before = time
    after = min(time - time % reach.chunk + reach.chunk + reach.right, length) - time - 1
    if reach.dilation > 1:
        before, after = before // reach.dilation, after // reach.dilation
    return max(reach.past - before, 0), min(reach.past + after + 1, taps)


@inlined
def _reflected(time: int, length: int) -> int:
    if 0 <= time < length:
        return time
    period = max(2 * length - 2, 1)
    return min(abs(time) % period, period - abs(time) % period)


@Kernel
def convolve(
    first: int,
    end: int,
    x: Matrix,
    weight: Matrix,
    bounds: Integers,
    past: int,
    dilation: int,
    right: int,
    chunk: int,
    reflect: bool,
    bias: Matrix,
    y: Matrix,
) -> None:
    reach, item, room = Reach(past, dilation, right, chunk, reflect), 0, _on_stack()
    c1, c2, c3 = LANES, 2 * LANES, 3 * LANES
    for top in range(first, end, _ROWS):
        while bounds[item + 1] <= top:
            item += 1
        for column in range(0, x.width, _CHANNELS):
            width, own = min(_CHANNELS, x.width - column), item
            frames, out = block(x, 0, column, width), block(y, 0, column, width)
            kernel, biases = (
                strided(block(room, 0, 0, width), _CHANNELS),
                block(bias, 0, column, width),
            )
            transpose(kernel, below(weight, column), width)
            taps = padded(kernel)
            for row in range(top, min(top + _ROWS, end)):
                while bounds[own + 1] <= row:
                    own += 1
                start, length = bounds[own], bounds[own + 1] - bounds[own]
                y0 = y1 = y2 = y3 = splat(0)
                if bias.width:
                    y0, y1, y2, y3 = biases[0, 0], biases[0, c1], biases[0, c2], biases[0, c3]
                for tap in range(*_taps(reach, weight.width, row - start, length)):
                    source = start + _reflected(row - start + (tap - past) * dilation, length)
                    y0 = fma(frames[source, 0], taps[tap, 0], y0)
                    y1 = fma(frames[source, c1], taps[tap, c1], y1)
                    y2 = fma(frames[source, c2], taps[tap, c2], y2)
                    y3 = fma(frames[source, c3], taps[tap, c3], y3)
                out[row, 0], out[row, c1], out[row, c2], out[row, c3] = y0, y1, y2, y3


@Kernel
def convolve_backward(
    first: int,
    end: int,
    x: Matrix,
    weight: Matrix,
    taps: int,
    bounds: Integers,
    past: int,
    dilation: int,
    right: int,
    chunk: int,
    reflect: bool,
    items: int,
    grad: Matrix,
    grad_x: Matrix,
    grad_weight: Matrix,
) -> None:
    """A job is a vector of channels, and is alone in adding to their gradients."""
    reach = Reach(past, dilation, right, chunk, reflect)
    for item in range(items):
        start, length = bounds[item], bounds[item + 1] - bounds[item]
        for column in range(first * LANES, end * LANES, LANES):
            for row in range(start, start + length):
                passed = grad[row, column]
                for tap in range(*_taps(reach, taps, row - start, length)):
                    source = start + _reflected(row - start + (tap - past) * dilation, length)
                    grad_x[source, column] = fma(
                        passed, weight[tap, column], grad_x[source, column]
                    )
                    grad_weight[tap, column] = fma(
                        passed, x[source, column], grad_weight[tap, column]
                    )


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, bounds: Integers, reach: Reach
) -> Tensor:
    """``bounds`` has each item's first row, and then the number of rows."""
    (rows, channels), taps = x.shape, weight.shape[2]
    y = empty_with_room(x.shape, x.dtype)
    convolve(rows, channels * taps // 4, x, weight, bounds, *reach, bias, y)
    return y


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, bounds: Integers, reach: Reach
) -> tuple[Tensor, Tensor]:
    """The gradients of ``x`` and the weight."""
    (rows, channels), taps = x.shape, weight.shape[2]
    grad_x = empty_with_room(x.shape, torch.float32).zero_()
    grad_weight = grad_x.new_zeros(taps, channels)
    operands = x, weight[:, 0].T, taps, bounds, *reach, len(bounds) - 1
    jobs = -(-channels // LANES)
    convolve_backward(jobs, rows * taps * LANES, *operands, grad, grad_x, grad_weight)
    return grad_x, grad_weight.T.reshape(-1).view(weight.shape)
