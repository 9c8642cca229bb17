"""What layers remember from one step of a stream to the next."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor, nn

from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.core.recorder import original

State = dict[str, Tensor]

# A steady stream repeats a few small layouts. One that sees all of its past never repeats any.
_MAX_LAYOUTS = 32
_MAX_FRAMES = 1024


class History:
    """One step of a batch of streams: it reads each item's old state and writes a new one.

    States are plain tensors, under the ``names`` of the layers. Old states are never changed, so
    a step can be repeated. ``layouts`` lasts from step to step.

    Attributes:
        states: The new states, complete once the step has run. They are views of the batch.
    """

    def __init__(
        self,
        names: Mapping[nn.Module, str],
        states: Sequence[State],
        layouts: dict[Hashable, Layout],
    ) -> None:
        self._names, self._old, self._layouts = names, states, layouts
        self._calls: Counter[nn.Module] = Counter()
        self.states: list[State] = [{} for _ in states]

    def admit(self, x: Packed) -> Packed:
        """Mark ``x`` as the frames that follow those which the states have seen."""
        starts = [int(state.get("time", 0)) for state in self._old]
        for state, start, size in zip(self.states, starts, x.layout.sizes, strict=True):
            state["time"] = torch.tensor(start + size, device="cpu")
        times = torch.tensor(starts, dtype=torch.long, device=x.values.device)
        return Packed(x.values, x.layout.starting_at(times, streaming=True))

    def extend(self, owner: nn.Module, x: Packed, frames: int | None) -> Packed:
        """Put each item's remembered frames before ``x``, and remember the last ``frames``."""
        key, parts, sizes = self._key(owner), [], []
        for state, new in zip(self._old, x.values.split_with_sizes(x.layout.sizes), strict=True):
            old = state.get(key)
            parts += [new] if old is None else [old, new]
            sizes.append(new.shape[0] + (0 if old is None else old.shape[0]))
        values, stop = torch.cat(parts), 0
        for state, size in zip(self.states, sizes, strict=True):
            stop, kept = stop + size, size if frames is None else min(size, frames)
            state[key] = values[stop - kept : stop]
        return Packed(values, self._lasting(tuple(sizes), x.layout.sizes, values.device))

    def carry(
        self, owner: nn.Module, first: Tensor, step: Callable[[Tensor], tuple[Packed, Tensor]]
    ) -> Packed:
        """Run ``step`` on a state of ``[batch, ...]``, which for a new item is ``first``."""
        key = self._key(owner)
        y, new = step(torch.stack([state.get(key, first) for state in self._old]))
        for state, item in zip(self.states, new, strict=True):
            state[key] = item
        return y

    def settle(self, x: Packed, beside: Packed) -> Packed:
        """Give ``x`` a layout without times, whose cache serves each step of the same sizes."""
        layout = self._lasting(x.layout.sizes, beside.layout.sizes, x.values.device)
        return Packed(x.values, layout)

    def _lasting(
        self, sizes: tuple[int, ...], others: tuple[int, ...], device: torch.device
    ) -> Layout:
        layout = self._layouts.get((sizes, others))
        if layout is None:
            layout = Layout.from_sizes(sizes, device)
            if max(sizes + others) <= _MAX_FRAMES:
                if len(self._layouts) >= _MAX_LAYOUTS:
                    self._layouts.clear()
                layout.lasting, self._layouts[sizes, others] = True, layout
        return layout

    def _key(self, owner: nn.Module) -> str:
        # Counting calls keeps apart the uses of a layer that is shared.
        self._calls[owner] += 1
        return f"{self._names[original(owner)]}#{self._calls[owner]}"
