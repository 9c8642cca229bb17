"""The states of a stream's step and of an exported one, under the names of their layers."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.errors import Unsupported
from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.core.recorder import original
from harken.core.state import State
from harken.core.storage import compact, tight

ItemState = dict[str, Tensor]
Names = Mapping[nn.Module, str]

_SPARE_FRAMES = 16


class StreamState(State):
    """One step of a batch of streams. It never changes what earlier steps have given out."""

    ends: Sequence[int] | None = ()

    def __init__(
        self, names: Names, entries: dict[str, Any], constants: Any, spare: int = 0
    ) -> None:
        super().__init__(entries, constants, spare)
        self._names, self._successors = names, [_SPARE_FRAMES]

    @classmethod
    def of_items(cls, names: Names, items: Sequence[ItemState], constants: Any) -> StreamState:
        """Streams that have not stepped together. They may not again, so they get no spare rows."""
        keys = {key for item in items for key in item if "#" in key}
        return cls(names, {key: [item.get(key) for item in items] for key in keys}, constants)

    def next(self) -> StreamState:
        """The following step of the same streams. Only the first may write to the spare rows."""
        try:
            spare = self._successors.pop()
        except IndexError:
            spare = 0
        return StreamState(self._names, dict(self.entries), self.constants, spare)

    def items(self) -> list[ItemState]:
        """Each stream's tensors, whose storage holds nothing of its neighbours.

        Streams that step together share a buffer. Others get copies, which keep no batch alive.
        """
        own = tight if self.spare else compact
        columns = (
            x.unbind() if isinstance(x, Packed | Tensor) else x for x in self.entries.values()
        )
        return [
            {key: own(x) for key, x in zip(self.entries, row, strict=True) if x is not None}
            for row in zip(*columns, strict=True)
        ]

    def _key(self, owner: Hashable) -> Any:
        return "{}#{}".format(*super()._key(self._names[original(owner)]))  # type: ignore[arg-type]


class TracedState(StreamState):
    """Each entry is one ``[batch, ...]`` tensor of a fixed size, whose last frames are real."""

    ends = None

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
        grid = torch.cat([self.entries.get(key, zeros), layout.pad(x.values)], dim=1)
        items = torch.arange(layout.batch_size, device=layout.device)[:, None]
        last = layout.lengths[:, None] + torch.arange(frames, device=layout.device)
        self.entries[key] = grid[items, last]
        counts = layout.starts.clamp(max=frames)
        both = Layout.from_lengths(counts + layout.lengths, grid.shape[1])
        return Packed(grid[both.items, both.positions + (frames - counts)[both.items]], both)

    append = extend
