"""What layers remember from one step to the next: in a stream, a search or an exported step."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.layout import Layout
from harken.core.packed import Packed

# Each sequence's frames: side by side in one tensor, or apart, with None for a new sequence.
Frames = Packed | Sequence[Tensor | None]


class State:
    """The verbs with which a layer remembers: `extend`, `append`, `carry` and `once`.

    A subclass owns the entries between the steps. Each step is one call of the model.

    Attributes:
        entries: What each call of each layer has left.
        constants: What derives from weights, and lasts as long as the stream or the search.
        whole_chunks: Whether each step ends with a window's chunk.
        ends: The sequences that end with this step, or None if that is not known.
        spare: The least room for new frames that `append` makes, or 0 for none.
    """

    whole_chunks = True
    ends: Sequence[int] | None = None

    def __init__(self, entries: dict[Any, Any], constants: dict[Hashable, Any], spare: int) -> None:
        self.entries, self.constants, self.spare = entries, constants, spare
        self._calls: Counter[Hashable] = Counter()

    def sequences(self, layout: Layout) -> Layout:
        """The same rows, with an item for each sequence that has a past of its own."""
        return layout

    def extend(self, owner: nn.Module, x: Packed, frames: int | None) -> Packed:
        """Put each sequence's remembered frames before ``x``, and remember the last ``frames``."""
        key, new = self._key(owner), Packed(x.values, self.sequences(x.layout))
        both = _join(self.entries.get(key), new)
        self.entries[key] = _last(both, frames, x.layout)
        return both

    def append(self, owner: nn.Module, x: Packed, frames: int | None) -> Packed:
        """As `extend` for `attend`'s keys and values, but without copying those of earlier steps.

        New frames go into spare rows behind each item's, so whoever holds earlier rows keeps them.
        """
        key = self._key(owner)
        old = self.entries.get(key)
        if self.spare and isinstance(old, Packed) and _has_room(old, x):
            layout, rows = x.layout.cached(("appended", old.layout), lambda: _grown(old, x.layout))
            both = Packed(old.values.index_copy_(0, rows, x.values), layout)
        else:
            both = _join(old, x)
            both = self._with_room(both, frames, x.layout) if self.spare else both
        self.entries[key] = _last(both, frames, x.layout)
        return both

    def carry[T](
        self, owner: nn.Module, first: Tensor, step: Callable[[Tensor], tuple[T, Tensor]]
    ) -> T:
        """Run ``step`` on a value of ``[sequences, ...]``, which starts as ``first``."""
        key = self._key(owner)
        old = self.entries.get(key, first)
        if not isinstance(old, Tensor):
            old = torch.stack([first[n] if row is None else row for n, row in enumerate(old)])
        y, self.entries[key] = step(old)
        return y

    def once[T](self, owner: nn.Module, build: Callable[[], T]) -> T:
        """What ``build`` makes of a memory. Only a search has the same memory at every step."""
        return build()

    def visibility(
        self, keys: Layout, left: int | None, *, own: bool
    ) -> tuple[Tensor | None, Tensor] | None:
        """If an item's queries share one time: their mask, and each key's time less theirs."""
        return None

    def _with_room(self, x: Packed, frames: int | None, step: Layout) -> Packed:
        """Doubling the room makes copies rare. Items of very different lengths get none."""
        layout = x.layout
        if layout.batch_size * layout.longest > 2 * layout.total:
            return x
        kept = layout.longest if frames is None else min(layout.longest, frames)
        return with_pitch(x, layout.longest + max(kept, self.spare), step)

    def _key(self, owner: Hashable) -> Any:
        # Counting calls keeps apart the uses of a layer that is shared.
        self._calls[owner] += 1
        return owner, self._calls[owner]


def with_pitch(x: Packed, pitch: int, step: Layout) -> Packed:
    """The same items, each at the start of ``pitch`` rows."""
    values = x.layout.pad(x.values, pitch).flatten(0, 1)
    return Packed(values, _layout(x.layout.sizes, pitch, step))


def _layout(sizes: tuple[int, ...], pitch: int | None, step: Layout) -> Layout:
    """All layers of a step share their layouts, and so whatever is cached on those."""
    return step.cached(
        ("layout", sizes, pitch), lambda: Layout.from_sizes(sizes, step.device, pitch=pitch)
    )


def _join(old: Frames | None, new: Packed) -> Packed:
    step = new.layout
    if isinstance(old, Packed) and old.layout.uniform and step.uniform:
        values = torch.cat([old.layout.pad(old.values), step.pad(new.values)], 1)
        return Packed(values.flatten(0, 1), _layout((values.shape[1],) * len(values), None, step))
    if old is None:
        return Packed(new.values.clone(), _layout(step.sizes, None, step))
    parts, sizes = [], []
    olds = old.unbind() if isinstance(old, Packed) else old
    for before, after in zip(olds, new.values.split_with_sizes(step.sizes), strict=True):
        parts += [after] if before is None else [before, after]
        sizes.append(after.shape[0] + (0 if before is None else before.shape[0]))
    return Packed(torch.cat(parts), _layout(tuple(sizes), None, step))


def _last(x: Packed, frames: int | None, step: Layout) -> Frames:
    """Each item's last frames, as views."""
    layout = x.layout
    if frames is None or layout.longest <= frames:
        return x
    if not layout.uniform:
        return [item[max(len(item) - frames, 0) :] for item in x.unbind()]
    kept = _layout((frames,) * layout.batch_size, layout.pitch or layout.longest, step)
    return Packed(x.values[layout.longest - frames :], kept)


def _has_room(old: Packed, x: Packed) -> bool:
    layout, values = old.layout, old.values
    if layout.pitch is None or values.dtype != x.values.dtype:
        return False
    room = values.shape[0] - (layout.batch_size - 1) * layout.pitch
    writable = torch.is_inference_mode_enabled() or not values.is_inference()
    return writable and layout.longest + x.layout.longest <= room


def _grown(old: Packed, step: Layout) -> tuple[Layout, Tensor]:
    """The layout of old and new frames, and the rows of the new ones."""
    sizes = tuple(a + b for a, b in zip(old.layout.sizes, step.sizes, strict=True))
    ends = old.layout.offsets + old.lengths
    places = torch.arange(step.total, device=step.device)
    return _layout(sizes, old.layout.pitch, step), (ends - step.offsets)[step.items] + places
