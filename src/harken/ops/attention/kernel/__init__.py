"""The Triton route, as two custom operators. Triton is imported at their first call."""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor

from harken.core.extras import require
from harken.core.packed import Packed
from harken.ops.attention.task import Task
from harken.ops.dropout import draw_seeds, dropout_threshold

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
WIDTHS = (64, 128)
# A window's edge that no item reaches, and that leaves room in 32 bits.
_FAR = 1 << 29


def suits_kernel(queries: Packed, values: Packed, task: Task) -> bool:
    q, v = queries.values, values.values
    # The table's gradient is summed by atomic additions, in no fixed order.
    unordered = task.relative is not None and torch.are_deterministic_algorithms_enabled()
    return v.dtype in DTYPES and max(q.shape[2], v.shape[2]) <= WIDTHS[-1] and not unordered


def attend_kernel(queries: Packed, keys: Packed, values: Packed, task: Task) -> Tensor:
    """Return the rows of the queries. It needs no length on the host but the longest."""
    rows, columns, window, v = queries.layout, keys.layout, task.window, values.values
    relative, zero = (task.relative[:2], task.relative.zero) if task.relative else ((), 0)
    x = [t.to(v.dtype).contiguous() for t in (queries.values, keys.values, v, *relative)]
    seeds = [
        draw_seeds(*t.shape[:2], device=v.device)
        if task.dropout
        else t.new_empty(t.shape[:2], dtype=torch.int32)
        for t in x[:2]
    ]
    spans = rows.paired(
        "spans",
        columns,
        lambda: torch.stack([rows.offsets, rows.lengths, columns.offsets, columns.lengths], dim=1),
    )
    left, right = (
        _FAR if edge is None else min(edge, _FAR) for edge in (window.left, window.right)
    )
    geometry = [rows.longest, columns.longest, zero, left, right, window.chunk, int(task.align_end)]
    return _forward(x, *seeds, spans, geometry, task.scale, task.dropout)[0]


def settings(dtype: torch.dtype, width: int, relative: bool) -> dict[str, Any]:
    """A variant's constants. They fit the 99 KB of shared memory of the smaller Ampere chips."""
    padded = next(size for size in WIDTHS if width <= size)
    load = padded * dtype.itemsize * (2 if relative else 1) * (2 if dtype.itemsize == 4 else 1)
    block = 64 if load <= 256 else 32 if load <= 1024 else 16
    return {"BLOCK": block, "WIDTH": padded, "RELATIVE": relative, "num_warps": 4, "num_stages": 1}


def _launch(name: str, side: int, results: list[Tensor], *arguments: Any) -> None:
    """Run a program over the blocks of the queries (side 0) or of the keys (side 1)."""
    require("triton", "gpu")
    from harken.ops.attention.kernel import programs

    x, query_seeds, key_seeds, spans, geometry, scale, dropout = arguments
    (_, heads, width), value_width, relative = x[0].shape, x[2].shape[2], len(x) == 5
    if not spans.is_cuda and not os.environ.get("TRITON_INTERPRET"):
        raise ValueError(f'attention_route("kernel") needs CUDA tensors, got {spans.device}')
    constants = settings(x[0].dtype, max(width, value_width), relative)
    grid = (len(spans) * heads, -(-geometry[side] // constants["BLOCK"]))
    if not all(grid):
        return
    tensors = *x, *(() if relative else x[:2]), query_seeds, key_seeds, spans, *results
    zero, *window = geometry[2:]
    sizes = heads, width, value_width, zero, len(tensors[4]), *window
    gain = 1 / (1 - dropout) if dropout < 1 else 0.0
    with torch.cuda.device(spans.device) if spans.is_cuda else contextlib.nullcontext():
        getattr(programs, name)[grid](
            *tensors, *sizes, dropout_threshold(dropout), scale, gain, **constants
        )


def _empty_results(x: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    rows = x[0].shape[:2]
    return x[2].new_empty(*rows, x[2].shape[2]), x[2].new_empty(rows, dtype=torch.float32)


_SCHEMA = (
    "Tensor[] x, Tensor query_seeds, Tensor key_seeds, Tensor spans, SymInt[] geometry, "
    "float scale, float dropout"
)


@torch.library.custom_op(
    "harken::kernel", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor)"
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = _empty_results(*arguments)
    _launch("forward", 0, list(results), *arguments)
    return results


@torch.library.custom_op(
    "harken::kernel_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor log_sums, {_SCHEMA}) -> Tensor[]",
)
def _backward(grad: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    x = arguments[0]
    grads = [torch.empty_like(t) for t in x[:4]]
    grads += [torch.zeros_like(table, dtype=torch.float32) for table in x[4:]]
    shared = [grad.contiguous(), log_sums, torch.empty_like(log_sums)]
    relative = grads[3:] or [grads[0], log_sums]
    _launch("backward_queries", 0, [*shared, grads[0], *relative], *arguments)
    _launch("backward_keys", 1, [*shared, *grads[1:3]], *arguments)
    return [t.to(grad.dtype) for t in grads]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[1:4], *inputs[0])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    log_sums, query_seeds, key_seeds, spans, *x = ctx.saved_tensors
    grads = _backward(grad, log_sums, x, query_seeds, key_seeds, spans, *ctx.options)
    return grads, *[None] * 6


_forward.register_autograd(_differentiate, setup_context=_save)
_forward.register_fake(_empty_results)
_backward.register_fake(lambda grad, log_sums, x, *rest: [torch.empty_like(t) for t in x])
