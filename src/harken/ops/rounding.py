"""Few row counts, for oneDNN.

It builds and keeps a kernel for each shape that it meets. With new lengths on every step, that
costs milliseconds per call and gigabytes per run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from harken.core.storage import tight


def round_rows(rows: int, *, down: bool = False) -> int:
    """Round more than 16 rows up, or down, to one of at most eight sizes per doubling."""
    # Multiples of 500 are few, and models of a fixed length have them on every call.
    exact = rows <= 16 or (rows % 500 == 0 and rows <= 4000)
    step = 1 if exact else 8 if rows <= 32 else max(1 << (rows.bit_length() - 4), 16)
    return (rows // step if down else -(-rows // step)) * step


def pad_rows(x: Tensor) -> Tensor:
    """Add spare rows up to a round number. They may hold anything, so drop their results."""
    (rows, width), wanted = x.shape, round_rows(x.shape[0])
    if wanted == rows:
        return x
    # What lies behind the rows will do, such as the spare rows of the product that made them.
    storage = x.untyped_storage()
    whole = getattr(storage, "whole", storage)
    room = whole.nbytes() // x.itemsize - x.storage_offset()
    if room >= wanted * width and x.is_contiguous() and whole.data_ptr() == storage.data_ptr():
        return x.new_empty(0).set_(whole, x.storage_offset(), (wanted, width), (width, 1))
    return torch.cat([x, x.new_zeros(wanted - rows, width)])


def trim_rows(y: Tensor, rows: int) -> Tensor:
    """The first rows of a new matrix, in a storage that ends with them. Nothing is copied.

    A view would carry the spare rows' results along when it is saved, and those may come from other
    items or earlier calls.
    """
    return y if y.shape[0] == rows else tight(y[:rows])


def empty_with_room(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A new tensor on the CPU, whose rows `pad_rows` need not copy."""
    rows, *tail = shape
    return trim_rows(torch.empty(round_rows(rows), *tail, dtype=dtype, device="cpu"), rows)
