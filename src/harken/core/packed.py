"""A batch of sequences without padding."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, overload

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
    lengths or with anything that broadcasts against ``values``. ``batch[2]`` is an item, and
    ``batch[[2, 0]]`` a batch.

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

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | Tensor) -> Packed: ...
    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> Tensor | Packed:
        """One item as a view, or a batch of those that a slice, indices or booleans choose."""
        if isinstance(index, tuple | bool | EllipsisType) or index is None:
            raise TypeError(
                f"a Packed batch is indexed by items only, got {index!r}. For several pass a list, "
                "and for features use batch.map(lambda frames: frames[:, features])"
            )
        items = self.unbind()
        index = index.cpu() if isinstance(index, Tensor) else index
        chosen = torch.arange(len(items), device="cpu")[index]
        if chosen.dim() == 0:
            return items[int(chosen)]
        if chosen.dim() > 1:
            raise ValueError(f"indices must have one axis, got shape {list(chosen.shape)}")
        parts = [items[item] for item in chosen.tolist()]
        layout = Layout.from_sizes([len(part) for part in parts], self.values.device)
        return Packed(torch.cat(parts or [self.values[:0]]), layout)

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
        _check_same_lengths(self.layout, other.layout)
        return Packed(combine(self.values, other.values), self.layout)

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


def cat(batches: Sequence[Packed], dim: int = 0) -> Packed:
    """Concatenate `Packed` batches along an axis of their padded form, ``[batch, time, ...]``.

    So 0 gives the items of all, 1 joins the items end to end without padding between them, and a
    later axis joins the features of batches of the same lengths.

    >>> a, b = pack(torch.ones(2, 3, 4), [3, 1]), pack(torch.ones(2, 2, 4))
    >>> cat([a, b]).lengths, cat([a, b], dim=1).lengths
    (tensor([3, 1, 2, 2]), tensor([5, 3]))
    """
    if not (isinstance(batches, list | tuple) and batches) or not all(
        isinstance(x, Packed) for x in batches
    ):
        raise TypeError(f"batches must be a list of Packed batches, got {describe(batches)}")
    first, axes = batches[0], batches[0].values.dim() + 1
    if not -axes <= dim < axes:
        raise ValueError(f"dim must be one of the {axes} axes of [batch, time, ...], got {dim}")
    if dim % axes > 1:
        for other in batches[1:]:
            _check_same_lengths(first.layout, other.layout)
        return Packed(torch.cat([x.values for x in batches], dim % axes - 1), first.layout)
    for x in batches:
        x._refuse_stream("cat")
    values, widths = torch.cat([x.values for x in batches]), [x.layout.longest for x in batches]
    if dim % axes == 0:
        if is_compiling():
            lengths = torch.cat([x.lengths for x in batches])
            return Packed(values, Layout.from_lengths(lengths, sum(widths)))
        sizes = [size for x in batches for size in x.layout.sizes]
        return Packed(values, Layout.from_sizes(sizes, values.device))
    if any(x.layout.batch_size != first.layout.batch_size for x in batches):
        raise ValueError(f"dim=1 needs batches of one size, got {[len(x) for x in batches]}")
    if is_compiling():
        layout = Layout.from_lengths(torch.stack([x.lengths for x in batches]).sum(0), sum(widths))
    else:
        columns = zip(*(x.layout.sizes for x in batches), strict=True)
        layout = Layout.from_sizes([sum(column) for column in columns], values.device)
    starts, rows = layout.offsets, []
    for x in batches:
        rows.append(starts[x.layout.items] + x.layout.positions)
        starts = starts + x.lengths
    joined = values.new_zeros(layout.total, *values.shape[1:])
    return Packed(joined.index_put((torch.cat(rows),), values), layout)


def _check_same_lengths(ours: Layout, theirs: Layout) -> None:
    if not is_compiling() and ours is not theirs and ours.sizes != theirs.sizes:
        raise ValueError(
            f"lengths must agree to combine two batches, got {ours.sizes} and {theirs.sizes}"
        )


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
