"""Compile kernels at their first call, keep them on disk, and run them on PyTorch's threads."""

import ast
import contextlib
import functools
import hashlib
import inspect
import logging
import struct
import threading
from array import array
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core.ccallback import CFunc
from numba.core.compiler import Compiler
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, register_jitable
from torch import Tensor

from harken.core.torch_internals import parallel_for
from harken.ops.cpu.vectors import FEATURES, Matrix, call, floats, index

Integers = types.CPointer(index)

# Kernels allocate nothing and raise nothing, and nothing calls their parts from Python.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
inlined = register_jitable(
    **_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True
)

# For each kind of argument: its type in a kernel, and its 64-bit words.
_ARGUMENTS: dict[Any, tuple[Any, str]] = {
    int: (index, "q"),
    float: (types.float64, "d"),
    array: (Integers, "Q"),
    torch.int32: (floats, "Qqq"),
    torch.float32: (floats, "Qqq"),
    torch.bfloat16: (Matrix("bfloat16"), "Qqq"),
    torch.int8: (Matrix("uint8"), "Qqq"),
    torch.uint8: (Matrix("uint8"), "Qqq"),
}
# Less work than this, counted in numbers read, is not worth waking another thread.
_LEAST_WORK = 1 << 14

_log, _lock = logging.getLogger("harken"), threading.Lock()
_loaded: dict[str, Any] = {}  # Compiled code lives as long as its object.


class Kernel:
    """A function ``(first, end, *arguments)`` that does the jobs from ``first`` up to ``end``.

    Call it with the number of jobs, the work of one, and the arguments. A tensor arrives as a
    `Matrix`, with a third axis joined to the second, and None as one without width. The bits of
    int32 arrive as floats, and an ``array("q")`` as `Integers`. Each combination of types is
    compiled by itself. An input whose last axis has a stride is copied, so outputs must have none.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._variants: dict[tuple[Any, ...], tuple[int, Callable[..., bytes]]] = {}

    def __call__(self, jobs: int, work: int, *arguments: Any) -> None:
        kinds: list[Any] = []
        words: list[float] = []
        copies = []
        for x in arguments:
            if x is None:
                kinds.append(torch.float32)
                words += 0, 0, 0
            elif (kind := type(x)) is int or kind is float:
                kinds.append(kind)
                words.append(x)
            elif kind is array:
                kinds.append(kind)
                words.append(x.buffer_info()[0])
            elif isinstance(x, Tensor):
                kinds.append(x.dtype)
                if not x.data_ptr():  # Some gradients are zeros without memory.
                    copies.append(x := x.clone())
                if x.is_contiguous():
                    shape = x.shape
                    width = stride = shape[-1] if len(shape) < 3 else shape[1] * shape[2]
                else:
                    x = x.flatten(1) if x.dim() == 3 else x
                    copies.append(x := x if x.stride(-1) == 1 else x.contiguous())
                    width, stride = x.shape[-1], x.stride(0)
                words += x.data_ptr(), width, stride
            else:  # A truth, or a number of NumPy's.
                kinds.append(int if isinstance(x, Integral) else float)
                words.append(x)
        address, pack = self._variants.get(key := tuple(kinds)) or self._compile(key)
        parallel_for(0, jobs, _LEAST_WORK // (work or 1) + 1, address, pack(*words))

    def _compile(self, key: tuple[Any, ...]) -> tuple[int, Callable[..., bytes]]:
        kinds, codes = zip(*(_ARGUMENTS[kind] for kind in key), strict=True)
        with _lock:
            if key not in self._variants:
                entry = _taking_record(self._body, kinds)
                address = _compiled(entry, (index, index, Integers), kinds)
                self._variants[key] = address, struct.Struct("=" + "".join(codes)).pack
        return self._variants[key]


def routine(*signatures: tuple[Any, ...]) -> Callable[[Any], Any]:
    """Compile a large function once for each signature, and let all kernels call that code.

    Numba would optimise a copy of it within each caller, which takes thirty times as long. The
    types of its matrices choose the signature. It returns nothing.
    """

    def matrices(kinds: Any) -> tuple[Any, ...]:
        return tuple(kind for kind in kinds if isinstance(kind, Matrix))

    def define(body: Callable[..., None]) -> Any:
        variants = {matrices(kinds): kinds for kinds in signatures}

        class Typing(AbstractTemplate):
            key = body

            def generic(self, given: Any, keywords: Any) -> Any:
                return types.void(*variants[matrices(given)])

        def lower(context: Any, b: Any, signature: Any, values: Any) -> Any:
            call(b, _name(body, signature.args), ir.VoidType(), *values)
            return context.get_dummy_value()

        for kinds in signatures:
            binding.add_symbol(_name(body, kinds), _compiled(body, kinds, kinds))
        infer_global(body, types.Function(Typing))
        lower_builtin(body, types.VarArg(types.Any))(lower)
        return body

    return define


def _taking_record(body: Callable[..., None], kinds: tuple[Any, ...]) -> Any:
    """A kernel in the form that PyTorch calls: with its arguments in one record."""

    @intrinsic
    def unpack(_: Any, record: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
            fields = ir.LiteralStructType([context.get_value_type(kind) for kind in kinds])
            loaded = b.load(b.bitcast(values[0], fields.as_pointer()), align=1)
            arguments = [b.extract_value(loaded, n) for n in range(len(kinds))]
            return context.make_tuple(b, signature.return_type, arguments)

        return types.Tuple(kinds)(record), emit

    # A wrapper that calls the body would double the time that it takes to compile.
    first, end, *names = inspect.signature(body).parameters
    head = f"def {body.__name__}({first}, {end}, _record): {', '.join(names)} = _unpack(_record)"
    entry: Any = ast.parse(head)
    definition: Any = ast.parse(inspect.getsource(body))
    entry.body[0].body += definition.body[0].body
    ast.increment_lineno(entry, body.__code__.co_firstlineno - 1)
    scope = body.__globals__ | {"_unpack": unpack}
    exec(compile(entry, body.__code__.co_filename, "exec"), scope)
    return scope[body.__name__]


class _Announcing(Compiler):
    """Numba makes a compiler only if it has found nothing on disk."""

    def compile_extra(self, function: Any) -> Any:
        _log.info("Compiling the CPU kernel %s, once for this machine", function.__code__.co_name)
        return super().compile_extra(function)


def _compiled(body: Any, parameters: tuple[Any, ...], kinds: tuple[Any, ...]) -> int:
    """The address of a function's code."""
    named = FunctionType(body.__code__, body.__globals__)
    named.__qualname__ = name = _name(body, kinds)
    if name not in _loaded:
        build = functools.partial(
            CFunc, named, (parameters, types.void), {}, dict(_OPTIONS), _Announcing
        )
        try:
            (compiled := build()).enable_caching()
            with contextlib.suppress(AttributeError):
                # Loading would first import all that Numba can compile, SciPy included.
                compiled._cache.load_overload = compiled._cache._load_overload
            compiled.compile()
        except Exception as error:  # No folder is writable, the disk is full, or a file is damaged.
            _log.info("The CPU kernel %s cannot be kept on disk: %s", body.__name__, error)
            with contextlib.suppress(Exception):
                compiled._cache.flush()  # So that the next process replaces a damaged file.
            (compiled := build()).compile()
        _loaded[name] = compiled
    return _loaded[name].address


def _name(body: Any, kinds: tuple[Any, ...]) -> str:
    """Numba files compiled code under its name, and would not notice changes in other files."""
    digest = hashlib.sha256(f"{_sources()} {FEATURES} {body.__module__} {kinds}".encode())
    return f"{body.__name__}_{digest.hexdigest()[:16]}"


@functools.cache
def _sources() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
