"""Activations and dropout, on vectors."""

import math

from harken.ops.cpu.compiler import inlined
from harken.ops.cpu.vectors import Matrix, Vector, element, exp, fma, kept, splat, where

CODES = {"identity": 0, "relu": 1, "silu": 2, "gelu": 3, "sigmoid": 4}
IDENTITY, RELU, SILU, GELU, SIGMOID = CODES.values()


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


@inlined
def tanh(x: Vector) -> Vector:
    """Near zero the exponential's form would cancel, so a series stands in."""
    square = x * x
    series = fma(fma(fma(square, -17 / 315, 2 / 15), square, -1 / 3) * square, x, x)
    return where(square < 1 / 64, series, 1 - 2 / (1 + exp(x + x)))


@inlined
def activated(code: int, x: Vector) -> tuple[Vector, Vector]:
    """An activation's value and slope."""
    if code == IDENTITY:
        return x, splat(1)
    if code == RELU:
        return where(x < 0, 0, x), where(x > 0, 1, 0)
    if code == GELU:
        # The normal distribution's tail: Abramowitz and Stegun (1964), 26.2.17.
        density = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        t = 1 / fma(abs(x), 0.2316419, 1)
        terms = fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782)
        tail = fma(terms, t, 0.319381530) * t * density
        share = where(x < 0, tail, 1 - tail)
        return x * share, fma(x, density, share)
    share = sigmoid(x)
    if code == SILU:
        return x * share, fma(x * share, 1 - share, share)
    return share, share * (1 - share)


@inlined
def gain(seeds: Matrix, row: int, column: int, threshold: int, factor: float) -> Vector:
    """What dropout multiplies by. The seeds of rows count back from the end, as in `Mask`."""
    if not seeds.width:
        return splat(factor)
    row_seed = element(seeds, 0, seeds.width - 1 - row)
    return where(kept(row_seed, seeds[0, column], threshold), factor, 0)


@inlined
def optional(x: Matrix, row: int, column: int, default: float) -> Vector:
    return x[row, column] if x.width else splat(default)
