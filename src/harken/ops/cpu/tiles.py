"""Matrix products within a kernel, summed in tiles of registers and in one fixed order."""

from collections.abc import Callable, Iterator
from typing import Any

from numba import types
from numba.core import cgutils

from harken.ops.cpu.compiler import inlined, routine
from harken.ops.cpu.matrices import below
from harken.ops.cpu.vectors import (
    FLOATS,
    HAS_BFLOAT16,
    INDEX,
    INTS,
    LANES,
    Builder,
    Matrix,
    Rows,
    Value,
    add_byte_products,
    add_integers,
    add_pair_products,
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

# A tile is as many sums as the registers hold.
ROWS, COLUMNS = 6, 64 if LANES == 16 else 16
# Short rows that come from memory are asked for this many rows ahead.
_AHEAD = 16

Operation = Callable[..., Value]


def _tiles(b: Builder, rows: Value, heights: tuple[int, ...]) -> Iterator[list[Value]]:
    """Emit a loop for each height, which covers the rows that are left. Gives a tile's rows."""
    done = INDEX(0)
    for height in heights:
        count = b.sdiv(b.sub(rows, done), INDEX(height))
        with cgutils.for_range(b, count) as loop:
            first = b.add(done, b.mul(loop.index, INDEX(height)))
            yield [b.add(first, INDEX(n)) for n in range(height)]
        done = b.add(done, b.mul(count, INDEX(height)))


def _zeros(b: Builder, rows: int, columns: int) -> list[list[Value]]:
    return [
        [cgutils.alloca_once_value(b, FLOATS(None)) for _ in range(columns)] for _ in range(rows)
    ]


def _accumulate(b: Builder, add: Operation, x: Value, factors: list[Value], sums: Any) -> None:
    for factor, cell in zip(factors, sums, strict=True):
        b.store(add(b, x, factor, b.load(cell)), cell)


def _panel_product(add: Operation) -> Any:
    """One loop for each shape of tile, so that none computes much more than is asked for."""

    def tile(b: Builder, matrices: Any, rows: list[Value], vectors: int, *sizes: Value) -> None:
        (out, left, right), (depth, step, added) = matrices, sizes
        columns, sums = [INDEX(n * LANES) for n in range(vectors)], _zeros(b, len(rows), vectors)
        cells = [(r, *cell) for r, own in zip(rows, sums) for cell in zip(columns, own)]  # noqa: B905
        # Only a row's last vector can be partial.
        views = [out.padded] * (vectors - 1) + [out]
        with b.if_then(b.icmp_signed("!=", added, INDEX(0))):
            for (row, column, cell), view in zip(cells, views * len(rows), strict=True):
                b.store(view.load(row, column), cell)
        with cgutils.for_range(b, depth) as loop:
            factors = [right.padded.load(loop.index, column) for column in columns]
            for column in columns if len(rows) < ROWS else ():
                right.prefetch(b.add(loop.index, INDEX(_AHEAD)), column)
            for row, own in zip(rows, sums, strict=True):
                x = repeated(b, b.load(left.address(row, b.mul(loop.index, step))))
                _accumulate(b, add, x, factors, own)
        for (row, column, cell), view in zip(cells, views * len(rows), strict=True):
            view.store(row, column, b.load(cell))

    @primitive(types.void, floats, floats, floats, index, index, index, index)
    def panel(b: Builder, out: Rows, left: Rows, right: Rows, rows: Value, *sizes: Value) -> None:
        needed = b.sdiv(b.add(out.width, INDEX(LANES - 1)), INDEX(LANES))
        for vectors in range(1, COLUMNS // LANES + 1):
            with b.if_then(b.icmp_signed("==", needed, INDEX(vectors))):
                for own in _tiles(b, rows, (ROWS, 4, 2, 1) if add is fma else (ROWS, 1)):
                    tile(b, (out, left, right), own, vectors, *sizes)

    return panel


_float_panel = _panel_product(fma)
_pair_panel = _panel_product(add_pair_products) if HAS_BFLOAT16 else _float_panel


@routine((floats, floats, floats, index, index, index, index, index))
def _multiply(
    out: Matrix,
    left: Matrix,
    right: Matrix,
    rows: int,
    depth: int,
    step: int,
    add: bool,
    pairs: bool,
) -> None:
    for column in range(0, out.width, COLUMNS):
        width = min(COLUMNS, out.width - column)
        target, panel = block(out, 0, column, width), block(right, 0, column, width)
        if pairs:
            _pair_panel(target, left, panel, rows, depth, step, add)
        else:
            _float_panel(target, left, panel, rows, depth, step, add)


@inlined
def multiply(out: Matrix, left: Matrix, right: Matrix, rows: int, add: bool) -> None:
    """``out[:rows] = left[:rows] @ right``, or ``+=``. ``right`` is read in whole vectors."""
    _multiply(out, left, right, rows, left.width, 1, add, False)


@inlined
def multiply_pairs(out: Matrix, left: Matrix, right: Matrix, rows: int, add: bool) -> None:
    """As `multiply`, after `pair_columns` and `pair_rows`. It needs ``HAS_BFLOAT16``."""
    _multiply(out, left, right, rows, (left.width + 1) // 2, 1, add, True)


@inlined
def outer_products(out: Matrix, left: Matrix, right: Matrix, rows: int, add: bool) -> None:
    """``out = left[:rows].T @ right[:rows]``, otherwise as `multiply`."""
    _multiply(out, strided(left, 1), right, left.width, rows, left.stride, add, False)


def _side_by_side(b: Builder, sums: list[Value], add: Operation) -> Value:
    """The totals of four vectors, in the first four lanes."""
    for bit in (1, 2):
        # Lanes with this bit set come from the second of a pair, and the others from the first.
        own = INTS([lane + LANES * bool(lane & bit) for lane in range(LANES)])
        other = INTS([(lane ^ bit) + LANES * bool(lane & bit) for lane in range(LANES)])
        pairs = zip(sums[::2], sums[1::2], strict=True)
        sums = [add(b, b.shuffle_vector(*p, own), b.shuffle_vector(*p, other)) for p in pairs]
    (x,) = sums
    for level in range(2, LANES.bit_length() - 1):
        x = add(b, x, exchanged(b, x, 1 << level))
    return x


def _dot_products(add_products: Operation, add: Operation) -> Any:
    def step(b: Builder, left: Rows, right: Rows, rows: Any, sums: Any, column: Value) -> None:
        factors = [right.load(row, column) for row in rows[1]]
        for row, own in zip(rows[0], sums, strict=True):
            _accumulate(b, add_products, left.load(row, column), factors, own)

    @primitive(types.void, floats, floats, floats, index)
    def panel(b: Builder, out: Rows, left: Rows, right: Rows, rows: Value) -> None:
        """Up to four columns. The last row of ``right`` stands in for those that are missing."""
        last = b.sub(out.width, INDEX(1))
        others = [call(b, "llvm.smin.i64", INDEX, INDEX(n), last) for n in range(4)]
        whole = b.sdiv(left.width, INDEX(LANES))
        ahead = b.select(b.icmp_signed(">", left.width, INDEX(128)), INDEX(4), INDEX(_AHEAD))
        for own in _tiles(b, rows, (4, 2, 1) if LANES == 16 else (2, 1)):
            sums = _zeros(b, len(own), 4)
            with cgutils.for_range(b, whole) as loop:
                column = b.mul(loop.index, INDEX(LANES))
                step(b, left.padded, right.padded, (own, others), sums, column)
                for row in range(4):
                    right.prefetch(b.add(ahead, INDEX(row)), column)
            with b.if_then(b.icmp_signed("<", rest := b.mul(whole, INDEX(LANES)), left.width)):
                step(b, left, right, (own, others), sums, rest)
            for row, cells in zip(own, sums, strict=True):
                out.store(row, INDEX(0), _side_by_side(b, [b.load(c) for c in cells], add))

    return panel


_float_dots = _dot_products(fma, Builder.fadd)
_byte_dots = _dot_products(add_byte_products, add_integers)


@routine((floats, floats, floats, index))
def multiply_transposed(out: Matrix, left: Matrix, right: Matrix, rows: int) -> None:
    """``out[:rows] = left[:rows] @ right.T``. For few rows it beats laying ``right`` out."""
    for column in range(0, out.width, 4):
        panel = block(out, 0, column, min(4, out.width - column))
        _float_dots(panel, left, below(right, column), rows)


@inlined
def multiply_bytes(out: Matrix, codes: Matrix, weight: Matrix, rows: int) -> None:
    """As `multiply_transposed`, from lanes of uint8 and int8 to int32. It needs ``HAS_VNNI``."""
    for column in range(0, out.width, 4):
        panel = block(out, 0, column, min(4, out.width - column))
        _byte_dots(panel, codes, below(weight, column), rows)
