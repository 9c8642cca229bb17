"""One recurrent layer over packed items."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken.core.devices import integers
from harken.core.groups import length_groups, map_groups
from harken.core.packed import Packed, pack
from harken.core.torch_internals import is_exporting
from harken.ops import cpu
from harken.ops.dispatch import autocast_dtype
from harken.ops.items import State, scan
from harken.ops.pooling import pool
from harken.ops.recurrent_fused import recur_fused
from harken.ops.rounding import round_rows
from harken.ops.steps import steps_of

# Drives a gate's sigmoid to exactly zero or one, and fits float16.
_SHUT = 10_000


def recur(x: Packed, layer: nn.RNNBase, state: Tensor | None = None) -> tuple[Packed, Tensor]:
    """Run a one-layer, batch-first module on each item alone.

    Returns the outputs, directions side by side, and the final state. A state is
    ``[parts, directions, batch, hidden]``: an LSTM's parts are its output and its cell, and the
    others have one. An empty item keeps its state.
    """
    layout, lstm = x.layout, isinstance(layer, nn.LSTM)
    ends = ("", "_reverse") if layer.bidirectional else ("",)
    weights = [weight for end in ends for weight in _weights(layer, end)]
    zeros = state is None
    if state is None:
        state = x.values.new_zeros(1 + lstm, len(ends), layout.batch_size, layer.hidden_size)
    if is_exporting():
        return _recur_traced(x, weights, state, layer.mode)
    if torch.compiler.is_compiling():  # PyTorch compiles no recurrent kernel.
        return torch.compiler.disable(recur)(x, layer, state)
    _check(x, weights, state, layer.mode)
    if isinstance(layer, nn.RNN):
        if not layout.total:
            return x.with_values(F.linear(x.values, torch.cat(weights[::4]))), state
        return _recur_packed(x, weights, state, layer.mode)
    if layout.total and cpu.takes(x.values, state, *weights):
        # Autocast lowers the type of PyTorch's LSTM, but not of its GRU.
        dtype = autocast_dtype(x.values) if lstm else x.values.dtype
        return recur_fused(x, weights, state, _recur_plain, dtype)
    if layout.total and x.values.is_cuda:
        return _recur_packed(x, weights, state, layer.mode)
    return _recur_plain(x, weights, state, zeros)


def _weights(layer: nn.RNNBase, direction: str) -> list[Tensor]:
    weights = [getattr(layer, f"weight_{side}_l0{direction}") for side in ("ih", "hh")]
    if layer.bias:
        return weights + [getattr(layer, f"bias_{side}_l0{direction}") for side in ("ih", "hh")]
    return weights + [weight.new_zeros(len(weight)) for weight in weights]


def _check(x: Packed, weights: list[Tensor], state: Tensor, mode: str) -> None:
    """Neither harken's kernel nor PyTorch's checks all of these."""
    hidden, sides, layout = weights[1].shape[-1], len(weights) // 4, x.layout
    gates, parts = {"LSTM": 4, "GRU": 3}.get(mode, 1) * hidden, 1 + (mode == "LSTM")
    width = weights[0].shape[-1]
    shapes = [(sum(layout.sizes), width), (parts, sides, layout.batch_size, hidden)]
    shapes += [(gates, width), (gates, hidden), (gates,), (gates,)] * sides
    given = [tuple(t.shape) for t in (x.values, state, *weights)]
    if given != shapes:
        raise ValueError(f"frames, state and weights must have the shapes {shapes}, got {given}")


def _recur_plain(
    x: Packed, weights: list[Tensor], state: Tensor, zeros: bool = False
) -> tuple[Packed, Tensor]:
    # On the padded grid, an LSTM that reads backwards can carry only zeros through the padding.
    if x.layout.total and state.shape[:2] == (2, 2) and not zeros:
        return _recur_packed(x, weights, state, "LSTM")

    def run(x: Packed, states: Packed) -> list[Packed]:
        y, final = _recur_padded(x, weights, states.values.movedim(0, 2))
        return [y, states.with_values(final.movedim(2, 0))]

    groups = length_groups(x.layout, slack=2.5, overhead=1024)
    y, final = map_groups(run, groups, x, pack(state.movedim(2, 0)[:, None]))
    return x.with_values(y), final.movedim(0, 2)


def _recur_padded(x: Packed, weights: list[Tensor], state: Tensor) -> tuple[Packed, Tensor]:
    """The plain route. One more input channel marks the padding, and there holds the state."""
    layout, lstm, hidden = x.layout, len(state) == 2, state.shape[3]
    length = max(round_rows(layout.longest) if lstm else layout.longest, 1)
    exact = layout.uniform and length == layout.longest
    grid = layout.pad(x.values, length)
    if not exact:
        padding = torch.arange(length, device=layout.device) >= layout.lengths[:, None]
        grid = torch.cat([grid, padding[..., None].to(grid.dtype)], dim=2)
        # An LSTM's first gates are input and forget; a GRU's second one keeps the old state.
        gates = [-_SHUT, _SHUT, 0, 0] if lstm else [0, _SHUT, 0]
        column = (
            integers(gates, layout.device)
            .to(weights[0].dtype)[:, None]
            .expand(-1, hidden)
            .reshape(-1, 1)
        )
        weights = [w if i % 4 else torch.cat([w, column], dim=1) for i, w in enumerate(weights)]
    options = True, 1, 0.0, torch.is_grad_enabled(), len(weights) == 8, True
    if not lstm:
        y, final = torch.gru(grid, state[0], weights, *options)
        return Packed(layout.unpad(y), layout), final[None]
    y, last, cell = torch.lstm(grid, state.unbind(), weights, *options)
    if not exact:
        # Past an item's end the cell stays, but the output goes on changing.
        ends = (layout.lengths - 1).clamp(min=0)[:, None, None].expand(-1, 1, hidden)
        last = torch.cat([y[..., :hidden].gather(1, ends).transpose(0, 1), last[1:]])
        last = torch.where(layout.lengths[:, None] > 0, last, state[0])
    return Packed(layout.unpad(y), layout), torch.stack([last, cell])


def _recur_packed(
    x: Packed, weights: list[Tensor], state: Tensor, mode: str
) -> tuple[Packed, Tensor]:
    """PyTorch's own packed form, which reaches cuDNN. Empty items stay out of it."""
    steps, lstm = steps_of(x.layout), len(state) == 2
    counts = torch.tensor(steps.counts, device="cpu")
    frames = x.values.index_select(0, steps.rows[0])
    ranked = state.index_select(2, steps.ranked)
    first = ranked[:, :, : steps.counts[0]].contiguous()
    options = True, 1, 0.0, torch.is_grad_enabled(), len(weights) == 8
    run = getattr(torch, mode.lower())
    y, *last = run(frames, counts, first.unbind() if lstm else first[0], weights, *options)
    final = torch.cat([torch.stack(last), ranked[:, :, steps.counts[0] :]], dim=2).index_select(
        2, steps.ranks
    )
    return x.with_values(y.index_select(0, steps.cells[0])), final


def _recur_traced(
    x: Packed, weights: list[Tensor], state: Tensor, mode: str
) -> tuple[Packed, Tensor]:
    """Under export PyTorch's kernels would fix the length, so the loop is spelled out."""
    layout, outputs, finals = x.layout, [], []
    mirrored = layout.reversed_rows
    for side in range(state.shape[1]):
        weight, recurrent, bias, recurrent_bias = weights[4 * side : 4 * side + 4]
        inputs = x.with_values(F.linear(x.values[mirrored] if side else x.values, weight, bias))
        first = tuple(part.clone() for part in state[:, side])
        steps = scan(partial(_step, mode), inputs, first, (recurrent, recurrent_bias))
        outputs.append(steps[0].values[mirrored] if side else steps[0].values)
        finals.append(torch.stack([pool(part, "last") for part in steps]))
    final = torch.where(layout.lengths[:, None] > 0, torch.stack(finals, dim=1), state)
    return x.with_values(torch.cat(outputs, dim=1)), final


def _step(mode: str, inputs: Tensor, state: State, weights: State) -> tuple[State, State]:
    recurrent = F.linear(state[0], *weights)
    if mode.startswith("RNN"):
        state = ((torch.tanh if mode == "RNN_TANH" else torch.relu)(inputs + recurrent),)
    elif mode == "LSTM":
        admit, keep, candidate, emit = (inputs + recurrent).chunk(4, 1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        state = emit.sigmoid() * cell.tanh(), cell
    else:
        reset, update, _ = (inputs + recurrent).sigmoid().chunk(3, 1)
        candidate = (inputs.chunk(3, 1)[2] + reset * recurrent.chunk(3, 1)[2]).tanh()
        state = (candidate + update * (state[0] - candidate),)
    return state, state
