"""What one call tells every layer below it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harken.core.checks import check_bias, check_instance, check_mask
from harken.core.devices import to_device
from harken.core.errors import Unsupported
from harken.core.layout import Layout
from harken.core.masks import intersection
from harken.core.packed import Packed
from harken.core.recorder import Recording, active_recordings
from harken.core.state import State
from harken.core.torch_internals import is_exporting
from harken.core.window import FULL, Window

# Models hide keys by -10,000, -1e9 or a type's least number as often as by minus infinity.
_HIDING_BIAS = -9_000.0
# Those of a `Context`, listed since torch.compile cannot merge vars() with another dictionary.
_ATTRIBUTES = (
    *("visibility", "memory_visibility", "default_window"),
    *("memory_values", "state", "recordings"),
)


class Visibility(NamedTuple):
    """Which keys a query sees, and what is added to their scores. None leaves a part open."""

    window: Window | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None

    def updated(self, window: Any, mask: Any, bias: Any, prefix: str = "") -> Visibility:
        """Check a caller's arguments, and let those that are given replace ours."""
        check_window(window)
        if mask is not None:
            check_mask(f"{prefix}mask", mask)
        if bias is not None:
            check_bias(f"{prefix}bias", bias)
        return Visibility(
            self.window if window is None else window,
            self.mask if mask is None else mask,
            self.bias if bias is None else bias,
        )

    def check_shapes(
        self, queries: Layout, keys: Layout, prefix: str = "", num_heads: int | None = None
    ) -> None:
        """Require a mask and a bias that fit these queries and keys."""
        for name, pairs in (("mask", self.mask), ("bias", self.bias)):
            if pairs is not None and not _fits(pairs, queries, keys, num_heads):
                batch, grid = queries.batch_size, f"{queries.padded_length}, {keys.padded_length}"
                raise ValueError(
                    f"{prefix}{name} must be [{grid}], [{batch}, {grid}] or [{batch}, "
                    f"{num_heads or 'heads'}, {grid}], where any axis may be 1, "
                    f"got {list(pairs.shape)}. For [heads, queries, keys] add an axis in "
                    "front; for padding pass lengths"
                )

    def visible_frames(self, layout: Layout) -> Tensor | None:
        """Which rows the mask and the bias show to at least one query; None if there are none."""
        shown = intersection(self.mask, None if self.bias is None else self.bias > _HIDING_BIAS)
        if shown is None:
            return None
        shown = to_device(shown, layout.device).any(1).expand(layout.batch_size, -1, -1)
        queries = torch.arange(shown.shape[1], device=layout.device) < layout.lengths[:, None]
        keys = (shown & queries[..., None]).any(1)
        return keys[layout.items, layout.positions.clamp(max=keys.shape[1] - 1)]


def _fits(pairs: Tensor, queries: Layout, keys: Layout, num_heads: int | None) -> bool:
    if not 2 <= pairs.dim() <= 4:
        return False
    if pairs.dim() == 4 and num_heads is not None and pairs.shape[1] not in (1, num_heads):
        return False
    if is_exporting():  # Comparing sizes would fix them in the graph.
        return True
    return (pairs.dim() == 2 or pairs.shape[0] in (1, queries.batch_size)) and all(
        size == 1 or layout.longest <= size <= layout.padded_length
        for size, layout in zip(pairs.shape[-2:], (queries, keys), strict=True)
    )


def check_window(window: Window | None) -> Window | None:
    """Require a window or None, and return it."""
    if window is not None:
        check_instance("window", window, Window, "harken.Window.causal()")
    return window


class Context:
    """The window, masks, state and recordings of one call.

    A block hands its context to each child: ``self.attention(x, context=context)``. A context is
    never changed, and is not a dataclass, which FSDP2 would copy and cast.

    Attributes:
        visibility: What frames see of each other.
        memory_visibility: What they see of the memory, in cross-attention.
        default_window: The window of layers that have none of their own, if the call has none.
        memory_values: What cross-attention takes its values from, if not the memory.
        state: What layers remember between the steps of a stream or a search; None offline.
    """

    def __init__(
        self,
        *,
        visibility: Visibility | None = None,
        memory_visibility: Visibility | None = None,
        default_window: Window | None = None,
        memory_values: Packed | None = None,
        state: State | None = None,
        recordings: tuple[Recording, ...] | None = None,
    ) -> None:
        self.visibility = Visibility() if visibility is None else visibility
        self.memory_visibility = Visibility() if memory_visibility is None else memory_visibility
        self.default_window = FULL if default_window is None else default_window
        self.memory_values = memory_values
        self.state = state
        self.recordings = active_recordings() if recordings is None else recordings

    def replace(self, **changes: Any) -> Context:
        """A copy with other attributes."""
        return Context(**({name: getattr(self, name) for name in _ATTRIBUTES} | changes))

    @property
    def window(self) -> Window:
        """What each frame may see."""
        return self.default_window if self.visibility.window is None else self.visibility.window

    def observer(self, layer: nn.Module) -> Callable[[Tensor], None] | None:
        """Where ``layer`` should send its attention weights, if anyone records them."""
        recordings = [r for r in self.recordings if r.wants_attention(layer)]
        if not recordings:
            return None

        def observe(weights: Tensor) -> None:
            for recording in recordings:
                recording.add_attention(layer, weights)

        return observe

    def require_offline(self, layer: str) -> None:
        """Refuse a step of a stream or a search."""
        if self.state is not None:
            raise Unsupported(
                f"{layer} reads each item whole, so it cannot stream. Run it offline, or replace "
                "it by a layer that looks only at the past"
            )

    def require_whole_items(self, layer: str, *, masks: bool = False) -> None:
        """Refuse what would hide frames from a layer that reads each item whole."""
        self.require_offline(layer)
        if not self.window.is_full:
            raise Unsupported(
                f"{layer} reads each item whole, so it takes no window, and got {self.window}"
            )
        if masks:
            self.require_no_masks(layer)

    def require_no_masks(self, layer: str) -> None:
        """Refuse a mask or a bias, which this layer would ignore."""
        if self.visibility.mask is not None or self.visibility.bias is not None:
            raise Unsupported(f"{layer} takes no mask or bias. For padding pass lengths")

    def require_steps(self, layer: str) -> None:
        """In a step, require a window under which the frames so far have their final results."""
        if self.state is not None:
            self.window.check_streams(layer)
            self._require_whole_chunks(layer)

    def _require_whole_chunks(self, layer: str) -> None:
        if self.state is not None and self.window.chunk > 1 and not self.state.whole_chunks:
            raise Unsupported(f"under {self.window}, {layer} needs the whole prefix at each step")

    def once[T](self, owner: nn.Module, build: Callable[[], T]) -> T:
        """Make something of the memory: in a search at its first step, and else at each call."""
        return build() if self.state is None else self.state.once(owner, build)

    def with_history(self, owner: nn.Module, x: Packed, frames: int | None) -> Packed:
        """Return ``x`` behind up to ``frames`` earlier frames of each sequence; None is all.

        Offline there are none. Undo it on the result with `without_history`.
        """
        self._require_whole_chunks(type(owner).__name__)
        return x if self.state is None else self.state.extend(owner, x, frames)

    def with_tail(self, owner: nn.Module, x: Packed) -> Packed:
        """Append a frame of zeros to each sequence that ends here. Offline all do.

        So that a stream calls it once more at its end, ``owner.has_tail`` must be True.
        """
        old = x.layout
        if self.state is None:
            new = old.resized(lambda length: length + 1)
        elif (ends := self.state.ends) is None:
            raise Unsupported(
                f"{type(owner).__name__} adds frames where an item ends, which an exported step or "
                "a search does not know. Export the model itself"
            )
        elif not ends:
            return x
        else:
            new = Layout.from_sizes([n + (i in ends) for i, n in enumerate(old.sizes)], old.device)
            new.starts, new.constants = old.starts, old.constants
            new.time_range = old.time_range and (old.time_range[0], old.time_range[1] + 1)
        values = x.values.new_zeros(new.total, *x.values.shape[1:])
        return Packed(values.index_put((new.offsets[old.items] + old.positions,), x.values), new)

    def without_history(self, y: Packed, new: Layout) -> Packed:
        """Keep each sequence's last frames in ``y``, as many as it has in ``new``."""
        if self.state is None:
            return y
        old, last = y.layout, self.state.sequences(new)
        if old.uniform and last.uniform:
            return Packed(old.pad(y.values)[:, old.longest - last.longest :].flatten(0, 1), new)

        def rows() -> Tensor:
            return (old.offsets + old.lengths - last.lengths)[last.items] + last.positions

        return Packed(y.values.index_select(0, old.paired("last", last, rows)), new)
