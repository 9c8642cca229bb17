"""A GRU on the CPU, where PyTorch has no fused kernel: time-major, with a shrinking batch.

Inputs are projected at once, both directions share each step's product, and the backward pass
leaves the weights' gradients to one product at its end.
"""

from typing import Any

import torch
from torch import Tensor

from harken.core.packed import Packed
from harken.ops.dispatch import at_least_float32, without_autocast
from harken.ops.linear import linear, outer_sum
from harken.ops.steps import steps_of


@without_autocast
def run_gru(x: Packed, weights: list[Tensor], state: Tensor) -> tuple[Packed, Tensor]:
    """As `recur`, with the four weights of each direction in a row."""
    plan = steps_of(x.layout)
    dtype = at_least_float32(x.values.dtype)
    frames, weights = x.values.to(dtype), [weight.to(dtype) for weight in weights]
    inputs = [
        linear(frames.index_select(0, rows), weight, bias)
        for rows, weight, bias in zip(plan.rows, weights[0::4], weights[2::4], strict=False)
    ]
    first = state[0].to(dtype).index_select(1, plan.ranked)
    recurrent = torch.stack(weights[1::4]), torch.stack(weights[3::4])
    states = _Steps.apply(plan.counts, first, *recurrent, *inputs)
    sides = zip(states[:, first.shape[1] :], plan.cells, strict=False)
    y = torch.cat([side.index_select(0, cells) for side, cells in sides], dim=1)
    final = states.index_select(1, plan.finals)[None]
    return Packed(y.to(x.values.dtype), x.layout), final.to(x.values.dtype)


class _Steps(torch.autograd.Function):
    """From projected inputs to all states, ``[directions, items + cells, hidden]``."""

    @staticmethod
    def forward(
        ctx: Any, counts: list[int], first: Tensor, weight: Tensor, bias: Tensor, *inputs: Tensor
    ) -> Tensor:
        sides, items, hidden = first.shape
        gates = torch.stack(inputs)
        # These become the reset and update gates, and the candidate.
        both, candidates = gates.split_with_sizes([2 * hidden, hidden], 2)
        states = first.new_empty(sides, items + gates.shape[1], hidden)
        states[:, :items] = first
        echoes = first.new_empty(candidates.shape)
        weight_t, bias = weight.mT.contiguous(), bias[:, None]
        parts = both, *both.chunk(2, 2), candidates, echoes, states[:, items:]
        old = first
        for count, *views in zip(
            counts, *(t.split_with_sizes(counts, 1) for t in parts), strict=True
        ):
            gate, reset, update, candidate, echo, new = views
            old = old if old.shape[1] == count else old[:, :count]
            for_gates, for_candidate = torch.baddbmm(bias, old, weight_t).split_with_sizes(
                [2 * hidden, hidden], 2
            )
            gate.add_(for_gates).sigmoid_()
            candidate.addcmul_(reset, echo.copy_(for_candidate)).tanh_()
            old = torch.lerp(candidate, old, update, out=new)
        ctx.counts = counts
        ctx.save_for_backward(weight, gates, echoes, states)
        return states

    @staticmethod
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the GRU's default CPU route has no second derivative. For create_graph=True, "
                "run the forward pass under torch.backends.mkldnn.flags(enabled=False)"
            )
        weight, gates, echoes, states = ctx.saved_tensors
        counts, items = ctx.counts, states.shape[1] - gates.shape[1]
        # A cell's old state lies as many cells back as the step before has items.
        back = torch.tensor([items, *counts[:-1]]).repeat_interleave(torch.tensor(counts))
        old = states.index_select(1, torch.arange(items, states.shape[1]) - back)
        reset, update, candidate = gates.chunk(3, 2)
        # What each gate's sum gets of its new state's gradient, found for all steps at once.
        slopes = torch.empty_like(gates)
        of_reset, of_update, of_echo = slopes.chunk(3, 2)
        of_candidate = torch.ops.aten.tanh_backward(1 - update, candidate)
        sigmoid_slope = torch.ops.aten.sigmoid_backward.grad_input
        sigmoid_slope(of_candidate * echoes, reset, grad_input=of_reset)
        sigmoid_slope(old - candidate, update, grad_input=of_update)
        torch.mul(of_candidate, reset, out=of_echo)
        grad = grad.clone(memory_format=torch.contiguous_format)
        grads = grad.split_with_sizes([items, *counts], 1)
        parts = grad[:, items:, None], slopes.unflatten(2, (3, -1)), slopes, update
        steps = zip(grads, grads[1:], *(t.split_with_sizes(counts, 1) for t in parts), strict=False)
        for before, now, broadcast, by_gate, slope, keep in reversed(list(steps)):
            by_gate.mul_(broadcast)
            before = before if before.shape == now.shape else before[:, : now.shape[1]]
            before.add_(torch.bmm(slope, weight).addcmul_(now, keep))
        grad_weight = torch.stack([outer_sum(*side) for side in zip(slopes, old, strict=True)])
        grad_bias = slopes.sum(1)
        torch.mul(of_candidate, grad[:, items:], out=of_echo)
        return None, grads[0], grad_weight, grad_bias, *slopes
