"""Step a search in length groups, so that a long memory does not pad the short ones."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from harken.core.devices import integers
from harken.core.groups import Members, length_groups, take_items
from harken.core.packed import Packed


def in_groups(memory: Packed | None, start: Callable[[Any], Any]) -> Any:
    """``start(memory)``, an object with ``step`` and ``select``, or several of them as one."""
    # Each group is a call of its own at every step, so only much padding is worth one.
    members = None if memory is None else length_groups(memory.layout, slack=3)
    if memory is None or members is None:
        return start(memory)
    return _Grouped([start(part) for part in take_items(memory, members)], members)


class _Grouped:
    def __init__(self, parts: list[Any], members: Members) -> None:
        self._groups = list(zip(parts, members, strict=True))

    def step(self, *inputs: Tensor) -> Tensor:
        device = inputs[0].device
        results = [
            part.step(*(x[integers(items, device)] for x in inputs)) for part, items in self._groups
        ]
        order = integers(list(chain(*(items for _, items in self._groups))), device)
        return torch.cat(results)[order.argsort()]

    def select(self, parents: Tensor, items: Sequence[int] | None = None) -> None:
        groups = []
        for part, old in self._groups:
            new, kept = old, None
            if items is not None:
                places = {item: place for place, item in enumerate(old)}
                new = tuple(index for index, item in enumerate(items) if item in places)
                kept = [places[items[index]] for index in new]
            part.select(parents[integers(new, parents.device)], kept)
            groups.append((part, new))
        self._groups = [group for group in groups if group[1]] or groups[:1]
