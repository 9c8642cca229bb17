"""The CPU's route for an LSTM or a GRU: all inputs in one product, then the steps in a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.ops import cpu
from harken.ops.dispatch import (
    needs_gradient,
    needs_plain_backward,
    plain_gradients,
    without_autocast,
)
from harken.ops.linear import linear, outer_sum

Plain = Callable[[Packed, list[Tensor], Tensor], tuple[Packed, Tensor]]


@without_autocast
def recur_fused(
    x: Packed, weights: list[Tensor], state: Tensor, plain: Plain, dtype: torch.dtype
) -> tuple[Packed, Tensor]:
    """As `recur`, in float32, with the four weights of each direction in a row."""
    tensors = [t.float() for t in (x.values, state, *weights)]
    if needs_gradient(*tensors):
        y, final = _Recurrence.apply(x.layout, plain, *tensors)
    else:
        y, final, *_ = _forward(x.layout, False, *tensors)
    return Packed(y.to(dtype), x.layout), final.to(dtype)


def _joined(weights: Any, number: int) -> Tensor:
    return weights[number] if len(weights) == 4 else torch.cat(weights[number::4])


def _forward(layout: Layout, keep: bool, x: Tensor, state: Tensor, *weights: Tensor) -> Any:
    gates = linear(x, _joined(weights, 0), _joined(weights, 2))
    recurrent = _joined(weights, 1), _joined(weights, 3)
    return cpu.recurrence.forward(gates, layout, *recurrent, state, keep)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, plain: Plain, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        y, final, *saved = _forward(layout, True, *inputs)
        ctx.layout, ctx.plain = layout, plain
        ctx.save_for_backward(*saved, *inputs)
        return y, final

    @staticmethod
    @without_autocast
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gates, cells, previous, x, state, *weights = ctx.saved_tensors

        def plain(x: Tensor, state: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
            y, final = ctx.plain(Packed(x, ctx.layout), list(weights), state)
            return y.values, final

        if needs_plain_backward(*grads):
            return None, None, *plain_gradients(plain, (x, state, *weights), grads)
        grad_state, grad_gates, grad_candidates = cpu.recurrence.backward(
            grads, ctx.layout, _joined(weights, 1), state, gates, cells, previous
        )
        sides = len(weights) // 4
        pairs = zip(grad_gates.chunk(sides, 1), previous.chunk(sides, 1), strict=True)
        of_recurrent = [outer_sum(*pair) for pair in pairs]
        of_bias = of_recurrent_bias = grad_gates.sum(0)
        if grad_candidates is not None:
            by_gate = grad_gates.view(len(x), sides, 3, -1)
            by_gate[:, :, 2] = grad_candidates.view(len(x), sides, -1)
            of_bias = grad_gates.sum(0)
        grad_x = linear(grad_gates, _joined(weights, 0).T) if ctx.needs_input_grad[2] else None
        of_weight = outer_sum(grad_gates, x).chunk(sides)
        of_biases = of_bias.chunk(sides), of_recurrent_bias.clone().chunk(sides)
        by_side = zip(of_weight, of_recurrent, *of_biases, strict=True)
        return None, None, grad_x, grad_state, *(grad for side in by_side for grad in side)
