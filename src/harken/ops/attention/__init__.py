"""Attention over packed sequences: one function, which picks a route."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

import torch
from torch import Tensor

from harken.core.checks import check_choice
from harken.core.packed import Packed
from harken.core.torch_internals import is_exporting
from harken.ops.attention.autograd import attend_tiles
from harken.ops.attention.cached import attend_cached, cache_keys
from harken.ops.attention.grid import attend_grid
from harken.ops.attention.kernel import attend_kernel, suits_kernel
from harken.ops.attention.task import Relative, Task
from harken.ops.attention.tiles import LONG_ITEM
from harken.ops.attention.varlen import attend_varlen, suits_varlen
from harken.ops.dispatch import is_plain_cpu, needs_gradient

__all__ = ["Relative", "Task", "attend", "attend_cached", "attention_route", "cache_keys"]

Route = Literal["auto", "grid", "packed", "kernel"]

# A grid of up to this many pairs costs less to compute than to cut into tiles.
_SMALL_GRID_PAIRS = 1 << 14

# The open blocks of all threads, and the route of the latest. It holds where a thread has chosen
# none, since checkpointing repeats the forward pass on autograd's own threads.
_blocks: dict[object, Route] = {}
_latest: Route = "auto"
_lock = threading.Lock()
_own: ContextVar[Route | None] = ContextVar("route", default=None)


@contextmanager
def attention_route(route: Route) -> Iterator[None]:
    """Choose how attention is computed: in this thread, and in those that have not chosen.

    Args:
        route: ``"auto"``, the default, is tiles on CPU and the grid elsewhere. ``"grid"`` pads the
            batch and uses PyTorch's own operators, so on CPU it has second derivatives.
            ``"packed"`` skips the padding on CUDA too: with PyTorch's flash attention where that
            suits, and else with harken's Triton kernel. ``"kernel"`` always takes the latter.
            Masks, biases, extra keys, recorded maps and export need the grid on every route.

    >>> layer = harken.MultiHeadAttention(dim=8, num_heads=2)
    >>> with attention_route("grid"):
    ...     y = layer(torch.randn(2, 5, 8), [5, 3])
    """
    global _latest
    check_choice("route", route, get_args(Route))
    block, token = object(), _own.set(route)
    with _lock:
        _blocks[block] = _latest = route
    try:
        yield
    finally:
        with _lock:
            del _blocks[block]
            _latest = next(reversed(_blocks.values()), "auto")
        _own.reset(token)


def _chosen_route() -> Route:
    return _latest if torch.compiler.is_compiling() else _own.get() or _latest


def attend(queries: Packed, keys: Packed, values: Packed, task: Task) -> Packed:
    """Scaled dot-product attention within each item, on frames of ``[heads, width]``.

    A query that sees no key gives zeros.
    """
    route = _choose(queries, keys, values, task)
    if route is not None:
        return Packed(route(queries, keys, values, task), queries.layout)
    # PyTorch's fused CPU kernel has no second derivative either.
    explicit = (
        _chosen_route() == "grid"
        and queries.values.is_cpu
        and needs_gradient(queries.values, keys.values, values.values)
    )
    return Packed(attend_grid(queries, keys, values, task, explicit=explicit), queries.layout)


def _choose(
    queries: Packed, keys: Packed, values: Packed, task: Task
) -> Callable[..., Tensor] | None:
    """The route that skips the padding, or None for the grid."""
    pairwise = task.mask is not None or task.bias is not None or task.observe or task.extra
    route = _chosen_route()
    if pairwise or route == "grid" or is_exporting():
        return None
    if route == "packed" and suits_varlen(queries, keys, values, task):
        return attend_varlen
    if route == "kernel" or (route == "packed" and queries.values.is_cuda):
        return attend_kernel if suits_kernel(queries, values, task) else None
    return attend_tiles if _suits_tiles(queries, keys, values, task) else None


def _suits_tiles(queries: Packed, keys: Packed, values: Packed, task: Task) -> bool:
    if torch.compiler.is_compiling():
        return queries.values.is_cpu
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
