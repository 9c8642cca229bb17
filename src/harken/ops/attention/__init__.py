"""Attention over packed sequences: one function, which picks a route."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from harken.core.checks import check_choice
from harken.core.packed import Packed
from harken.ops.attention.autograd import attend_tiles
from harken.ops.attention.cached import attend_cached, cache_keys
from harken.ops.attention.grid import attend_grid
from harken.ops.attention.task import Relative, Task
from harken.ops.attention.tiles import LONG_ITEM
from harken.ops.dispatch import is_plain_cpu, needs_gradient

__all__ = ["Relative", "Task", "attend", "attend_cached", "attention_route", "cache_keys"]

Route = Literal["auto", "grid"]

# A grid of up to this many pairs costs less to compute than to cut into tiles.
_SMALL_GRID_PAIRS = 1 << 14

# Not per thread: checkpointing repeats the forward pass on autograd's own threads.
_route: Route = "auto"


@contextmanager
def attention_route(route: Route) -> Iterator[None]:
    """Choose how attention is computed, in the whole process.

    ``"grid"`` pads the batch and uses PyTorch's own operators, so on CPU it has second
    derivatives. It takes memory quadratic in length. ``"auto"`` is the default.

    >>> layer = harken.MultiHeadAttention(dim=8, num_heads=2)
    >>> with attention_route("grid"):
    ...     y = layer(torch.randn(2, 5, 8), [5, 3])
    """
    global _route
    check_choice("route", route, ("auto", "grid"))
    previous, _route = _route, route
    try:
        yield
    finally:
        _route = previous


def attend(queries: Packed, keys: Packed, values: Packed, task: Task) -> Packed:
    """Scaled dot-product attention within each item, on frames of ``[heads, width]``.

    A query that sees no key gives zeros.
    """
    if _route == "auto" and _suits_tiles(queries, keys, values, task):
        return Packed(attend_tiles(queries, keys, values, task), queries.layout)
    # PyTorch's fused CPU kernel has no second derivative either.
    explicit = (
        _route == "grid"
        and queries.values.is_cpu
        and needs_gradient(queries.values, keys.values, values.values)
    )
    return Packed(attend_grid(queries, keys, values, task, explicit=explicit), queries.layout)


def _suits_tiles(queries: Packed, keys: Packed, values: Packed, task: Task) -> bool:
    if task.mask is not None or task.bias is not None or task.observe or task.extra:
        return False
    if torch.compiler.is_compiling():
        return queries.values.is_cpu and not torch.compiler.is_exporting()
    rows, columns = queries.layout, keys.layout
    items = 1 if rows.lasting and rows.uniform and columns.uniform else rows.batch_size
    if items * rows.longest * columns.longest <= _SMALL_GRID_PAIRS:
        return False
    # With no padding and nothing to add, the grid is one call of PyTorch's fused kernel.
    fused = (
        queries.layout.uniform
        and keys.layout.uniform
        and task.is_plain
        and (rows.longest < LONG_ITEM or needs_gradient(queries.values, keys.values, values.values))
        and values.values.shape[-1] == keys.values.shape[-1]
    )
    return not fused and is_plain_cpu(queries.values, keys.values, values.values, watched=True)
