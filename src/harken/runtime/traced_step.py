"""A stream's step as a function of tensors alone, which can be exported."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from harken.core.errors import Unsupported
from harken.core.history import History, State
from harken.core.layout import Layout
from harken.core.packed import Packed, as_packed
from harken.runtime.streaming import Stream


class TracedStep(nn.Module):
    """Takes padded whole chunks and a state, and returns frames, their lengths and a new state.

    Each tensor of the state is ``[batch, ...]``, and all zeros begin a stream.
    """

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.module, self._stream = stream.evaluated(), stream

    def forward(self, x: Tensor, lengths: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        history = _BatchHistory(self._stream, state)
        y = self._stream.run(self.module, as_packed(x, lengths), history)
        return y.layout.pad(y.values, y.layout.padded_length), y.lengths, history.new


class _BatchHistory(History):
    """Keeps a fixed number of frames for all items, of which the last ones are real."""

    def __init__(self, stream: Stream, old: State) -> None:
        super().__init__(stream.names, [], {})
        self.old, self.new = old, State()

    def admit(self, x: Packed) -> Packed:
        starts = self.old.get("time", torch.zeros_like(x.lengths))
        self.new["time"] = starts + x.lengths
        return Packed(x.values, x.layout.starting_at(starts, streaming=True))

    def extend(self, owner: nn.Module, x: Packed, frames: int | None) -> Packed:
        if frames is None:
            raise Unsupported(
                "an exported stream needs a window with a left edge, to fix its state"
            )
        if not frames:
            return x
        key, layout = self._key(owner), x.layout
        assert layout.starts is not None
        zeros = x.values.new_zeros(layout.batch_size, frames, *x.values.shape[1:])
        grid = torch.cat([self.old.get(key, zeros), layout.pad(x.values)], dim=1)
        items = torch.arange(layout.batch_size, device=layout.device)[:, None]
        last = layout.lengths[:, None] + torch.arange(frames, device=layout.device)
        self.new[key] = grid[items, last]
        counts = layout.starts.clamp(max=frames)
        both = Layout.from_lengths(counts + layout.lengths, grid.shape[1])
        return Packed(grid[both.items, both.positions + (frames - counts)[both.items]], both)

    def carry(
        self, owner: nn.Module, first: Tensor, step: Callable[[Tensor], tuple[Packed, Tensor]]
    ) -> Packed:
        key, zeros = self._key(owner), first.expand(self.new["time"].shape[0], *first.shape)
        y, self.new[key] = step(self.old.get(key, zeros))
        return y

    def settle(self, x: Packed, beside: Packed) -> Packed:
        return x
