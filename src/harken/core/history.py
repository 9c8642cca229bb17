"""What layers remember from one step of a stream to the next."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from harken.core.layout import Layout
from harken.core.packed import Packed

State = dict[str, Tensor]


class History:
    """One step of a batch of streams: it reads each item's old state and writes a new one.

    States are plain tensors, named after the layers of ``root``. Old states are never changed,
    so a step can be repeated. None starts a new stream.

    Attributes:
        states: The new states, complete once the step has run.
    """

    def __init__(self, root: nn.Module, states: Sequence[State | None]) -> None:
        self._names = {module: name for name, module in root.named_modules()}
        self._old = [state or {} for state in states]
        self._calls: Counter[str] = Counter()
        self.states: list[State] = [{} for _ in states]

    def admit(self, x: Packed) -> Packed:
        """Mark ``x`` as the frames that follow those which the states have seen."""
        starts = [int(state.get("time", 0)) for state in self._old]
        for state, start, size in zip(self.states, starts, x.layout.sizes, strict=True):
            state["time"] = torch.tensor(start + size)
        times = torch.tensor(starts, dtype=torch.long, device=x.values.device)
        return Packed(x.values, x.layout.starting_at(times, streaming=True))

    def extend(self, owner: nn.Module, x: Packed, frames: int | None) -> Packed:
        """Put each item's remembered frames before ``x``, and remember the last ``frames``."""
        key = self._key(owner)
        news = x.values.split_with_sizes(x.layout.sizes)
        items = [(state.get(key, new[:0]), new) for state, new in zip(self._old, news, strict=True)]
        sizes = [old.shape[0] + new.shape[0] for old, new in items]
        values = torch.cat([part for item in items for part in item]) if items else x.values
        for state, item in zip(self.states, values.split_with_sizes(sizes), strict=True):
            first = 0 if frames is None else max(item.shape[0] - frames, 0)
            # A copy, or saving one stream's state would save its neighbours' frames too.
            state[key] = item[first:].detach().clone()
        layout = x.layout.cached(
            ("history", *sizes), lambda: Layout.from_sizes(sizes, values.device)
        )
        return Packed(values, layout)

    def _key(self, owner: nn.Module) -> str:
        # Counting calls keeps apart the uses of a layer that is shared.
        name = self._names[owner]
        self._calls[name] += 1
        return f"{name}#{self._calls[name]}"
