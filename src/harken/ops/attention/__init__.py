"""Attention over packed sequences: one function, and an ordered list of back ends.

A back end is a module with ``supports`` and ``run``, which both take the arguments of `attend`.
The grid supports everything, and defines the result.
"""

from typing import Any

from harken.core.packed import Packed
from harken.ops.attention import fused, grid, kernel, varlen
from harken.ops.attention.routes import attention_route, chosen_route
from harken.ops.attention.task import Relative, Task, repeat_heads

__all__ = ["BACK_ENDS", "Relative", "Task", "attend", "attention_route"]

BACK_ENDS: dict[str, tuple[Any, ...]] = {
    "auto": (fused, varlen, grid),
    "packed": (fused, varlen, kernel, grid),
    "fused": (fused, grid),
    "kernel": (kernel, grid),
    "varlen": (varlen, grid),
    "grid": (grid,),
}


def attend(queries: Packed, keys: Packed, values: Packed, task: Task) -> Packed:
    """Scaled dot-product attention within each item, on frames of ``[heads, width]``.

    Keys and values may have fewer heads, which neighbouring heads of the queries then share. A
    query that sees no key gives zeros.
    """
    for back_end in BACK_ENDS[chosen_route()]:
        if back_end.supports(queries, keys, values, task):
            break
    if not (back_end is fused and fused.reads_shared_heads(queries, keys, values, task)):
        keys, values, task = repeat_heads(queries, keys, values, task)
    return Packed(back_end.run(queries, keys, values, task), queries.layout)
