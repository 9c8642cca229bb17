"""Which row of a packed tensor is which frame of which item."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from harken.core.checks import Lengths, check_sizes, lengths_tensor
from harken.core.devices import integers, to_device
from harken.core.torch_internals import (
    assert_in_graph,
    assume_in_graph,
    is_exporting,
    is_jit_tracing,
)


class Layout:
    """The shape of a batch of sequences, computed once and shared by every layer.

    Not a dataclass, which FSDP2 would copy and cast.

    Attributes:
        lengths: Frames per item, on the batch's device.
        total: ``sum(lengths)``, which is the number of rows unless there is a ``pitch``.
        padded_length: The time axis of the padded tensor that the batch came from.
        longest: The longest item. A traced graph cannot read it, and takes ``padded_length``.
        uniform: Whether all items are known to have ``longest`` frames.
        starts: The time of each item's first frame, or None for zero.
        time_range: The earliest time and the time after the latest, if the host knows them.
        constants: In a step of a stream or a search, what that keeps for all of its steps. Only
            this may hold what derives from weights.
        pitch: The rows from one item's start to the next, if a state has left room between them.
    """

    pitch: int | None = None
    time_range: tuple[int, int] | None = None
    constants: dict[Hashable, Any] | None = None

    def __init__(
        self,
        lengths: Tensor,
        total: int,
        longest: int,
        *,
        padded_length: int | None = None,
        uniform: bool = False,
        sizes: tuple[int, ...] | None = None,
        cells: tuple[Tensor, Tensor] | None = None,
        pitch: int | None = None,
    ) -> None:
        self.lengths, self.total, self.longest = lengths, total, longest
        self.padded_length = longest if padded_length is None else padded_length
        self.uniform, self.pitch = uniform, pitch
        self.starts: Tensor | None = None
        self._sizes, self._cells = sizes, cells
        self._cache: dict[Hashable, Any] = {}

    @classmethod
    def from_sizes(
        cls,
        sizes: Sequence[int],
        device: torch.device,
        padded_length: int = 0,
        *,
        multiple: int = 1,
        pitch: int | None = None,
    ) -> Layout:
        """Lay out items whose lengths the host knows. ``longest`` is rounded up to ``multiple``."""
        longest, total = -(-(max(sizes) if sizes else 0) // multiple) * multiple, sum(sizes)
        return cls(
            integers(sizes, device),
            total,
            longest,
            padded_length=max(padded_length, longest),
            uniform=total == longest * len(sizes),
            sizes=tuple(sizes),
            pitch=pitch,
        )

    @classmethod
    def from_lengths(cls, lengths: Tensor, padded_length: int) -> Layout:
        """Lay out items of at most ``padded_length`` frames, in a way that can be traced."""
        if not is_compiling():
            return cls.from_sizes(lengths.tolist(), lengths.device, padded_length)
        real = torch.arange(padded_length, device=lengths.device) < lengths[:, None]
        items, positions = real.nonzero().unbind(1)
        return cls(lengths, items.shape[0], padded_length, cells=(items, positions))

    @classmethod
    def from_padded(cls, x: Tensor, lengths: Lengths | None, name: str = "lengths") -> Layout:
        """Check a caller's ``lengths`` against ``x`` and lay out its real frames."""
        if is_jit_tracing():
            raise RuntimeError(
                "torch.jit.trace would fix this batch's lengths in the graph. Use torch.export"
            )
        batch_size, padded_length = x.shape[:2]
        if lengths is None:
            full = torch.full((batch_size,), padded_length, dtype=torch.long, device=x.device)
            sizes = None if is_compiling() else (padded_length,) * batch_size
            return cls(full, batch_size * padded_length, padded_length, uniform=True, sizes=sizes)
        lengths = lengths_tensor(name, lengths, batch_size)
        if is_compiling():
            lengths = to_device(lengths.long(), x.device)
            misfits = ((lengths < 0) | (lengths > padded_length)).sum()
            assert_in_graph(misfits == 0, f"{name} must lie between 0 and the padded length")
            return cls.from_lengths(lengths, padded_length)
        counts = lengths.tolist()
        check_sizes(name, counts, padded_length)
        return cls.from_sizes(counts, x.device, padded_length)

    @classmethod
    def of_step(
        cls, items: int, beams: int, time: int, device: torch.device, constants: Any
    ) -> Layout:
        """Lay out one step of a search: an item's rows are its hypotheses, all at ``time``."""
        layout, rows = (
            cls.from_sizes((beams,) * items, device),
            torch.arange(items * beams, device=device),
        )
        layout._cells, layout.starts = (
            (rows // beams, torch.zeros_like(rows)),
            rows.new_full((items,), time),
        )
        layout.time_range, layout.constants = (time, time + 1), constants
        return layout

    def resized(self, resize: Callable[[Any], Any]) -> Layout:
        """Map every length through ``resize``, which must take an integer or a tensor."""
        padded_length = resize(self.padded_length)
        if is_compiling():
            # PyTorch would refuse inputs so short that the grid has one column, so it gets more.
            layout = Layout.from_lengths(resize(self.lengths), resize(self.longest) + 2)
            layout.padded_length = _unguarded(padded_length) if is_exporting() else padded_length
        else:
            layout = Layout.from_sizes([resize(n) for n in self.sizes], self.device, padded_length)
        layout.starts = None if self.starts is None else resize(self.starts)
        layout.time_range = self.time_range and (
            resize(self.time_range[0]),
            resize(self.time_range[1]),
        )
        layout.constants = self.constants
        return layout

    def starting_at(self, starts: Tensor | Sequence[int], constants: Any = None) -> Layout:
        """The same rows, with each item's first frame at the time in ``starts``."""
        if isinstance(starts, Tensor):
            return self._copy(starts=starts, time_range=None, constants=constants)
        stops = [start + size for start, size in zip(starts, self.sizes, strict=True)]
        time_range = min(starts, default=0), max(stops, default=0)
        return self._copy(
            starts=integers(starts, self.device), time_range=time_range, constants=constants
        )

    def to(self, device: torch.device) -> Layout:
        """The same rows on another device."""
        if device == self.device:
            return self
        starts = None if self.starts is None else to_device(self.starts, device)
        return self._copy(lengths=to_device(self.lengths, device), starts=starts, _cells=None)

    def _copy(self, **changes: Any) -> Layout:
        layout = Layout(self.lengths, self.total, self.longest)
        for name, value in (*vars(self).items(), *changes.items()):
            setattr(layout, name, value)
        layout._cache = {}
        return layout

    def cached[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Build something that depends on the layout alone, once for all layers."""
        if is_compiling():
            return build()
        if key not in self._cache:
            if torch.is_inference_mode_enabled():
                # The same batch may be trained on later, and autograd refuses inference tensors.
                with torch.inference_mode(False), torch.no_grad():
                    return self.cached(key, build)
            self._cache[key] = build()
        return self._cache[key]

    def paired[T](self, key: Hashable, other: Layout, build: Callable[[], T]) -> T:
        """As `cached`, for something that depends on another layout's lengths too."""
        return build() if is_compiling() else self.cached((key, other.sizes, other.longest), build)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cache": {}, "constants": None}

    @property
    def device(self) -> torch.device:
        return self.lengths.device

    @property
    def batch_size(self) -> int:
        return self.lengths.shape[0]

    @property
    def streaming(self) -> bool:
        """Whether the items are pieces of longer sequences."""
        return self.constants is not None

    @property
    def is_single(self) -> bool:
        """Whether there is one item, whose rows need no index. A graph must not assume so."""
        return not is_compiling() and self._sizes is not None and len(self._sizes) == 1

    @property
    def sizes(self) -> tuple[int, ...]:
        """Frames per item, on the host. Traced code must use ``lengths`` instead."""
        if self._sizes is None:
            self._sizes = tuple(self.lengths.tolist())
        return self._sizes

    @property
    def offsets(self) -> Tensor:
        """Each item's first row, ``[batch]``."""
        if (pitch := self.pitch) is not None:
            return self.cached(
                "offsets", lambda: pitch * torch.arange(self.batch_size, device=self.device)
            )
        return self.cached("offsets", lambda: self.lengths.cumsum(0) - self.lengths)

    @property
    def items(self) -> Tensor:
        """Each row's item, ``[total]``."""
        if self._cells is not None:
            return self._cells[0]
        return self.cached(
            "items", lambda: torch.repeat_interleave(self.lengths, output_size=self.total)
        )

    @property
    def positions(self) -> Tensor:
        """Each row's place in its item, ``[total]``."""
        if self._cells is not None:
            return self._cells[1]
        return self.cached(
            "positions",
            lambda: torch.arange(self.total, device=self.device) - self.offsets[self.items],
        )

    @property
    def times(self) -> Tensor:
        """Each row's place in its whole sequence, which in a stream began earlier."""
        return self.positions if self.starts is None else self.positions + self.starts[self.items]

    @property
    def reversed_rows(self) -> Tensor:
        """The rows in the order that runs each item backwards, ``[total]``."""
        return (self.offsets + self.lengths - 1)[self.items] - self.positions

    @property
    def real(self) -> Tensor:
        """Which cells of the padded grid hold a frame, ``[batch, longest]``."""
        return self.cached(
            "real", lambda: torch.arange(self.longest, device=self.device) < self.lengths[:, None]
        )

    def pad(self, values: Tensor, length: int | None = None) -> Tensor:
        """Spread rows over ``[batch, length, ...]``, with zeros past each item."""
        tail = values.shape[1:]
        if self.pitch is not None or self.uniform:
            shape = self.batch_size, self.longest, *tail
            if self.pitch is None:
                grid = values.reshape(shape)
            else:
                grid = values.as_strided(shape, (self.pitch * values.stride(0), *values.stride()))
            if length is None or length == self.longest:
                return grid
            return F.pad(grid, (0, 0) * len(tail) + (0, length - self.longest))
        length = self.longest if length is None else length
        if self._is_audio(values.dim()):
            items = values.split_with_sizes(self.sizes)
            return torch.stack([F.pad(item, (0, length - len(item))) for item in items])
        grid = values.new_zeros(self.batch_size * length, *tail)
        grid.index_put_((self._grid_rows(length),), values)
        return grid.view(self.batch_size, length, *tail)

    def unpad(self, grid: Tensor) -> Tensor:
        """Collect the real frames of ``[batch, time, ...]`` as rows."""
        if self.uniform:
            real = grid if grid.shape[1] == self.longest else grid[:, : self.longest]
            return real.flatten(0, 1)
        if self._is_audio(grid.dim() - 1):
            return torch.cat([row[:size] for row, size in zip(grid, self.sizes, strict=True)])
        return grid.flatten(0, 1).index_select(0, self._grid_rows(grid.shape[1]))

    def _is_audio(self, axes: int) -> bool:
        """Long items of single numbers are cheaper to copy one by one than to index."""
        return axes == 1 and not is_compiling() and self.total > 1024 * self.batch_size

    def _grid_rows(self, length: int) -> Tensor:
        return self.cached(("grid", length), lambda: self.items * length + self.positions)


def _unguarded(size: int) -> int:
    """The same size, as data, about which an exported graph assumes nothing."""
    size = torch.full((), size, dtype=torch.long).item()  # type: ignore[assignment]
    assume_in_graph(size >= 0)
    return size
