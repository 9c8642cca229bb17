"""Cut a batch into tiles: blocks of one long item's queries, or groups of short items."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from harken.core.window import Window

# A tile costs about as much to start as this many more pairs of frames cost to compute.
_START_PAIRS = 4096
# Items of up to this many pairs may share a tile, of up to this many.
_SHORT_PAIRS = 64 * 64
_GROUP_PAIRS = 1 << 15


class Span(NamedTuple):
    """Consecutive rows of one item."""

    start: int
    size: int

    def take(self, x: Tensor) -> Tensor:
        """From ``[rows, heads, width]`` to ``[heads * items, size, width]``."""
        return x[self.start : self.start + self.size].transpose(0, 1)

    def take_real(self, x: Tensor) -> Tensor:
        return self.take(x)

    def add_to(self, x: Tensor, part: Tensor) -> None:
        """The reverse of `take`."""
        self.take(x).add_(part)

    def copy_to(self, x: Tensor, part: Tensor) -> None:
        self.take(x).copy_(part)


class Group:
    """Short items, each filled up to ``size`` rows by repeating its own last row."""

    def __init__(self, starts: Sequence[int], sizes: Sequence[int]) -> None:
        self.size = max(sizes)
        first, lengths = torch.tensor([starts, sizes], device="cpu")[:, :, None]
        places = torch.arange(self.size, device="cpu")
        self.real = places < lengths
        self.positions = torch.minimum(places, lengths - 1)
        self._rows = (first + self.positions).flatten()
        self._real_cells = self.real.flatten().nonzero().flatten()
        self._real_rows = self._rows[self._real_cells]

    def take(self, x: Tensor) -> Tensor:
        part = x.index_select(0, self._rows).transpose(0, 1).contiguous()
        return part.view(-1, self.size, x.shape[2])

    def take_real(self, x: Tensor) -> Tensor:
        """As `take`, with zeros for the filler."""
        part = self.take(x)
        part.view(x.shape[1], -1, x.shape[2]).mul_(self.real.view(-1, 1))
        return part

    def add_to(self, x: Tensor, part: Tensor) -> None:
        cells = part.view(x.shape[1], -1, x.shape[2]).transpose(0, 1)
        x.index_put_((self._real_rows,), cells.index_select(0, self._real_cells))

    # A group is its items' only tile, so there is nothing to add to.
    copy_to = add_to


class Tile(NamedTuple):
    """Queries, and the keys that any of them sees.

    Attributes:
        distance: The time of the first key less that of the first query.
        masks: Pairs of a first column and what to add there: zero if visible, else minus infinity.
        short: Whether its weights may be kept for the backward pass, with memory still linear.
    """

    queries: Span | Group
    keys: Span | Group
    distance: int
    masks: tuple[tuple[int, Tensor], ...]
    short: bool


class _Item(NamedTuple):
    shift: int  # The time of the first query, counted in keys.
    num_keys: int
    num_queries: int
    first_key: int
    first_query: int


def plan_tiles(
    query_sizes: Sequence[int],
    key_sizes: Sequence[int],
    window: Window,
    align_end: bool,
    whole_items: bool = False,
    pitch: int | None = None,
) -> list[Tile]:
    """Cover every query that sees a key, once. ``whole_items`` cuts no item into blocks."""
    rows = math.inf if whole_items else 128 if window.is_full else 64
    tiles: list[Tile] = []
    short = []
    edges: dict[tuple[int, ...], Tensor] = {}
    key_rows = key_sizes if pitch is None else [pitch] * len(key_sizes)
    firsts = accumulate(key_rows, initial=0), accumulate(query_sizes, initial=0)
    for num_keys, num_queries, *first in zip(key_sizes, query_sizes, *firsts, strict=False):
        shift = num_keys - num_queries if align_end else 0
        item = _trim(_Item(shift, num_keys, num_queries, *first), window)
        if item.num_queries * item.num_keys > _SHORT_PAIRS:
            # Where a query sees thousands of keys, fewer queries keep the tile small.
            wide = not whole_items and window.left is None and item.num_keys > 2048
            tiles += _blocks(
                item, window, (64 if item.num_keys <= 8192 else 32) if wide else rows, edges
            )
        elif item.num_queries and item.num_keys:
            short.append(item)
    for items in _gather(short):
        if len(items) == 1:
            tiles += _blocks(items[0], window, rows, edges)
        else:
            tiles.append(_group(items, window))
    return tiles


def _trim(item: _Item, window: Window) -> _Item:
    """Leave out queries whose window lies before the first key or after the last."""
    start, stop = item.shift, item.shift + item.num_queries
    if window.right is not None:
        start = max(start, -window.right)
    if window.left is not None:
        stop = min(stop, window.chunk_start(item.num_keys - 1 + window.left) + window.chunk)
    first_query = item.first_query + start - item.shift
    return _Item(start, item.num_keys, max(stop - start, 0), item.first_key, first_query)


def _blocks(
    item: _Item, window: Window, rows: float, edges: dict[tuple[int, ...], Tensor]
) -> Iterator[Tile]:
    def edge(time: int, size: int, first_key: int, stop_key: int) -> Tensor:
        # Most blocks of a long item have the same edges.
        origin = window.chunk_start(time)
        shape = (time - origin, size, first_key - origin, stop_key - origin)
        if shape not in edges:
            queries = torch.arange(time, time + size, device="cpu")[:, None]
            edges[shape] = _hide(
                window.visible(queries, torch.arange(first_key, stop_key, device="cpu"))
            )
        return edges[shape]

    count = max(round(item.num_queries / rows), 1)
    for block in range(count):
        start, stop = (item.num_queries * n // count for n in (block, block + 1))
        time, size = start + item.shift, stop - start
        first_key, common_stop = window.interval(time, item.num_keys)
        common_first, stop_key = window.interval(time + size - 1, item.num_keys)
        masks = tuple(
            (a - first_key, edge(time, size, a, b))
            for a, b in ((first_key, common_first), (max(common_stop, common_first), stop_key))
            if a < b
        )
        keys = Span(item.first_key + first_key, stop_key - first_key)
        queries = Span(item.first_query + start, size)
        yield Tile(queries, keys, first_key - time, masks, short=keys.size <= 512)


def _gather(items: list[_Item]) -> Iterator[list[_Item]]:
    """Group items of like size, while their filler costs less than another tile."""
    group: list[_Item] = []
    pairs = longest = 0
    for item in sorted(items):
        size = item.num_queries * item.num_keys
        padded = (len(group) + 1) * max(longest, item.num_queries) * item.num_keys
        wasteful = padded > min(1.25 * (pairs + size) + 2 * _START_PAIRS, _GROUP_PAIRS)
        if group and (wasteful or item.shift != group[0].shift):
            yield group
            group, pairs, longest = [], 0, 0
        group.append(item)
        pairs, longest = pairs + size, max(longest, item.num_queries)
    if group:
        yield group


def _group(items: list[_Item], window: Window) -> Tile:
    shifts, num_keys, num_queries, first_keys, first_queries = zip(*items, strict=True)
    keys = Group(first_keys, num_keys)
    same = (first_queries, num_queries) == (first_keys, num_keys)
    queries = keys if same else Group(first_queries, num_queries)
    visible = keys.real[:, None]
    if not window.is_full:
        times = queries.positions[:, :, None] + shifts[0]
        visible = visible & window.visible(times, keys.positions[:, None])
    return Tile(queries, keys, -shifts[0], ((0, _hide(visible)),), short=True)


def _hide(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -math.inf).float()
