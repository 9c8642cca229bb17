"""The state of a search, which follows its hypotheses as they are reordered."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken.core.devices import integers, to_device
from harken.core.errors import Unsupported
from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.core.state import State, with_pitch

# Steps between two sweeps of the slots that no hypothesis descends from.
_SWEEP_STEPS = 16


class SearchState(State):
    """The state of ``beams`` hypotheses for each item. A step has one row for each.

    An item's hypotheses share its keys and values, which are never reordered. Each has a mask of
    the slots that it descends from, and only that mask, on the host, follows the search.
    """

    whole_chunks = False

    def __init__(self, beams: int) -> None:
        super().__init__({}, {}, _SWEEP_STEPS * beams)
        self.time, self.beams = -1, beams
        self._ancestry = torch.zeros(1, beams, 0, dtype=torch.bool, device="cpu")
        self._times = torch.zeros(1, 0, dtype=torch.long, device="cpu")
        self._own = torch.eye(beams, dtype=torch.bool, device="cpu")
        self._slots: set[Any] = set()
        self._memories: dict[Any, tuple[Any, ...]] = {}

    def begin(self, x: Tensor) -> Packed:
        """Begin a step on ``[items, beams, ...]``."""
        self._step = Layout.of_step(len(x), self.beams, self.time + 1, x.device, self.constants)
        self._calls.clear()
        self.time += 1
        if self.beams > 1 and self.time and self.time % _SWEEP_STEPS == 0 and len(x):
            self._sweep()
        self._ancestry = torch.cat(
            [t.expand(len(x), self.beams, -1) for t in (self._ancestry, self._own)], 2
        )
        self._times = F.pad(self._times.expand(len(x), -1), (0, self.beams), value=self.time)
        return Packed(x.flatten(0, 1), self._step)

    def sequences(self, layout: Layout) -> Layout:
        self._require_step(layout)
        return layout.cached("beams", lambda: Layout.from_sizes((1,) * layout.total, layout.device))

    def append(self, owner: nn.Module, x: Packed, frames: int | None) -> Packed:
        self._require_step(x.layout)
        self._slots.add((owner, self._calls[owner] + 1))
        return super().append(owner, x, None)

    def _require_step(self, layout: Layout) -> None:
        if layout.constants is not self.constants or layout.sizes != self._step.sizes:
            raise Unsupported("a layer that mixes other frames than the step's needs whole items")

    def once(self, owner: nn.Module, build: Callable[[], Any]) -> Any:
        """``build`` gives `Packed` batches, or tensors of ``[items, ...]``."""
        key = self._key(owner)
        if key not in self._memories:
            # Padded once for all steps, and never a view of the caller's: `select` writes to it.
            self._memories[key] = tuple(
                with_pitch(x.map(torch.clone), x.layout.longest, self._step)
                if isinstance(x, Packed)
                else x.clone()
                for x in build()
            )
        return self._memories[key]

    def visibility(
        self, keys: Layout, left: int | None, *, own: bool
    ) -> tuple[Tensor | None, Tensor]:
        def build() -> tuple[Tensor | None, Tensor]:
            if not own:
                times = torch.arange(keys.longest, device=keys.device)
                return None, times[None] - self.time
            distances = self._times[:, None, None] - self.time
            mask = self._ancestry[:, None]
            mask = mask if left is None else mask & (distances >= -left)
            hides = self.beams > 1 or left is not None
            return to_device(mask, keys.device) if hides else None, to_device(
                distances, keys.device
            )

        return self._step.cached(("visibility", own or -keys.longest, left), build)

    def select(self, parents: Tensor, items: Sequence[int] | None) -> None:
        """Keep ``items``, and let their hypotheses continue ``parents``, which is on the host."""
        if self.time < 0:
            return
        kept = integers(range(len(parents)) if items is None else items, parents.device)
        self._ancestry = self._ancestry[kept[:, None], parents]
        if len(self.entries) > len(self._slots):
            rows = to_device((kept[:, None] * self.beams + parents).flatten(), self._step.device)
            for key in self.entries.keys() - self._slots:
                self.entries[key] = self._rows_of(self.entries[key], rows)
        if items is not None:
            self._times = self._times[kept]
            self.entries |= {key: self._items_of(self.entries[key], items) for key in self._slots}
            for key, memory in self._memories.items():
                self._memories[key] = tuple(self._items_of(x, items) for x in memory)

    def _rows_of(self, x: Packed | Tensor, rows: Tensor) -> Packed | Tensor:
        if isinstance(x, Tensor):
            return x.index_select(0, rows)
        grid = x.layout.pad(x.values).index_select(0, rows)
        return Packed(
            grid.flatten(0, 1), Layout.from_sizes((grid.shape[1],) * len(grid), rows.device)
        )

    def _items_of(self, x: Packed | Tensor, items: Sequence[int]) -> Packed | Tensor:
        """In place, an item that ends costs one item's copy, and not the batch's."""
        if isinstance(x, Packed):
            layout = x.layout
            grid: Any = self._items_of(x.values.unflatten(0, (len(x), layout.pitch)), items)
            sizes = [layout.sizes[item] for item in items]
            return Packed(
                grid.flatten(0, 1), Layout.from_sizes(sizes, x.values.device, pitch=layout.pitch)
            )
        if len(items) > len(x) or (x.is_inference() and not torch.is_inference_mode_enabled()):
            return x.index_select(0, integers(items, x.device))
        moved = [(place, item) for place, item in enumerate(items) if place != item]
        places, sources = (integers([pair[n] for pair in moved], x.device) for n in (0, 1))
        return x.index_copy_(0, places, x.index_select(0, sources))[: len(items)]

    def _sweep(self) -> None:
        """Drop the dead slots. Beams share most of their past, so few stay."""
        alive, device = self._ancestry.any(1), self._step.device
        order = (~alive).byte().argsort(dim=1, stable=True)[:, : int(alive.sum(1).max())]
        self._times = self._times.gather(1, order)
        self._ancestry = self._ancestry.take_along_dim(order[:, None], 2)
        slots = to_device(F.pad(order, (0, self.spare)), device)
        layout = Layout.from_sizes((order.shape[1],) * len(order), device, pitch=slots.shape[1])
        for key in self._slots:
            old = self.entries[key]
            rows = (old.layout.offsets[:, None] + slots).flatten()
            self.entries[key] = Packed(old.values.index_select(0, rows), layout)
