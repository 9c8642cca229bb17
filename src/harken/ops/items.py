"""Operations that need each item whole."""

from collections.abc import Callable

import torch
from torch import Tensor

from harken.core.packed import Packed
from harken.core.torch_internals import is_exporting, scan_in_graph
from harken.ops.dispatch import is_plain_cpu

State = tuple[Tensor, ...]

# Shorter items than this cost more to visit one by one than to pad.
_MIN_MEAN_LENGTH = 48


def map_items(function: Callable[..., Tensor], *inputs: Packed) -> Packed:
    """Apply a function of ``[batch, time, ...]`` tensors, which zero padding must not affect."""
    layout = inputs[0].layout
    if (
        layout.uniform
        or not is_plain_cpu(*(x.values for x in inputs))
        or layout.total < _MIN_MEAN_LENGTH * layout.batch_size
    ):
        return Packed(layout.unpad(function(*(layout.pad(x.values) for x in inputs))), layout)
    items = zip(*(x.values[None].split_with_sizes(layout.sizes, 1) for x in inputs), strict=True)
    return Packed(torch.cat([function(*item).squeeze(0) for item in items]), layout)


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
    ranked = torch.tensor(order, dtype=torch.long, device=layout.device)
    state, constants = (tuple(t.index_select(0, ranked) for t in ts) for ts in (state, constants))
    # Without frames there is still one step, on no items, so that weights get their gradients.
    frames = layout.pad(x.values, max(layout.longest, 1)).index_select(0, ranked).unbind(1)
    outputs, alive, firsts = [], len(order), [0]
    for time, frame in enumerate(frames):
        before = alive
        while alive and sizes[order[alive - 1]] <= time:
            alive -= 1
        if alive < before:
            state, constants = (tuple(t[:alive] for t in ts) for ts in (state, constants))
        output, state = step(frame[:alive], state, constants)
        outputs.append(output)
        firsts.append(firsts[-1] + alive)
    rows = ranked.new_tensor(firsts)[layout.positions] + ranked.argsort()[layout.items]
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
