"""What a decoder's layers keep from one step of a search to the next."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken.core.layout import Layout
from harken.core.packed import Packed

# Steps between two sweeps of the slots that no hypothesis descends from.
_SPARE_STEPS = 16


class CachedKeys(NamedTuple):
    """What the hypotheses of each item attend to.

    Attributes:
        keys, values: ``[items, heads, slots, width]``.
        hidden: Zero or minus infinity, ``[items, 1, beams or 1, slots]``; None hides nothing.
        times: Each slot's time, ``[items, slots]``.
    """

    keys: Tensor
    values: Tensor
    hidden: Tensor | None
    times: Tensor


class Cache:
    """The state of ``beams`` hypotheses for each item.

    Keys and values are appended to preallocated slots and never reordered. Each hypothesis has a
    mask of the slots that it descends from, and only that mask follows the search.

    Attributes:
        time: The present step.
    """

    def __init__(self, items: int, beams: int, device: torch.device) -> None:
        self.time, self.beams = -1, beams
        self._used = 0
        self._ancestry = torch.zeros(items, beams, 0, dtype=torch.bool, device=device)
        self._times = torch.zeros(items, 0, dtype=torch.long, device=device)
        self._own = torch.eye(beams, dtype=torch.bool, device=device)
        self._slots: dict[Hashable, tuple[Tensor, ...]] = {}
        self._per_item: dict[Hashable, tuple[Tensor | None, ...]] = {}
        self._per_hypothesis: dict[Hashable, tuple[Tensor, ...]] = {}
        self._masks: dict[Hashable, Tensor] = {}
        self._calls: Counter[nn.Module] = Counter()

    def admit(self, x: Tensor) -> Packed:
        """Begin a step on ``[items, beams, ...]``. An item's hypotheses are its rows."""
        if self._used == self._times.shape[1]:
            self._sweep()
        self.time += 1
        new = slice(self._used, self._used + self.beams)
        self._used = new.stop
        self._ancestry[:, :, new] = self._own
        self._times[:, new] = self.time
        self._masks.clear()
        self._calls.clear()
        return Packed(x.flatten(0, 1), Layout.of_step(len(x), self.beams, self.time, x.device))

    def append(
        self, owner: nn.Module, keys: Packed, values: Packed, left: int | None
    ) -> CachedKeys:
        """Add this step's keys and values, and return those of the last ``left`` steps too."""
        name, used, items = self._name(owner), self._used, len(self._times)
        new = [x.values.unflatten(0, (items, self.beams)).transpose(1, 2) for x in (keys, values)]
        if name not in self._slots:
            self._slots[name] = tuple(
                x.new_zeros(items, x.shape[1], self._times.shape[1], x.shape[3]) for x in new
            )
        k, v = (x.narrow(2, 0, used) for x in self._slots[name])
        k[:, :, -self.beams :], v[:, :, -self.beams :] = new
        return CachedKeys(k, v, self._hidden(left, k.dtype), self._times[:, :used])

    def once(
        self, owner: nn.Module, build: Callable[[], tuple[Tensor | None, ...]]
    ) -> tuple[Tensor | None, ...]:
        """Keep tensors of ``[items, ...]`` that the first step builds."""
        name = self._name(owner)
        if name not in self._per_item:
            # Copies, since these may view the caller's memory and `select` writes in place.
            self._per_item[name] = tuple(
                x if x is None else x.clone(memory_format=torch.contiguous_format) for x in build()
            )
        return self._per_item[name]

    def advance(
        self,
        owner: nn.Module,
        step: Callable[[tuple[Tensor, ...] | None], tuple[Tensor, tuple[Tensor, ...]]],
    ) -> Tensor:
        """Run ``step`` on a state of ``[items, beams, ...]`` tensors, which at first is None."""
        name = self._name(owner)
        output, self._per_hypothesis[name] = step(self._per_hypothesis.get(name))
        return output

    def select(self, parents: Tensor, items: Tensor | None) -> None:
        """Keep ``items``, and let their hypotheses continue ``parents``, ``[items, beams]``."""
        if items is not None:
            places = torch.arange(len(items), device=items.device)
            moved = (items != places).nonzero()[:, 0]

            def kept(x: Tensor) -> Tensor:
                if len(items) > len(x):
                    return x[items]
                # In place, an item that ends costs one item's copy, and not the batch's.
                return x.index_copy_(0, moved, x.index_select(0, items[moved]))[: len(items)]

            self._times = self._times[items]
            self._slots = {k: tuple(map(kept, v)) for k, v in self._slots.items()}
            self._per_item = {
                k: tuple(x if x is None else kept(x) for x in v) for k, v in self._per_item.items()
            }
        rows = torch.arange(len(parents), device=parents.device) if items is None else items
        index = rows[:, None], parents
        self._ancestry = self._ancestry[index]
        for name, state in self._per_hypothesis.items():
            self._per_hypothesis[name] = tuple(x[index] for x in state)

    def _hidden(self, left: int | None, dtype: torch.dtype) -> Tensor | None:
        if self.beams == 1 and left is None:
            return None
        if (left, dtype) not in self._masks:
            visible = self._ancestry[:, None, :, : self._used]
            if left is not None:
                visible = visible & (self._times[:, None, None, : self._used] >= self.time - left)
            self._masks[left, dtype] = torch.where(visible, 0.0, -math.inf).to(dtype)
        return self._masks[left, dtype]

    def _sweep(self) -> None:
        """Drop dead slots and add free ones. Beams share most of their past, so few stay."""
        alive = self._ancestry.any(1)
        self._used = max(alive.sum(1).tolist(), default=0)
        order = (~alive).byte().argsort(dim=1, stable=True)[:, : self._used]
        spare = _SPARE_STEPS * self.beams
        self._times = F.pad(self._times.gather(1, order), (0, spare))
        self._ancestry = F.pad(self._ancestry.take_along_dim(order[:, None], 2), (0, spare))
        order = F.pad(order, (0, spare))
        for name, slots in self._slots.items():
            items, heads, size, _ = slots[0].shape
            firsts = size * torch.arange(items * heads, device=order.device).view(items, heads, 1)
            rows = firsts + order[:, None]
            self._slots[name] = tuple(
                x.flatten(0, 2).index_select(0, rows.flatten()).unflatten(0, rows.shape)
                for x in slots
            )

    def _name(self, owner: nn.Module) -> Hashable:
        # Counting calls keeps apart the uses of a layer that is shared.
        self._calls[owner] += 1
        return owner, self._calls[owner]
