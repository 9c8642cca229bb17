"""The vocabulary of the kernels: vectors of float32, and matrices that are read by the vector.

``x[row, column]`` is the `Vector` of ``LANES`` numbers that begins there, in float32 whatever the
matrix holds. Lanes past ``x.width`` read as zero and are not written. So a row needs no code for
its end, and an absent matrix, whose width is zero, reads as zeros and ignores what is written.

Vectors have arithmetic and comparisons, and a number among them stands for all lanes. The
functions here emit LLVM. Kernels call them without their first argument, the builder.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import (
    lower_builtin,
    lower_cast,
    make_attribute_wrapper,
    models,
    register_model,
)

FEATURES = numba.config.CPU_FEATURES
FEATURES = get_host_cpu_features() if FEATURES is None else FEATURES
LANES = 16 if "+avx512f" in FEATURES else 8
# Whole vectors go without a mask even so: with one, misses of the cache take four times as long.
_HAS_MASKS = "+avx512bw" in FEATURES
HAS_BFLOAT16, HAS_VNNI = "+avx512bf16" in FEATURES, "+avx512vnni" in FEATURES

FLOAT, BYTE, INT, INDEX = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)
_STORED = {"float32": FLOAT, "padded": FLOAT, "bfloat16": ir.IntType(16), "uint8": BYTE}

Builder, Value = ir.IRBuilder, ir.Value


class Vector(types.Type):
    """``LANES`` floats, or the ``LANES`` truths of a comparison."""


class Matrix(types.Type):
    """Rows of ``width`` numbers, which begin ``stride`` numbers apart."""

    def __init__(self, dtype: str) -> None:
        super().__init__(f"matrix({dtype})")
        self.dtype = dtype


vector, truths, index, floats = Vector("vector"), Vector("truths"), types.int64, Matrix("float32")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        lanes = FLOATS if kind == vector else ir.VectorType(ir.IntType(1), LANES)
        super().__init__(manager, kind, lanes)


@register_model(Matrix)
class _MatrixModel(models.StructModel):
    def __init__(self, manager: Any, kind: Matrix) -> None:
        fields = [("data", types.voidptr), ("width", index), ("stride", index)]
        super().__init__(manager, kind, fields)


make_attribute_wrapper(Matrix, "width", "width")
make_attribute_wrapper(Matrix, "stride", "stride")


class Rows:
    """A `Matrix` as the emitting functions see it."""

    def __init__(self, b: Builder, kind: Matrix, value: Value) -> None:
        self.b, self.dtype, self.value, self.stored = b, kind.dtype, value, _STORED[kind.dtype]
        self.data, self.width, self.stride = (b.extract_value(value, n) for n in range(3))

    def address(self, row: Value, column: Value) -> Value:
        first = self.b.bitcast(self.data, self.stored.as_pointer())
        return self.b.gep(first, [self.b.add(self.b.mul(row, self.stride), column)])

    @property
    def padded(self) -> Rows:
        return Rows(self.b, Matrix("padded"), self.value)

    def prefetch(self, row: Value, column: Value) -> None:
        """It may lie outside the matrix."""
        place = self.b.bitcast(self.address(row, column), BYTE.as_pointer())
        call(self.b, "llvm.prefetch.p0", ir.VoidType(), place, INT(0), INT(2), INT(1))

    def load(self, row: Value, column: Value, width: Value | None = None) -> Value:
        b, kind = self.b, ir.VectorType(self.stored, LANES)
        place = b.bitcast(self.address(row, column), kind.as_pointer())
        if self.dtype == "padded":
            return b.load(place, align=4)
        count = b.sub(self.width if width is None else width, column)
        result = cgutils.alloca_once(b, kind)
        with b.if_else(b.icmp_signed(">=", count, INDEX(LANES)), likely=True) as (whole, part):
            with whole:
                b.store(b.load(place, align=1), result)
            with part:
                if _HAS_MASKS:
                    arguments = place, INT(1), _first_lanes(b, count), kind(None)
                    b.store(call(b, f"llvm.masked.load.{_name(kind)}.p0", kind, *arguments), result)
                else:
                    spare = cgutils.alloca_once_value(b, kind(None))
                    self._copy(spare, place, count)
                    b.store(b.load(spare), result)
        x = b.load(result)
        if self.dtype == "bfloat16":
            return b.bitcast(b.shl(b.zext(x, INTS), integers(16)), FLOATS)
        return b.uitofp(x, FLOATS) if self.dtype == "uint8" else x

    def store(self, row: Value, column: Value, x: Value) -> None:
        b, kind = self.b, ir.VectorType(self.stored, LANES)
        if self.dtype == "bfloat16":
            x = b.trunc(b.lshr(_rounded_to_bfloat16(b, x), integers(16)), kind)
        elif self.dtype == "uint8":
            # Adding 2**23 rounds to an integer, and leaves it in the float's lowest byte.
            x = b.trunc(b.bitcast(b.fadd(x, FLOATS([2.0**23] * LANES)), INTS), kind)
        place = b.bitcast(self.address(row, column), kind.as_pointer())
        if self.dtype == "padded":
            b.store(x, place, align=4)
            return
        count = b.sub(self.width, column)
        with b.if_else(b.icmp_signed(">=", count, INDEX(LANES)), likely=True) as (whole, part):
            with whole:
                b.store(x, place, align=1)
            with part:
                if _HAS_MASKS:
                    arguments = x, place, INT(1), _first_lanes(b, count)
                    call(b, f"llvm.masked.store.{_name(kind)}.p0", ir.VoidType(), *arguments)
                else:
                    self._copy(place, cgutils.alloca_once_value(b, x), count)

    def _copy(self, target: Value, source: Value, count: Value) -> None:
        size = 4 if self.stored == FLOAT else self.stored.width // 8
        cgutils.raw_memcpy(self.b, target, source, _clamped(self.b, count), size)


def call(b: Builder, name: str, result: ir.Type, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [x.type for x in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


def integers(value: int) -> Value:
    return INTS([value] * LANES)


def repeated(b: Builder, x: Value) -> Value:
    first = b.insert_element(ir.VectorType(x.type, LANES)(ir.Undefined), x, INT(0))
    return b.shuffle_vector(first, first, integers(0))


def _name(kind: ir.VectorType) -> str:
    return f"v{LANES}{kind.element.intrinsic_name}"


def _clamped(b: Builder, count: Value) -> Value:
    count = call(b, "llvm.smax.i64", INDEX, count, INDEX(0))
    return call(b, "llvm.smin.i64", INDEX, count, INDEX(LANES))


def _first_lanes(b: Builder, count: Value) -> Value:
    bits = b.sub(b.shl(INDEX(1), _clamped(b, count)), INDEX(1))
    return b.bitcast(b.trunc(bits, ir.IntType(LANES)), ir.VectorType(ir.IntType(1), LANES))


def _rounded_to_bfloat16(b: Builder, x: Value) -> Value:
    """To the nearest, and ties to even, in the upper half of each lane."""
    bits = b.bitcast(x, INTS)
    half = b.add(b.and_(b.lshr(bits, integers(16)), integers(1)), integers(0x7FFF))
    return b.select(b.fcmp_unordered("uno", x, x), integers(0x7FC00000), b.add(bits, half))


def primitive(result: Any, *parameters: Any, symbol: Any = None) -> Callable[[Any], Any]:
    """Let kernels call a function that emits LLVM, by its name or as the operator ``symbol``.

    Among the parameters, `Matrix` is any matrix. As the result, it is of the first one's type.
    """

    def define(emit: Callable[..., Any]) -> Any:
        class Typing(AbstractTemplate):
            key = symbol or emit

            def generic(self, given: Any, keywords: Any) -> Any:
                ours = symbol is None or any(isinstance(x, Vector | Matrix) for x in given)
                if not ours or len(given) != len(parameters):
                    return None
                kinds = [x if p is Matrix else p for x, p in zip(given, parameters, strict=True)]
                return (kinds[0] if result is Matrix else result)(*kinds)

        def lower(context: Any, b: Builder, signature: Any, values: Any) -> Value:
            pairs = zip(signature.args, values, strict=True)
            y = emit(b, *(Rows(b, kind, x) if isinstance(kind, Matrix) else x for kind, x in pairs))
            return context.get_dummy_value() if y is None else y

        infer_global(symbol or emit, types.Function(Typing))
        lower_builtin(symbol or emit, *parameters)(lower)
        return emit

    return define


@lower_cast(types.Number, Vector)
def _broadcast(context: Any, b: Builder, kind: Any, _: Vector, x: Value) -> Value:
    return repeated(b, context.cast(b, x, kind, types.float32))


def _binary(symbols: Any, result: Vector, emit: Callable[..., Value], *options: str) -> None:
    for symbol in symbols:
        primitive(result, vector, vector, symbol=symbol)(lambda b, x, y: emit(b, *options, x, y))


_binary((operator.add, operator.iadd), vector, Builder.fadd)
_binary((operator.sub, operator.isub), vector, Builder.fsub)
_binary((operator.mul, operator.imul), vector, Builder.fmul)
_binary((operator.truediv,), vector, Builder.fdiv)
_binary((operator.lt,), truths, Builder.fcmp_ordered, "<")
_binary((operator.gt,), truths, Builder.fcmp_ordered, ">")
primitive(vector, vector, symbol=operator.neg)(lambda b, x: b.fneg(x))
primitive(vector, vector, symbol=abs)(lambda b, x: call(b, f"llvm.fabs.{_name(FLOATS)}", FLOATS, x))

_cell = types.UniTuple(index, 2)
primitive(vector, Matrix, _cell, symbol=operator.getitem)(
    lambda b, x, cell: x.load(*cgutils.unpack_tuple(b, cell))
)
primitive(types.void, Matrix, _cell, vector, symbol=operator.setitem)(
    lambda b, x, cell, y: x.store(*cgutils.unpack_tuple(b, cell), y)
)


@primitive(Matrix, Matrix, index, index, index)
def block(b: Builder, x: Rows, row: Value, column: Value, width: Value) -> Value:
    """The part of ``x`` that begins at a row and a column, and has this width."""
    data = b.bitcast(x.address(row, column), x.data.type)
    return b.insert_value(b.insert_value(x.value, data, 0), width, 1)


@primitive(Matrix, Matrix, index)
def strided(b: Builder, x: Rows, stride: Value) -> Value:
    """The same memory, with another distance between the rows."""
    return b.insert_value(x.value, stride, 2)


@primitive(Matrix("padded"), floats)
def padded(b: Builder, x: Rows) -> Value:
    """A matrix with room after each row, so that vectors are read and written whole."""
    return x.value


@primitive(floats, Matrix)
def as_floats(b: Builder, x: Rows) -> Value:
    """For a branch that only float32 takes."""
    return x.value


@primitive(vector, Matrix, index, index)
def element(b: Builder, x: Rows, row: Value, column: Value) -> Value:
    """One number of a 32-bit matrix, in all lanes."""
    return repeated(b, b.load(x.address(row, column)))


@primitive(vector, vector)
def splat(b: Builder, x: Value) -> Value:
    """A number in all lanes."""
    return x


@primitive(types.float32, vector)
def scalar(b: Builder, x: Value) -> Value:
    """The first lane."""
    return b.extract_element(x, INT(0))


@primitive(truths, index)
def first_lanes(b: Builder, count: Value) -> Value:
    return _first_lanes(b, count)


@primitive(vector, truths, vector, vector)
def where(b: Builder, condition: Value, x: Value, y: Value) -> Value:
    return b.select(condition, x, y)


@primitive(vector, vector, vector, vector)
def fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    """``x * y + z``, in one instruction where there is one."""
    return call(b, f"llvm.fmuladd.{_name(FLOATS)}", FLOATS, x, y, z)


@primitive(vector, vector, vector)
def maximum(b: Builder, x: Value, y: Value) -> Value:
    """If either is NaN, it gives ``y``."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@primitive(vector, vector)
def sqrt(b: Builder, x: Value) -> Value:
    return call(b, f"llvm.sqrt.{_name(FLOATS)}", FLOATS, x)


@primitive(vector, vector)
def exp(b: Builder, x: Value) -> Value:
    """2**n times a polynomial of the rest. It is exactly zero below -80, and infinite from 89."""

    def constant(value: float) -> Value:
        return FLOATS([value] * LANES)

    x = b.select(b.fcmp_ordered(">", x, constant(89.0)), constant(89.0), x)
    # This sum leaves n + 127, which is the exponent of 2**n, in the float's lowest bits.
    shift = constant(1.5 * 2**23 + 127)
    shifted = fma(b, x, constant(1.4426950408889634), shift)
    n = b.fsub(shifted, shift)
    rest = fma(b, n, constant(2.12194440e-4), fma(b, n, constant(-0.693359375), x))
    y = constant(1 / 720)
    for term in (1 / 120, 1 / 24, 1 / 6, 0.5, 1.0, 1.0):
        y = fma(b, y, rest, constant(term))
    power = b.bitcast(b.shl(b.bitcast(shifted, INTS), integers(23)), FLOATS)
    return b.select(b.fcmp_ordered("<", x, constant(-80.0)), constant(0.0), b.fmul(y, power))


def exchanged(b: Builder, x: Value, distance: int) -> Value:
    return b.shuffle_vector(x, x, INTS([lane ^ distance for lane in range(LANES)]))


@primitive(vector, vector)
def total(b: Builder, x: Value) -> Value:
    """The sum of the lanes, in all lanes."""
    for level in range(LANES.bit_length() - 1):
        x = b.fadd(x, exchanged(b, x, 1 << level))
    return x


@primitive(vector, vector)
def largest(b: Builder, x: Value) -> Value:
    """The largest lane, in all lanes."""
    for level in range(LANES.bit_length() - 1):
        x = maximum(b, x, exchanged(b, x, 1 << level))
    return x


@primitive(vector, vector, vector)
def interleave(b: Builder, even: Value, odd: Value) -> Value:
    """The even lanes of one vector and the odd lanes of another."""
    return b.shuffle_vector(even, odd, INTS([n + n % 2 * LANES for n in range(LANES)]))


@primitive(vector, vector)
def swap_pairs(b: Builder, x: Value) -> Value:
    return exchanged(b, x, 1)


@primitive(truths, vector, vector, index)
def kept(b: Builder, row_seeds: Value, column_seeds: Value, threshold: Value) -> Value:
    """Which lanes dropout keeps. `harken.ops.dropout_masks` has the rule."""
    x, y = (b.or_(b.bitcast(seeds, INTS), integers(1)) for seeds in (row_seeds, column_seeds))
    return b.icmp_signed(">=", b.mul(x, y), repeated(b, b.trunc(threshold, INT)))


@primitive(index, types.CPointer(index))
def claim(b: Builder, counter: Value) -> Value:
    """The next number of a counter that all threads share."""
    return b.atomic_rmw("add", counter, INDEX(1), "monotonic")


def _to_pairs(b: Builder, x: Value, y: Value, order: list[int]) -> Value:
    halves = ir.VectorType(ir.IntType(16), 2 * LANES)
    if HAS_BFLOAT16:
        both = call(b, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, y, x)
    else:
        rounded = (b.bitcast(_rounded_to_bfloat16(b, each), halves) for each in (x, y))
        both = b.shuffle_vector(*rounded, _order(range(1, 4 * LANES, 2)))
    return b.bitcast(b.shuffle_vector(both, both, _order(order)), FLOATS)


def _order(lanes: Any) -> Value:
    return ir.VectorType(INT, 2 * LANES)(list(lanes))


@primitive(vector, vector, vector)
def pair_neighbours(b: Builder, x: Value, y: Value) -> Value:
    """Round to bfloat16, and put each two neighbours in one lane: first those of ``x``."""
    return _to_pairs(b, x, y, list(range(2 * LANES)))


@primitive(vector, vector, vector)
def pair_lanes(b: Builder, x: Value, y: Value) -> Value:
    """Round to bfloat16, and put both vectors' numbers of a lane in that lane."""
    return _to_pairs(b, x, y, [n // 2 + n % 2 * LANES for n in range(2 * LANES)])


def add_pair_products(b: Builder, x: Value, y: Value, sums: Value) -> Value:
    """As `fma`, for lanes that hold two bfloat16. It needs ``HAS_BFLOAT16``."""
    factors = b.bitcast(x, INTS), b.bitcast(y, INTS)
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *factors)


def add_byte_products(b: Builder, codes: Value, weights: Value, sums: Value) -> Value:
    """As `fma`, for lanes of four uint8, four int8 and one int32. It needs ``HAS_VNNI``."""
    operands = (b.bitcast(x, INTS) for x in (sums, codes, weights))
    return b.bitcast(call(b, "llvm.x86.avx512.vpdpbusd.512", INTS, *operands), FLOATS)


def add_integers(b: Builder, x: Value, y: Value) -> Value:
    return b.bitcast(b.add(b.bitcast(x, INTS), b.bitcast(y, INTS)), FLOATS)


@primitive(vector, vector, vector)
def integer_difference(b: Builder, x: Value, y: Value) -> Value:
    """``x - y`` for lanes that hold int32, as floats."""
    return b.sitofp(b.sub(b.bitcast(x, INTS), b.bitcast(y, INTS)), FLOATS)


@primitive(floats, Matrix("uint8"))
def as_words(b: Builder, x: Rows) -> Value:
    """Bytes, four to a lane."""
    width, stride = (b.sdiv(n, INDEX(4)) for n in (x.width, x.stride))
    return b.insert_value(b.insert_value(x.value, width, 1), stride, 2)


@primitive(Matrix("uint8"), floats, index)
def as_bytes(b: Builder, x: Rows, width: Value) -> Value:
    return b.insert_value(b.insert_value(x.value, width, 1), b.mul(x.stride, INDEX(4)), 2)
