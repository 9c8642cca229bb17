"""The Triton back end. Triton is imported at its first call."""

import contextlib
import os
from typing import Any

import torch
from torch import Tensor

from harken.core.extras import require
from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.ops.attention.operator import (
    PASSES,
    Operands,
    Passes,
    Problem,
    empty_results,
    run_passes,
)
from harken.ops.attention.routes import chosen_route
from harken.ops.attention.task import Task
from harken.ops.dropout_masks import dropout_rule

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
WIDTHS = (64, 128)
# A window's edge that no item reaches, and that leaves room in 32 bits.
_FAR = 1 << 29


def supports(queries: Packed, keys: Packed, values: Packed, task: Task) -> bool:
    q, v = queries.values, values.values
    if task.needs_grid or not (q.is_cuda or chosen_route() == "kernel"):
        return False
    # The table's gradient is summed by atomic additions, in no fixed order.
    unordered = task.relative is not None and torch.are_deterministic_algorithms_enabled()
    return v.dtype in DTYPES and max(q.shape[2], v.shape[2]) <= WIDTHS[-1] and not unordered


def run(queries: Packed, keys: Packed, values: Packed, task: Task) -> Tensor:
    """It needs no length on the host but the longest."""
    return run_passes("kernel", values.values.dtype, queries, keys, values, task)


def settings(dtype: torch.dtype, width: int, relative: bool) -> dict[str, Any]:
    """A variant's constants. They fit the 99 KB of shared memory of the smaller Ampere chips."""
    padded = next(size for size in WIDTHS if width <= size)
    load = padded * dtype.itemsize * (2 if relative else 1) * (2 if dtype.itemsize == 4 else 1)
    block = 64 if load <= 256 else 32 if load <= 1024 else 16
    return {"BLOCK": block, "WIDTH": padded, "RELATIVE": relative, "num_warps": 4, "num_stages": 1}


def _forward(x: Operands, problem: Problem, keep: bool) -> tuple[Tensor, Tensor]:
    results = empty_results(*x)
    _launch("forward", problem.rows, x, problem, *results)
    return results


def _backward(
    grad: Tensor, x: Operands, problem: Problem, y: Tensor, log_sums: Tensor
) -> list[Tensor]:
    grads = [t.new_empty(t.shape) for t in x[:4] if t is not None]
    grads += [] if x.table is None else [log_sums.new_zeros(x.table.shape)]
    shared = grad.contiguous(), log_sums, torch.empty_like(log_sums)
    relative = grads[3:] or [grads[0], log_sums]
    _launch("backward_queries", problem.rows, x, problem, *shared, grads[0], *relative)
    _launch("backward_keys", problem.columns, x, problem, *shared, *grads[1:3])
    return [t.to(grad.dtype) for t in grads]


def _launch(name: str, side: Layout, x: Operands, problem: Problem, *results: Tensor) -> None:
    """Run a program over the blocks of one side: the queries or the keys."""
    require("triton", "gpu")
    from harken.ops.attention.kernel import programs

    rows, columns, window, align_end, scale, zero, dropout, *_ = problem
    (_, heads, width), value_width, device = x.queries.shape, x.values.shape[2], side.device
    if device.type != "cuda" and not os.environ.get("TRITON_INTERPRET"):
        raise ValueError(f'attention_route("kernel") needs CUDA tensors, got {device}')
    constants = settings(x.queries.dtype, max(width, value_width), x.table is not None)
    grid = (side.batch_size * heads, -(-side.longest // constants["BLOCK"]))
    if not all(grid):
        return
    # Without a term or dropout, any tensors of the right types and sizes will do.
    tensors = [(x.queries if t is None else t).contiguous() for t in x[:5]]
    seeds = (
        t.new_empty(t.shape[:2], dtype=torch.int32) if s is None else s
        for t, s in zip(tensors, x[5:], strict=False)
    )
    spans = rows.offsets, rows.lengths, columns.offsets, columns.lengths
    left, right = (_FAR if n is None else min(n, _FAR) for n in (window.left, window.right))
    sizes = heads, width, value_width, zero, len(tensors[4]), left, right, window.chunk
    threshold, factor = dropout_rule(dropout)
    options = int(align_end), threshold, scale, factor
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        getattr(programs, name)[grid](
            *tensors, *seeds, torch.stack(spans, 1), *results, *sizes, *options, **constants
        )


PASSES["kernel"] = Passes(_forward, _backward)
