"""Split a batch into a few groups of like length, so that padding each group wastes little."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from operator import mul

import torch
from torch import Tensor
from torch.compiler import is_compiling

from harken.core.devices import integers
from harken.core.layout import Layout
from harken.core.packed import Packed

Members = tuple[tuple[int, ...], ...]

_MAX_GROUPS = 8


def length_groups(
    rows: Layout, columns: Layout | None = None, *, slack: float = 2.0, overhead: int = 4096
) -> Members | None:
    """The items of each group, or None if the batch stays whole, as it does in a traced graph.

    Args:
        rows, columns: A grid has a cell for each frame of ``rows`` or, given ``columns``, for each
            pair of their frames.
        slack: How many times the real cells the grids may have.
        overhead: How many cells of padding cost as much as one more group.
    """
    if is_compiling() or (rows.uniform and (columns is None or columns.uniform)):
        return None

    def split() -> Members | None:
        widths = (1,) * rows.batch_size if columns is None else columns.sizes
        sides = [[max(size, 1) for size in side] for side in (rows.sizes, widths)]
        excess = len(widths) * max(sides[0]) * max(sides[1]) - slack * sum(
            map(mul, *sides, strict=True)
        )
        cuts = [_best_cut(range(len(widths)), sides)] if excess > 0 else []
        while cuts and excess > 0 and len(cuts) < _MAX_GROUPS and max(cuts)[0] > overhead:
            cuts.sort()
            saved, *halves = cuts.pop()
            cuts, excess = cuts + [_best_cut(half, sides) for half in halves], excess - saved
        return tuple(tuple(sorted(a + b)) for _, a, b in cuts) if len(cuts) > 1 else None

    return rows.cached(("groups", columns and columns.sizes, slack, overhead), split)


def _best_cut(items: Sequence[int], sides: list[list[int]]) -> tuple[int, list[int], list[int]]:
    """The most cells that one cut into shorter and longer items saves, and those two parts."""

    def cells(order: list[int]) -> list[int]:
        longest = (accumulate([side[item] for item in order], max) for side in sides)
        return [0, *(n * a * b for n, (a, b) in enumerate(zip(*longest, strict=True), 1))]

    cuts = []
    for side in sides:
        order = sorted(items, key=side.__getitem__)
        totals = [a + b for a, b in zip(cells(order), cells(order[::-1])[::-1], strict=True)]
        cut = totals.index(min(totals))
        cuts.append((totals[0] - totals[cut], order[:cut], order[cut:]))
    return max(cuts)


def take_items(x: Packed, members: Members) -> list[Packed]:
    """A batch of its own for each group. That of a single item is a view."""
    sizes, items = x.layout.sizes, x.values.split_with_sizes(x.layout.sizes)

    def take(group: Sequence[int]) -> Packed:
        parts = [items[item] for item in group] or [x.values[:0]]
        layout = Layout.from_sizes([sizes[item] for item in group], x.values.device)
        return Packed(parts[0] if len(parts) == 1 else torch.cat(parts), layout)

    return [take(group) for group in members]


def map_groups(
    function: Callable[..., Sequence[Packed]], members: Members | None, *inputs: Packed
) -> list[Tensor]:
    """Call a function of batches on each group, and return the rows of each of its results."""
    if members is None:
        return [y.values for y in function(*inputs)]
    results = map(function, *(take_items(x, members) for x in inputs), strict=True)
    order = [place for _, place in sorted((item, n) for n, item in enumerate(chain(*members)))]
    joined = (list(chain(*(y.unbind() for y in ys))) for ys in zip(*results, strict=True))
    return [torch.cat([items[place] for place in order]) for items in joined]


class Grids:
    """The padded grids of a layout's groups, end to end in one tensor so that one copy fills all.

    Attributes:
        layouts: Each group's own. Their lengths are rounded up to ``multiple``.
        items: Each group's indices in the batch.
    """

    def __init__(self, layout: Layout, members: Members, multiple: int) -> None:
        sizes, device = layout.sizes, layout.device
        self.layouts = [
            Layout.from_sizes([sizes[item] for item in group], device, multiple=multiple)
            for group in members
        ]
        self.items = integers(list(chain(*members)), device).split([len(g) for g in members])
        self._sizes = [group.batch_size * group.longest for group in self.layouts]
        lengths = (group.longest for group in self.layouts for _ in range(group.batch_size))
        firsts = sorted(zip(chain(*members), accumulate(lengths, initial=0), strict=False))
        self._cells = (
            integers([cell for _, cell in firsts], device)[layout.items] + layout.positions
        )

    def pad(self, values: Tensor) -> list[Tensor]:
        """``[items, length, ...]`` for each group, with zeros past each item."""
        cells = values.new_zeros(sum(self._sizes), *values.shape[1:])
        grids = cells.index_copy_(0, self._cells, values).split_with_sizes(self._sizes)
        shapes = ((group.batch_size, group.longest) for group in self.layouts)
        return [grid.unflatten(0, shape) for grid, shape in zip(grids, shapes, strict=True)]

    def unpad(self, grids: Sequence[Tensor]) -> Tensor:
        return torch.cat([grid.flatten(0, 1) for grid in grids]).index_select(0, self._cells)
