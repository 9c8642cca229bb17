"""The CPU's back end, on the kernels of `harken.ops.cpu.attention`."""

import torch
from torch import Tensor

from harken.core.checks import check_mask
from harken.core.packed import Packed
from harken.core.torch_internals import is_exporting
from harken.ops import cpu
from harken.ops.attention.operator import PASSES, Operands, Passes, Problem, run_passes
from harken.ops.attention.task import Task
from harken.ops.dispatch import is_plain_cpu, needs_gradient

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def supports(queries: Packed, keys: Packed, values: Packed, task: Task) -> bool:
    """Up to 32 bits. Of the parts that are given for each pair, it takes a mask in inference."""
    x = queries.values, keys.values, values.values, *(task.relative or ())[:2]
    pairwise = task.bias, task.observe, task.extra, task.distances
    if not (cpu.ENABLED and x[0].is_cpu) or x[0].dtype not in _DTYPES or is_exporting():
        return False
    if any(part is not None for part in pairwise):
        return False
    if task.mask is not None:
        return is_plain_cpu(*x, task.mask) and not needs_gradient(*x)
    return torch.compiler.is_compiling() or is_plain_cpu(*x, watched=True)


def reads_shared_heads(queries: Packed, keys: Packed, values: Packed, task: Task) -> bool:
    """Only the forward kernel does: in the backward pass, each head's job owns its gradients."""
    if keys.values.shape[1] == queries.values.shape[1]:
        return True
    x = queries.values, keys.values, values.values, *(task.relative or ())[:2]
    return is_plain_cpu(*x) and not (task.dropout or needs_gradient(*x))


def run(queries: Packed, keys: Packed, values: Packed, task: Task) -> Tensor:
    half = queries.values.dtype == values.values.dtype == torch.bfloat16
    dtype = torch.bfloat16 if half else torch.float32
    return run_passes("fused", dtype, queries, keys, values, task)


def _forward(x: Operands, problem: Problem, keep: bool) -> tuple[Tensor, Tensor]:
    _check(x, problem)
    return cpu.attention.forward(x, problem, keep)


def _check(x: Operands, problem: Problem) -> None:
    """The kernels would read past a tensor that is smaller than its layout says."""
    rows, columns = problem[:2]
    q, k, v = x.queries.shape, x.keys.shape, x.values.shape
    key_rows = sum(columns.sizes)
    if columns.pitch is not None and columns.sizes:
        key_rows = (len(columns.sizes) - 1) * columns.pitch + columns.sizes[-1]
    if not (
        len(q) == len(k) == len(v) == 3
        and q[2] == k[2]
        and q[1] >= k[1] == v[1] > 0
        and q[1] % k[1] == 0
        and q[0] == sum(rows.sizes)
        and min(k[0], v[0]) >= key_rows
        and len(rows.sizes) == len(columns.sizes)
    ):
        raise ValueError(
            f"queries, keys and values must be [frames, heads, width], with lengths {rows.sizes} "
            f"and {columns.sizes}, got shapes {list(q)}, {list(k)} and {list(v)}"
        )
    if x.table is not None and x.relative_queries is not None and q[0] and key_rows:
        past, future = (columns, rows) if problem.align_end else (rows, columns)
        table, zero = x.table.shape, problem.zero
        covered = max(past.sizes) - 1 <= zero <= table[0] - max(future.sizes)
        if not (covered and table[1:] == q[1:] and x.relative_queries.shape == q):
            raise ValueError(
                f"the relative term needs queries of {list(q)} and a table of such heads, with "
                f"{max(past.sizes) - 1} rows before zero={zero} and {max(future.sizes) - 1} after "
                f"it, got {list(x.relative_queries.shape)} and {list(table)}"
            )
    if problem.mask is not None:
        check_mask("mask", problem.mask)
        items, heads, queries, keys = shape = problem.mask.shape
        if not (
            items in (1, len(rows.sizes))
            and heads in (1, q[1])
            and (queries == 1 or queries >= rows.longest)
            and (keys == 1 or keys >= columns.longest)
        ):
            raise ValueError(f"mask must cover [batch, heads, queries, keys], got {list(shape)}")


PASSES["fused"] = Passes(_forward, lambda *arguments: cpu.attention.backward(*arguments))
