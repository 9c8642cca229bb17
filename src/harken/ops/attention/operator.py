"""Join the back ends that write their own backward pass to autograd and to ``torch.compile``."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harken.core.layout import Layout
from harken.core.masks import with_four_axes
from harken.core.packed import Packed
from harken.core.window import Window
from harken.ops.attention import grid
from harken.ops.attention.routes import attention_route
from harken.ops.attention.task import Relative, Task
from harken.ops.dispatch import is_plain, needs_gradient, needs_plain_backward, plain_gradients
from harken.ops.dropout_masks import draw_seeds


class Operands(NamedTuple):
    """The tensors of one attention, each ``[rows, heads, width]``. Seeds have a width of 1."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    relative_queries: Tensor | None
    table: Tensor | None
    query_seeds: Tensor | None
    key_seeds: Tensor | None


class Problem(NamedTuple):
    """Its layouts, and the other parts of its `Task`."""

    rows: Layout
    columns: Layout
    window: Window
    align_end: bool
    scale: float
    zero: int
    dropout: float
    mask: Tensor | None = None
    rounded: bool = False


class Passes(NamedTuple):
    """What such a back end provides.

    Attributes:
        forward: Gives the output and each row's log-sum, which it may skip unless told to keep it.
        backward: From the output's gradient and those two, gives the gradients of the operands.
    """

    forward: Callable[[Operands, Problem, bool], tuple[Tensor, Tensor]]
    backward: Callable[[Tensor, Operands, Problem, Tensor, Tensor], list[Tensor]]


PASSES: dict[str, Passes] = {}


def run_passes(
    name: str, dtype: torch.dtype, queries: Packed, keys: Packed, values: Packed, task: Task
) -> Tensor:
    """Attend in ``dtype`` with ``PASSES[name]``, and return the rows of the queries."""
    relative: Any = task.relative or (None, None, 0)
    given = queries.values, keys.values, values.values, *relative[:2]
    cast: Any = [t if t is None or t.dtype == dtype else t.to(dtype) for t in given]
    q, k, v, *term = cast
    seeds = (draw_seeds(*t.shape[:2], 1, device=t.device) if task.dropout else None for t in (q, k))
    x = Operands(q, k, v, *term, *seeds)
    rows, columns, window = queries.layout, keys.layout, task.window
    options = task.align_end, task.scale, relative[2], task.dropout
    if not is_plain(q):
        sizes = (
            rows.longest,
            columns.longest,
            columns.pitch,
            window.left,
            window.right,
            window.chunk,
        )
        y, _ = _forward(*x, rows.lengths, columns.lengths, *sizes, *options, name)
    elif needs_gradient(*x):
        y = _Attention.apply(PASSES[name], Problem(rows, columns, window, *options), *x)
    else:
        mask = None if task.mask is None else with_four_axes(task.mask)
        y, _ = PASSES[name].forward(
            x, Problem(rows, columns, window, *options, mask, task.rounded), False
        )
    return y if dtype == given[2].dtype else y.to(given[2].dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, problem: Problem, *x: Any) -> Tensor:
        y, log_sums = passes.forward(Operands(*x), problem, True)
        ctx.passes, ctx.problem = passes, problem
        ctx.save_for_backward(y, log_sums, *x)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, log_sums, *x = ctx.saved_tensors
        if needs_plain_backward(grad):
            return None, None, *plain_gradients(partial(_on_grid, ctx.problem), x, grad)
        grads = ctx.passes.backward(grad, Operands(*x), ctx.problem, y, log_sums)
        return None, None, *grads, *[None] * (len(x) - len(grads))


def _on_grid(problem: Problem, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    if problem.dropout:
        raise RuntimeError(
            "with dropout, this attention route has no second derivative and no batched gradient. "
            'Run the forward pass under harken.attention_route("grid")'
        )
    relative = None if rest[0] is None else Relative(rest[0], rest[1], problem.zero)
    task = Task(problem.scale, problem.window, problem.align_end, relative)
    with attention_route("grid"):
        keys, values = Packed(k, problem.columns), Packed(v, problem.columns)
        return grid.run(Packed(q, problem.rows), keys, values, task)


# A compiled graph must not see the loop over lengths, or it is compiled again for each batch.
# Nor may selective checkpointing see changes in place.
_SCHEMA = (
    "Tensor queries, Tensor keys, Tensor values, Tensor? relative_queries, Tensor? table, "
    "Tensor? query_seeds, Tensor? key_seeds, Tensor query_lengths, Tensor key_lengths, "
    "SymInt most_queries, SymInt most_keys, SymInt? pitch, SymInt? left, SymInt? right, "
    "SymInt chunk, bool align_end, float scale, SymInt zero, float dropout, str name"
)
_TENSORS = len(Operands._fields) + 2


def _unpack(arguments: tuple[Any, ...]) -> tuple[Operands, Problem]:
    *x, query_lengths, key_lengths = arguments[:_TENSORS]
    most_queries, most_keys, pitch, left, right, chunk, *options, _ = arguments[_TENSORS:]
    rows = Layout(query_lengths, len(x[0]), most_queries)
    columns = Layout(key_lengths, len(x[1]), most_keys, pitch=pitch)
    return Operands(*x), Problem(rows, columns, Window(left, right, chunk), *options)


@torch.library.custom_op(
    "harken::attend", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor)"
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return PASSES[arguments[-1]].forward(*_unpack(arguments), True)


@torch.library.custom_op(
    "harken::attend_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor y, Tensor log_sums, {_SCHEMA}) -> Tensor[]",
)
def _backward(grad: Tensor, y: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    return PASSES[arguments[-1]].backward(grad, *_unpack(arguments), y, log_sums)


def empty_results(
    queries: Tensor, keys: Tensor, values: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    """Room for the output and the log-sums."""
    rows = queries.shape[:2]
    return values.new_empty(*rows, values.shape[2]), values.new_empty(rows, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grads = _backward(grad, *ctx.saved_tensors, *ctx.options)
    return *grads, *[None] * (_TENSORS + len(ctx.options) - len(grads))


_forward.register_autograd(_differentiate, setup_context=_save)
_forward.register_fake(empty_results)
_backward.register_fake(
    lambda grad, y, log_sums, *x: [t.new_empty(t.shape) for t in x[:5] if t is not None]
)
