"""What each frame may see."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from harken.core.checks import check_counts
from harken.core.errors import Unsupported

Time = TypeVar("Time", int, Tensor)


@dataclass(frozen=True)
class Window:
    """One interval of keys for each query, counted in frames after subsampling.

    A query sees its own chunk, ``left`` frames before it and ``right`` frames after it. None is
    no limit, and a chunk is one frame unless `chunked` says otherwise. So ``Window()`` sees
    everything and ``Window(left=64, right=8)`` is local attention.

    >>> frames = torch.arange(4)
    >>> Window.chunked(2, left_chunks=0).visible(frames[:, None], frames).int()
    tensor([[1, 1, 0, 0],
            [1, 1, 0, 0],
            [0, 0, 1, 1],
            [0, 0, 1, 1]], dtype=torch.int32)
    """

    left: int | None = None
    right: int | None = None
    chunk: int = 1

    def __post_init__(self) -> None:
        check_counts(chunk=self.chunk)
        if self.left is not None:
            check_counts(left=self.left, minimum=0)
        if self.right is not None:
            check_counts(right=self.right, minimum=0)
        if self.chunk > 1 and (self.right != 0 or (self.left or 0) % self.chunk):
            raise ValueError(
                f"with chunk={self.chunk}, right must be 0 and left a whole number of chunks, got "
                f"left={self.left}, right={self.right}. Use Window.chunked(size, left_chunks=n)"
            )

    @classmethod
    def causal(cls, left: int | None = None) -> Window:
        """See the present frame and ``left`` frames before it; by default all."""
        return cls(left=left, right=0)

    @classmethod
    def chunked(cls, size: int, left_chunks: int | None = None) -> Window:
        """See the present chunk of ``size`` frames and ``left_chunks`` more; by default all."""
        check_counts(size=size)
        if left_chunks is None:
            return cls(right=0, chunk=size)
        check_counts(left_chunks=left_chunks, minimum=0)
        return cls(left=left_chunks * size, right=0, chunk=size)

    @property
    def is_full(self) -> bool:
        return self.left is None and self.right is None

    def check_streams(self, layer: str) -> None:
        """Require a window under which ``layer`` can finish a chunk as soon as it has it."""
        if self.right != 0:
            raise Unsupported(
                f"{layer} cannot stream with {self}, which looks past the present chunk. "
                "Use Window.causal() or Window.chunked(size)"
            )

    def chunk_start(self, time: Time) -> Time:
        return time if self.chunk == 1 else time // self.chunk * self.chunk

    def interval(self, query: int, num_keys: int) -> tuple[int, int]:
        """The first key that a query sees, and the key after its last."""
        start = self.chunk_start(query)
        return (
            0 if self.left is None else max(start - self.left, 0),
            num_keys if self.right is None else min(start + self.chunk + self.right, num_keys),
        )

    def visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether queries see keys, given their times as tensors that broadcast."""
        start = self.chunk_start(queries)
        if self.right is None:
            return keys >= (start * 0 if self.left is None else start - self.left)
        visible = keys < start + (self.chunk + self.right)
        return visible if self.left is None else visible & (keys >= start - self.left)


FULL = Window()
CAUSAL = Window.causal()
