"""What kernels do with whole blocks: take scratch memory, copy, transpose and round."""

import functools

import torch
from numba import types
from torch import Tensor

from harken.ops.cpu.compiler import inlined, routine
from harken.ops.cpu.vectors import (
    FLOATS,
    INDEX,
    INTS,
    LANES,
    Builder,
    Matrix,
    Rows,
    Value,
    block,
    floats,
    index,
    padded,
    pair_lanes,
    pair_neighbours,
    primitive,
    strided,
)

_INPUTS = floats, Matrix("bfloat16")


@inlined
def whole_vectors(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@inlined
def scratch_stride(width: int) -> int:
    """An odd number of cache lines spreads a column over all of the cache's sets."""
    return ((width + 15) // 16 | 1) * 16


def scratch(threads: int, *shapes: tuple[int, int]) -> Tensor:
    """A row for each thread, from which `take` can take matrices of these shapes."""
    return torch.empty(threads, _room(shapes), dtype=torch.float32, device="cpu")


@functools.lru_cache(maxsize=256)
def _room(shapes: tuple[tuple[int, int], ...]) -> int:
    return sum(whole_vectors(rows) * scratch_stride(width) for rows, width in shapes) + 2 * LANES


@inlined
def take(room: Matrix, rows: int, width: int) -> tuple[Matrix, Matrix]:
    """A matrix from the start of ``room``, and the room after it."""
    stride = scratch_stride(width)
    size = whole_vectors(rows) * stride
    return strided(block(room, 0, 0, width), stride), block(room, 0, size, room.width - size)


@inlined
def below(x: Matrix, row: int) -> Matrix:
    """The rows from ``row`` on."""
    return block(x, row, 0, x.width)


@routine((floats, index, types.float64))
def fill(out: Matrix, rows: int, value: float) -> None:
    for row in range(rows):
        for column in range(0, out.width, LANES):
            out[row, column] = value


@routine(*((floats, x, index, types.float64) for x in _INPUTS))
def copy(out: Matrix, x: Matrix, rows: int, factor: float) -> None:
    for row in range(rows):
        for column in range(0, x.width, LANES):
            out[row, column] = x[row, column] * factor


@primitive(types.void, floats, Matrix, index)
def _transpose_tile(b: Builder, out: Rows, x: Rows, rows: Value) -> None:
    lanes, half = [], LANES // 2
    for row in map(INDEX, range(LANES)):
        width = b.select(b.icmp_signed("<", row, rows), x.width, INDEX(0))
        lanes.append(x.load(row, INDEX(0), width))
    # Interleaving the first half of the rows with the second, once per bit, transposes them.
    orders = [INTS([start + n // 2 + n % 2 * LANES for n in range(LANES)]) for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(lanes[:half], lanes[half:], strict=True)
        lanes = [b.shuffle_vector(*pair, order) for pair in pairs for order in orders]
    for row, value in enumerate(lanes):
        b.store(value, b.bitcast(out.address(INDEX(row), INDEX(0)), FLOATS.as_pointer()), align=4)


@routine(*((floats, x, index) for x in _INPUTS))
def transpose(out: Matrix, x: Matrix, rows: int) -> None:
    """Write the first rows of ``x`` as columns of ``out``, which must come from `take`."""
    for row in range(0, rows, LANES):
        for column in range(0, x.width, LANES):
            tile = block(x, row, column, x.width - column)
            _transpose_tile(block(out, column, row, LANES), tile, rows - row)


@routine((floats, index))
def pair_columns(x: Matrix, rows: int) -> None:
    """Round to bfloat16 in place. Each row's first half gets its numbers, two to a lane."""
    for row in range(rows):
        for column in range(0, x.width, 2 * LANES):
            padded(x)[row, column // 2] = pair_neighbours(x[row, column], x[row, column + LANES])


@routine((floats, index))
def pair_rows(x: Matrix, rows: int) -> None:
    """Round to bfloat16 in place. Each row of the first half gets two rows' numbers."""
    for row in range(0, rows, 2):
        second = block(x, row + 1, 0, x.width if row + 1 < rows else 0)
        for column in range(0, x.width, LANES):
            padded(x)[row // 2, column] = pair_lanes(x[row, column], second[0, column])


@inlined
def paired(x: Matrix) -> Matrix:
    """What `pair_columns` has written."""
    return block(x, 0, 0, (x.width + 1) // 2)
