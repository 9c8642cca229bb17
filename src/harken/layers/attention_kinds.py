"""Single-head and Nyström attention, both as kinds of multi-head attention."""

from typing import Any

from torch import nn

from harken import ops
from harken.core.checks import check_choice
from harken.core.context import Context
from harken.core.packed import Packed
from harken.layers.attention import MultiHeadAttention
from harken.layers.positions import AlibiPositions, RelativePositions
from harken.ops.attention.task import repeat_heads
from harken.ops.nystrom import Segments


class SingleHeadAttention(MultiHeadAttention):
    """One head and no output projection, so the values have ``output_dim`` features.

    It takes the other arguments of `MultiHeadAttention`.

    >>> SingleHeadAttention(dim=8, head_dim=4, output_dim=6)(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 6])
    """

    def __init__(
        self, *, dim: int, output_dim: int | None = None, num_heads: int = 1, **options: Any
    ) -> None:
        check_choice("num_heads", num_heads, (1,))
        output_dim = dim if output_dim is None else output_dim
        super().__init__(
            dim=dim, num_heads=1, value_head_dim=output_dim, output_dim=output_dim, **options
        )
        self.output = nn.Identity()


class NystromAttention(MultiHeadAttention):
    """Approximate attention in linear time, through landmarks (Xiong et al., 2021).

    An item with no more frames than landmarks gets exact attention. Every frame sees the whole
    item, so it takes no window, mask, bias or relative positions. It takes the other arguments of
    `MultiHeadAttention`; the paper has ``value_kernel_size=33``.

    Args:
        num_landmarks: Each is the mean of one segment of an item.
        inverse_iterations: The steps that approximate the inverse of the landmarks' attention.
        segments: ``"even"`` spreads an item's frames over the segments. ``"padded"`` gives all
            the same size, and leaves the first ones short or empty.

    >>> attention = NystromAttention(dim=8, num_heads=2, num_landmarks=4)
    >>> attention(torch.randn(2, 50, 8), [50, 3]).shape
    torch.Size([2, 50, 8])
    """

    def __init__(
        self,
        *,
        num_landmarks: int = 64,
        inverse_iterations: int = 6,
        segments: Segments = "even",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if isinstance(self.positions, RelativePositions | AlibiPositions):
            raise ValueError(
                "Nyström attention scores no pairs of frames, so it takes no relative positions. "
                "Pass positions='rotary' or 'sinusoidal'"
            )
        for name in ("window", "learned_key", "zero_key"):
            if options.get(name):
                raise ValueError(f"Nyström attention takes no {name}. Use MultiHeadAttention")
        self.nystrom = ops.Nystrom(num_landmarks, inverse_iterations, segments)

    def compute(self, x: Packed, memory: Packed | None, context: Context) -> Packed:
        context.require_whole_items("NystromAttention", masks=True)
        return super().compute(x, memory, context)

    def _attend(self, queries: Packed, keys: Packed, values: Packed, task: ops.Task) -> Packed:
        return ops.attend_nystrom(queries, *repeat_heads(queries, keys, values, task), self.nystrom)
