"""What kernels do with whole blocks: take scratch memory, copy, transpose and multiply."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from numba import types
from numba.core import cgutils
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
    call,
    exchanged,
    floats,
    fma,
    index,
    primitive,
    repeated,
    strided,
)

# A product's tile is as many sums as the registers hold.
ROWS, COLUMNS = 6, 64 if LANES == 16 else 16
# Short rows that come from memory are asked for this many rows ahead.
_AHEAD = 16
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


def _tiles(b: Builder, rows: Value, heights: tuple[int, ...]) -> Iterator[tuple[int, Value]]:
    """Emit a loop for each height, which covers the rows that are left. Gives the first row."""
    done = INDEX(0)
    for height in heights:
        count = b.sdiv(b.sub(rows, done), INDEX(height))
        with cgutils.for_range(b, count) as loop:
            yield height, b.add(done, b.mul(loop.index, INDEX(height)))
        done = b.add(done, b.mul(count, INDEX(height)))


def _emit_tile(
    b: Builder, out: Rows, left: Rows, right: Rows, sizes: tuple[Value, ...], shape: tuple[int, int]
) -> None:
    first, depth, step, added = sizes
    rows = [b.add(first, INDEX(n)) for n in range(shape[0])]
    columns = [INDEX(n * LANES) for n in range(shape[1])]
    sums = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in columns] for _ in rows]
    cells = [(r, c, s) for r, row in zip(rows, sums) for c, s in zip(columns, row)]  # noqa: B905
    with b.if_then(b.icmp_signed("!=", added, INDEX(0))):
        for row, column, cell in cells:
            b.store(out.load(row, column), cell)
    with cgutils.for_range(b, depth) as loop:
        vectors = [right.load_whole(loop.index, column) for column in columns]
        for column in columns if len(rows) < ROWS else ():
            right.prefetch(b.add(loop.index, INDEX(_AHEAD)), column)
        for row, row_sums in zip(rows, sums, strict=True):
            factor = repeated(b, b.load(left.address(row, b.mul(loop.index, step))))
            for x, cell in zip(vectors, row_sums, strict=True):
                b.store(fma(b, factor, x, b.load(cell)), cell)
    for row, column, cell in cells:
        out.store(row, column, b.load(cell))


@primitive(types.void, floats, floats, floats, index, index, index, index)
def _multiply_panel(b: Builder, out: Rows, left: Rows, right: Rows, *sizes: Value) -> None:
    """One loop for each shape of tile, so that none computes much more than is asked for."""
    rows, *others = sizes
    needed = b.sdiv(b.add(out.width, INDEX(LANES - 1)), INDEX(LANES))
    for vectors in range(1, COLUMNS // LANES + 1):
        with b.if_then(b.icmp_signed("==", needed, INDEX(vectors))):
            for height, first in _tiles(b, rows, (ROWS, 4, 2, 1)):
                _emit_tile(b, out, left, right, (first, *others), (height, vectors))


@routine((floats, floats, floats, index, index, index, index))
def _multiply(
    out: Matrix, left: Matrix, right: Matrix, rows: int, depth: int, step: int, add: bool
) -> None:
    for column in range(0, out.width, COLUMNS):
        width = min(COLUMNS, out.width - column)
        panel = block(right, 0, column, width)
        _multiply_panel(block(out, 0, column, width), left, panel, rows, depth, step, add)


@inlined
def multiply(out: Matrix, left: Matrix, right: Matrix, rows: int, add: bool) -> None:
    """``out[:rows] = left[:rows] @ right``, or ``+=``. Each sum runs in one fixed order.

    ``right`` is read in whole vectors, so it must come from `take`.
    """
    _multiply(out, left, right, rows, left.width, 1, add)


@inlined
def outer_products(out: Matrix, left: Matrix, right: Matrix, rows: int, add: bool) -> None:
    """``out = left[:rows].T @ right[:rows]``, otherwise as `multiply`."""
    _multiply(out, strided(left, 1), right, left.width, rows, left.stride, add)


def _side_by_side(b: Builder, sums: list[Value], add: Callable[[Value, Value], Value]) -> Value:
    """The totals of four vectors, in the first four lanes."""
    for bit in (1, 2):
        # Lanes with this bit set come from the second of a pair, and the others from the first.
        own = INTS([lane + LANES * bool(lane & bit) for lane in range(LANES)])
        other = INTS([(lane ^ bit) + LANES * bool(lane & bit) for lane in range(LANES)])
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [add(b.shuffle_vector(*p, own), b.shuffle_vector(*p, other)) for p in pairs]
    (x,) = sums
    for level in range(2, LANES.bit_length() - 1):
        x = add(x, exchanged(b, x, 1 << level))
    return x


@primitive(types.void, floats, floats, floats, index)
def _dot_panel(b: Builder, out: Rows, left: Rows, right: Rows, rows: Value) -> None:
    """Up to four columns. A missing row of ``right`` is stood in for by the last one."""
    last = b.sub(out.width, INDEX(1))
    others = [call(b, "llvm.smin.i64", INDEX, INDEX(n), last) for n in range(4)]
    whole = b.sdiv(left.width, INDEX(LANES))
    ahead = b.select(b.icmp_signed(">", left.width, INDEX(128)), INDEX(4), INDEX(_AHEAD))
    for height, first in _tiles(b, rows, (4, 2, 1) if LANES == 16 else (2, 1)):
        own = [b.add(first, INDEX(n)) for n in range(height)]
        sums = [[cgutils.alloca_once_value(b, FLOATS(None)) for _ in others] for _ in own]

        def step(load: Any, column: Value, own: Any = own, sums: Any = sums) -> None:
            factors = [load(right, row, column) for row in others]
            for row in range(4):
                right.prefetch(b.add(ahead, INDEX(row)), column)
            for row, cells in zip(own, sums, strict=True):
                x = load(left, row, column)
                for factor, cell in zip(factors, cells, strict=True):
                    b.store(fma(b, x, factor, b.load(cell)), cell)

        with cgutils.for_range(b, whole) as loop:
            step(Rows.load_whole, b.mul(loop.index, INDEX(LANES)))
        with b.if_then(b.icmp_signed("<", rest := b.mul(whole, INDEX(LANES)), left.width)):
            step(Rows.load, rest)
        for row, cells in zip(own, sums, strict=True):
            out.store(row, INDEX(0), _side_by_side(b, [b.load(cell) for cell in cells], b.fadd))


@routine((floats, floats, floats, index))
def multiply_transposed(out: Matrix, left: Matrix, right: Matrix, rows: int) -> None:
    """``out[:rows] = left[:rows] @ right.T``. For few rows it beats laying ``right`` out."""
    for column in range(0, out.width, 4):
        panel = block(out, 0, column, min(4, out.width - column))
        _dot_panel(panel, left, below(right, column), rows)
