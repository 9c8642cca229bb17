"""A loop over time, from which the items that have ended drop out."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from harken.core.devices import integers
from harken.core.packed import Packed
from harken.core.torch_internals import is_exporting, scan_in_graph

State = tuple[Tensor, ...]

# Each small output that is kept can split a freed block, so that the heap grows at every step.
_JOINED_STEPS = 32


def scan(
    step: Callable[[Tensor, State, State], tuple[State, State]],
    x: Packed,
    state: State,
    constants: State,
) -> list[Packed]:
    """Run ``outputs, state = step(frames, state, constants)`` over time, and pack the outputs.

    Every tensor has the batch as its first axis. An item that has ended leaves the batch.
    """
    layout = x.layout
    if is_exporting():
        return _scan_traced(step, x, state, constants)
    sizes = layout.sizes
    order = sorted(range(len(sizes)), key=lambda item: -sizes[item])
    ranked = integers(order, layout.device)
    state, constants = (tuple(t.index_select(0, ranked) for t in ts) for ts in (state, constants))
    # Without frames there is still one step, on no items, so that weights get their gradients.
    ascending = sorted(sizes)
    counts = [len(sizes) - bisect_right(ascending, time) for time in range(max(layout.longest, 1))]
    firsts = integers([0, *accumulate(counts)], layout.device)
    rows = firsts[layout.positions] + ranked.argsort()[layout.items]
    outputs, alive = [], len(order)
    for time, frames in enumerate(x.values.index_select(0, rows.argsort()).split(counts)):
        if counts[time] < alive:
            alive = counts[time]
            state, constants = (tuple(t[:alive] for t in ts) for ts in (state, constants))
        output, state = step(frames, state, constants)
        outputs.append(output)
        if time % _JOINED_STEPS == _JOINED_STEPS - 1:
            outputs[-_JOINED_STEPS:] = [
                tuple(map(torch.cat, zip(*outputs[-_JOINED_STEPS:], strict=True)))
            ]
    return [
        Packed(torch.cat(ys).index_select(0, rows), layout) for ys in zip(*outputs, strict=True)
    ]


def _scan_traced(
    step: Callable[[Tensor, State, State], tuple[State, State]],
    x: Packed,
    state: State,
    constants: State,
) -> list[Packed]:
    def body(state: State, frame: Tensor) -> tuple[State, State]:
        output, state = step(frame, state, constants)
        # The operator allows no aliases among its results.
        return tuple(t.clone() for t in state), tuple(t.clone() for t in output)

    # With gradients, the operator would trace a backward pass too, which fixes the sizes.
    with torch.no_grad():
        _, outputs = scan_in_graph(body, state, x.layout.pad(x.values).transpose(0, 1))
    return [Packed(x.layout.unpad(y.transpose(0, 1)), x.layout) for y in outputs]
