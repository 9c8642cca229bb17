"""Join the tiles to autograd and to ``torch.compile``."""

from typing import Any

import torch
from torch import Tensor

from harken.core.packed import Packed
from harken.core.window import Window
from harken.ops.attention import tiles
from harken.ops.attention.plan import plan_tiles
from harken.ops.attention.task import Task
from harken.ops.attention.tiles import Operands, Tiling
from harken.ops.dispatch import at_least_float32, is_plain_cpu, needs_gradient
from harken.ops.dropout import draw_seeds


def attend_tiles(queries: Packed, keys: Packed, values: Packed, task: Task) -> Tensor:
    """Attend tile by tile, in float32 or better, and return the rows of the queries."""
    rows, columns, window = queries.layout, keys.layout, task.window
    dtype = at_least_float32(queries.values.dtype)
    q, k, v = (x.values.to(dtype) for x in (queries, keys, values))
    relative: Any = (None, None)
    seeds: Any = (None, None)
    zero = 0
    if task.relative is not None:
        relative = task.relative.queries.to(dtype), task.relative.table.to(dtype)
        zero = task.relative.zero
    if task.dropout:
        seeds = draw_seeds(*q.shape[:2], 1), draw_seeds(*k.shape[:2], 1)
    x = Operands(q, k, v, *relative, *seeds)
    if not is_plain_cpu(q):
        lengths = torch.stack([rows.lengths, columns.lengths])
        geometry = (window.left, window.right, window.chunk, task.align_end)
        y = _forward_operator(*x, lengths, *geometry, task.scale, zero, task.dropout)
        return y.to(values.values.dtype)
    fused = task.is_plain and k.shape[2] == v.shape[2] and not needs_gradient(*x)
    plan = rows.cached(
        ("tiles", columns.sizes, window, task.align_end, fused),
        lambda: plan_tiles(rows.sizes, columns.sizes, window, task.align_end, whole_items=fused),
    )
    tiling = Tiling(plan, task.scale, zero, task.dropout)
    if fused:
        y = tiles.forward_fused(x, tiling)
    elif needs_gradient(*x):
        y = _Attention.apply(tiling, *x)
    else:
        y, _ = tiles.forward(x, tiling, keep=False)
    return y.to(values.values.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiling: Tiling, *x: Any) -> Tensor:
        y, kept = tiles.forward(Operands(*x), tiling, keep=True)
        ctx.tiling = tiling
        ctx.save_for_backward(*x, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "attention's default CPU route has no second derivative. For create_graph=True, "
                'run the forward pass under harken.attention_route("grid")'
            )
        saved, count = ctx.saved_tensors, len(Operands._fields)
        grads = tiles.backward(grad, Operands(*saved[:count]), ctx.tiling, saved[count:])
        return None, *grads, *[None] * (count - len(grads))


# A compiled graph must not see the loop over lengths, or it is compiled again for each batch.
# Nor may selective checkpointing see the tiles' changes in place.
_SCHEMA = (
    "Tensor queries, Tensor keys, Tensor values, Tensor? relative_queries, Tensor? table, "
    "Tensor? query_seeds, Tensor? key_seeds, Tensor lengths, SymInt? left, SymInt? right, "
    "SymInt chunk, bool align_end, float scale, SymInt zero, float dropout"
)


def _unpack(arguments: tuple[Any, ...]) -> tuple[Operands, Tiling]:
    *x, lengths, left, right, chunk, align_end, scale, zero, dropout = arguments
    query_sizes, key_sizes = lengths.tolist()
    plan = plan_tiles(query_sizes, key_sizes, Window(left, right, chunk), align_end)
    return Operands(*x), Tiling(plan, scale, zero, dropout)


@torch.library.custom_op("harken::attend", mutates_args=(), schema=f"({_SCHEMA}) -> Tensor")
def _forward_operator(*arguments: Any) -> Tensor:
    return tiles.forward(*_unpack(arguments), keep=False)[0]


@torch.library.custom_op(
    "harken::attend_backward", mutates_args=(), schema=f"(Tensor grad, {_SCHEMA}) -> Tensor[]"
)
def _backward_operator(grad: Tensor, *arguments: Any) -> list[Tensor]:
    x, tiling = _unpack(arguments)
    return tiles.backward(grad, x, tiling, [None] * len(tiling.tiles))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    count = len(Operands._fields) + 1
    ctx.save_for_backward(*inputs[:count])
    ctx.options = inputs[count:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    arguments = (*ctx.saved_tensors, *ctx.options)
    grads = _backward_operator(grad, *arguments)
    return *grads, *[None] * (len(arguments) - len(grads))


_forward_operator.register_autograd(_differentiate, setup_context=_save)
_forward_operator.register_fake(lambda q, k, v, *rest: v.new_empty(q.shape[0], *v.shape[1:]))
_backward_operator.register_fake(
    lambda grad, *arguments: [t.new_empty(t.shape) for t in arguments[:5] if t is not None]
)
