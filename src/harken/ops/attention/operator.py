"""Join the back ends that write their own backward pass to autograd and to ``torch.compile``."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.core.window import Window
from harken.ops.attention.task import Task
from harken.ops.dispatch import is_plain, needs_gradient
from harken.ops.dropout import draw_seeds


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


class Passes(NamedTuple):
    """What such a back end provides.

    Attributes:
        forward: Gives the output, each row's log-sum if ``backward`` reads it, and if asked to
            keep any, more tensors that spare ``backward`` work.
        backward: From the output's gradient and those, gives the gradients of the operands.
    """

    forward: Callable[[Operands, Problem, bool], tuple[Tensor, Tensor, list[Tensor | None]]]
    backward: Callable[[Tensor, Operands, Problem, Tensor, Sequence[Tensor | None]], list[Tensor]]


PASSES: dict[str, Passes] = {}


def run_passes(
    name: str, dtype: torch.dtype, queries: Packed, keys: Packed, values: Packed, task: Task
) -> Tensor:
    """Attend in ``dtype`` with ``PASSES[name]``, and return the rows of the queries."""
    relative: Any = task.relative or (None, None, 0)
    q, k, v = (x.values.to(dtype) for x in (queries, keys, values))
    term = (None if t is None else t.to(dtype) for t in relative[:2])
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
        y, _, _ = PASSES[name].forward(x, Problem(rows, columns, window, *options), False)
    return y.to(values.values.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, problem: Problem, *x: Any) -> Tensor:
        y, log_sums, kept = passes.forward(Operands(*x), problem, True)
        ctx.passes, ctx.problem = passes, problem
        ctx.save_for_backward(log_sums, *x, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "this attention route has no second derivative. For create_graph=True, "
                'run the forward pass under harken.attention_route("grid")'
            )
        (log_sums, *saved), count = ctx.saved_tensors, len(Operands._fields)
        x = Operands(*saved[:count])
        grads = ctx.passes.backward(grad, x, ctx.problem, log_sums, saved[count:])
        return None, None, *grads, *[None] * (count - len(grads))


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
    return PASSES[arguments[-1]].forward(*_unpack(arguments), False)[:2]


@torch.library.custom_op(
    "harken::attend_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor log_sums, {_SCHEMA}) -> Tensor[]",
)
def _backward(grad: Tensor, log_sums: Tensor, *arguments: Any) -> list[Tensor]:
    return PASSES[arguments[-1]].backward(grad, *_unpack(arguments), log_sums, ())


def empty_results(
    queries: Tensor, keys: Tensor, values: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    """Room for the output and the log-sums."""
    rows = queries.shape[:2]
    return values.new_empty(*rows, values.shape[2]), values.new_empty(rows, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grads = _backward(grad, *ctx.saved_tensors, *ctx.options)
    return *grads, *[None] * (_TENSORS + len(ctx.options) - len(grads))


_forward.register_autograd(_differentiate, setup_context=_save)
_forward.register_fake(empty_results)
_backward.register_fake(
    lambda grad, log_sums, *x: [t.new_empty(t.shape) for t in x[:5] if t is not None]
)
