"""What attention is asked to compute, whichever route computes it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from harken.core.packed import Packed
from harken.core.torch_internals import is_exporting
from harken.core.window import FULL, Window


class Relative(NamedTuple):
    """Transformer-XL's position term: ``queries[i] · table[zero + j - i]`` for query i and key j.

    Attributes:
        queries: ``[rows, heads, width]``.
        table: ``[distances, heads, width]``, for every distance between the longest items.
        zero: The table's row for a key at the query's own time.
    """

    queries: Tensor
    table: Tensor
    zero: int


class Task(NamedTuple):
    """The options of one attention.

    Attributes:
        scale: Multiplies the scores, the relative term included.
        window: The keys that each query sees.
        align_end: Whether an item's last query is at the time of its last key, as when keys are
            cached. Otherwise the first is at the time of the first.
        relative: A position term to add to the scores.
        dropout: The probability of dropping a weight.
        mask: Booleans that broadcast to ``[batch, heads, queries, keys]``; True is visible.
        bias: Numbers to add to the scores, in the same shapes.
        observe: Is given the weights before dropout, ``[batch, heads, queries, keys]``.
        extra: More keys and values, ``[count, heads, width]``, which every query sees. Their
            weights come last.
        distances: Each key's time less the queries', in a mask's shapes, where all of an item's
            queries share one time. The relative term then reads these, and there is no window.
        rounded: Whether products may round their factors to bfloat16, as in an int8 model.
    """

    scale: float
    window: Window = FULL
    align_end: bool = False
    relative: Relative | None = None
    dropout: float = 0.0
    mask: Tensor | None = None
    bias: Tensor | None = None
    observe: Callable[[Tensor], None] | None = None
    extra: tuple[Tensor, Tensor] | None = None
    distances: Tensor | None = None
    rounded: bool = False

    @property
    def needs_grid(self) -> bool:
        """Whether it has a part that is given or wanted for each pair, or is being exported."""
        pairwise = self.mask, self.bias, self.observe, self.extra, self.distances
        return any(part is not None for part in pairwise) or is_exporting()

    @property
    def extra_keys(self) -> int:
        return 0 if self.extra is None else len(self.extra[0])

    @property
    def is_plain(self) -> bool:
        """Whether it needs no window, position term or dropout, which PyTorch's kernel lacks."""
        return self.window.is_full and self.relative is None and not self.dropout


def repeat_heads(
    queries: Packed, keys: Packed, values: Packed, task: Task
) -> tuple[Packed, Packed, Task]:
    """Give each head of the queries its own copy of the keys and values that it shares."""
    count = queries.values.shape[1] // max(keys.values.shape[1], 1)
    if count <= 1:
        return keys, values, task

    def repeated(x: Tensor) -> Tensor:
        return x[:, :, None].expand(-1, -1, count, -1).flatten(1, 2)

    extra = task.extra and (repeated(task.extra[0]), repeated(task.extra[1]))
    return keys.map(repeated), values.map(repeated), task._replace(extra=extra)
