"""From a list of items to a packed batch."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from harken.core.packed import pack


def collate(items: Sequence[Any]) -> Any:
    """A ``collate_fn`` that packs sequences, within any tuples and dictionaries.

    Tensors and arrays with a time axis, and lists of numbers, become `Packed`. Single numbers
    become a tensor, and anything else a list. Among sequences, None is an item of no frames.

    >>> collate([(torch.ones(2, 4), 1, "a"), (None, 0, "b")])
    (Packed(lengths=[2, 0], values=[2, 4], dtype=torch.float32), tensor([1, 0]), ['a', 'b'])
    """
    given = [item for item in items if item is not None]
    if not given:
        return None
    if isinstance(first := given[0], Mapping):
        names = dict.fromkeys(name for item in given for name in item)
        return {name: collate([(item or {}).get(name) for item in items]) for name in names}
    if isinstance(first, tuple) or (
        isinstance(first, list) and any(hasattr(x, "shape") for x in first)
    ):
        if len(given) < len(items):
            raise ValueError(
                "an item is None. Give it its fields, with None for a missing sequence"
            )
        fields = [collate(column) for column in zip(*items, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if not all(map(_is_numeric, given)):
        return list(items)
    tensors = [None if item is None else _as_tensor(item) for item in items]
    like: Tensor = max((x for x in tensors if x is not None), key=Tensor.numel)
    if like.dim():
        return pack([like[:0] if x is None or not x.numel() else x for x in tensors])
    if len(given) < len(items):
        raise ValueError("None stands among single numbers, where it has no empty form")
    return torch.stack([x for x in tensors if x is not None])


def _as_tensor(item: Any) -> Tensor:
    # PyTorch refuses an array that has been reversed.
    reversed_ = any(step < 0 for step in getattr(item, "strides", ()))
    return torch.as_tensor(item.copy() if reversed_ else item)


def _is_numeric(item: Any) -> bool:
    if isinstance(item, list):
        return all(isinstance(entry, Number) for entry in item)
    return (
        isinstance(item, Number | Tensor)
        or getattr(getattr(item, "dtype", None), "kind", "O") in "biuf"
    )
