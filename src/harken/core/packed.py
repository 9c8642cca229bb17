"""A batch of sequences without padding."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from harken.core.checks import Lengths, check_counts, describe
from harken.core.errors import Unsupported
from harken.core.layout import Layout
from harken.core.torch_internals import pytree


# A dataclass, because that is where DDP and FSDP2 look for tensors.
@dataclass(frozen=True, eq=False, repr=False)
class Packed:
    """Sequences laid end to end: ``values`` has exactly ``sum(lengths)`` rows.

    Make one with `pack`. ``+ - * /`` work frame by frame, with another batch of the same
    lengths or with anything that broadcasts against ``values``.

    >>> p = pack([torch.ones(2, 4), torch.ones(3, 4)])
    >>> p
    Packed(lengths=[2, 3], values=[5, 4], dtype=torch.float32)
    >>> (p + p).padded()[:, :, 0]
    tensor([[2., 2., 0.],
            [2., 2., 2.]])
    """

    values: Tensor
    layout: Layout

    @property
    def lengths(self) -> Tensor:
        """Frames per item, ``[batch]``."""
        return self.layout.lengths

    def padded(self, length: int | None = None) -> Tensor:
        """Return ``[batch, length, ...]`` with zeros past each item; by default the longest's."""
        self._refuse_stream("padded")
        if length is not None and not is_compiling():
            check_counts(length=length, minimum=self.layout.longest)
        return self.layout.pad(self.values, length)

    def unbind(self) -> tuple[Tensor, ...]:
        """Return each item as a view, ``[length, ...]``."""
        self._refuse_stream("unbind")
        sizes, pitch = self.layout.sizes, self.layout.pitch
        if pitch is not None:
            return tuple(self.values.narrow(0, n * pitch, size) for n, size in enumerate(sizes))
        return self.values.split_with_sizes(sizes)

    def map(self, *functions: Callable[[Tensor], Tensor]) -> Packed:
        """Apply functions that treat each frame alone, in order."""
        values = self.values
        for function in functions:
            values = function(values)
        return self.with_values(values)

    def with_values(self, values: Tensor) -> Packed:
        """Give the same frames other values."""
        if values.shape[0] != self.values.shape[0]:
            raise ValueError(
                f"values must have one row for each of the {self.values.shape[0]} frames, "
                f"got shape {list(values.shape)}. For other lengths use harken.pack"
            )
        return Packed(values, self.layout)

    def to(self, *args: Any, **kwargs: Any) -> Packed:
        """Move or cast, as `torch.Tensor.to` does."""
        values = self.values.to(*args, **kwargs)
        return Packed(values, self.layout.to(values.device))

    def pin_memory(self) -> Packed:
        """Pin the values, for ``DataLoader(pin_memory=True)``."""
        return self.map(Tensor.pin_memory)

    def __len__(self) -> int:
        return self.layout.batch_size

    def __add__(self, other: Packed | Tensor | float) -> Packed:
        return self._combine(operator.add, other)

    def __sub__(self, other: Packed | Tensor | float) -> Packed:
        return self._combine(operator.sub, other)

    def __mul__(self, other: Packed | Tensor | float) -> Packed:
        return self._combine(operator.mul, other)

    def __truediv__(self, other: Packed | Tensor | float) -> Packed:
        return self._combine(operator.truediv, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        sizes, shape = list(self.layout.sizes), list(self.values.shape)
        return f"Packed(lengths={sizes}, values={shape}, dtype={self.values.dtype})"

    def _combine(self, combine: Callable[..., Tensor], other: Packed | Tensor | float) -> Packed:
        if not isinstance(other, Packed):
            return self.with_values(combine(self.values, other))
        ours, theirs = self.layout, other.layout
        if not is_compiling() and ours is not theirs and ours.sizes != theirs.sizes:
            raise ValueError(
                f"lengths must agree to combine two batches, got {ours.sizes} and {theirs.sizes}"
            )
        return Packed(combine(self.values, other.values), ours)

    def _refuse_stream(self, method: str) -> None:
        if self.layout.streaming:
            raise Unsupported(
                f"{method}() cannot stream: it would show only this step's frames. Mix frames "
                "with harken's layers, or get the earlier ones from context.with_history"
            )


def pack(x: Tensor | Sequence[Tensor], lengths: Lengths | None = None) -> Packed:
    """Pack a list of ``[length, ...]`` items, or a padded ``[batch, time, ...]`` tensor.

    >>> pack(torch.zeros(2, 5, 8), [5, 3]).values.shape
    torch.Size([8, 8])
    """
    if isinstance(x, Tensor):
        return as_packed(x, lengths)
    if not isinstance(x, list | tuple) or not all(isinstance(item, Tensor) for item in x):
        raise TypeError(f"x must be a padded tensor or a list of tensors, got {describe(x)}")
    if lengths is not None:
        raise TypeError("lengths goes with a padded tensor. Leave it out for a list of items")
    if not x:
        raise ValueError("x is an empty list. For an empty batch pass a [0, time, dim] tensor")
    form = (x[0].shape[1:], x[0].dtype, x[0].device)
    for index, item in enumerate(x):
        if item.dim() == 0 or (item.shape[1:], item.dtype, item.device) != form:
            raise ValueError(
                "the items of x must be [length, ...] and differ in length only, but "
                f"x[0] is {describe(x[0])} on {x[0].device} "
                f"and x[{index}] is {describe(item)} on {item.device}"
            )
    return Packed(torch.cat(x), Layout.from_sizes([item.shape[0] for item in x], x[0].device))


def as_packed(
    x: Tensor | Packed, lengths: Lengths | None, name: str = "x", lengths_name: str = "lengths"
) -> Packed:
    """Accept either form of a batch. The names are the caller's, for error messages."""
    if isinstance(x, Packed):
        if lengths is not None:
            raise TypeError(f"{name} is Packed and has its own lengths. Leave {lengths_name} out")
        return x
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{name} must be a [batch, time, ...] tensor or Packed, got {describe(x)}. "
            "For a list of tensors pass harken.pack(items)"
        )
    if x.dim() < 2:
        raise ValueError(
            f"{name} must be [batch, time, ...], got shape {list(x.shape)}. "
            f"For one item pass {name}[None]"
        )
    layout = Layout.from_padded(x, lengths, lengths_name)
    return Packed(layout.unpad(x), layout)


def select_frames(x: Packed, kept: Tensor) -> Packed:
    """The rows for which ``kept`` is True, as shorter items."""
    lengths = torch.zeros_like(x.lengths).index_add(0, x.layout.items, kept.long())
    layout = Layout.from_lengths(lengths, x.layout.longest)
    first_kept = (~kept).long().argsort(stable=True)
    rows = first_kept[torch.arange(layout.total, device=layout.device)]
    return Packed(x.values.index_select(0, rows), layout)


class _LayoutHint:
    """Carry a layout through a pytree, without making it a part of the tree's structure."""

    def __init__(self, layout: Layout | None = None) -> None:
        self.layout = layout

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LayoutHint)

    def __hash__(self) -> int:
        return 0


def _unflatten(leaves: Iterable[Any], hint: _LayoutHint) -> Packed:
    values, lengths = leaves
    if hint.layout is not None and lengths is hint.layout.lengths:
        return Packed(values, hint.layout)
    if not isinstance(lengths, Tensor):  # A tree of something else, such as shapes or names.
        return Packed(values, Layout(lengths, 0, 0))
    if is_compiling():
        raise TypeError("an exported module takes a padded tensor and its lengths, not Packed")
    return Packed(values, Layout.from_lengths(lengths, 0))


if pytree is not None:
    pytree.register_pytree_node(
        Packed,
        lambda p: ([p.values, p.lengths], _LayoutHint(p.layout)),
        _unflatten,
        serialized_type_name="harken.Packed",
        to_dumpable_context=lambda hint: None,
        from_dumpable_context=lambda dumped: _LayoutHint(),
        flatten_with_keys_fn=lambda p: (
            [(pytree.GetAttrKey("values"), p.values), (pytree.GetAttrKey("lengths"), p.lengths)],
            _LayoutHint(p.layout),
        ),
    )
