"""Two sequences that attend to each other (Lu et al., 2019)."""

from functools import partial
from typing import Any

from torch import Tensor

from harken.blocks.factories import Factory, Norm, builder, check_norm
from harken.core.checks import Lengths, check_counts
from harken.core.context import Context, Visibility
from harken.core.module import Module
from harken.core.packed import Packed, as_packed
from harken.core.window import Window
from harken.layers.attention import MultiHeadAttention


class TwoWayAttention(Module):
    """``x`` attends to the memory, and the memory to ``x``. It returns both, in that order.

    Args:
        dim: Features per frame of ``x``.
        memory_dim: Those of the memory; by default ``dim``.
        num_heads: Heads per attention.
        head_dim: Their width; by default each side's features over ``num_heads``.
        output_dim: The width of both outputs; by default each has its own input's.
        dropout: Applied to the attention weights.
        residual: Add each input to its output.
        norm: Builds a norm for each output, which comes before the sum.
        attention: Builds each direction, such as `SingleHeadAttention` or `NystromAttention`. It
            is given those of the first six that it takes.

    >>> layer = TwoWayAttention(dim=8, memory_dim=6, num_heads=2)
    >>> text, audio = torch.randn(2, 5, 8), torch.randn(2, 40, 6)
    >>> [y.shape for y in layer(text, [5, 3], memory=audio, memory_lengths=[22, 40])]
    [torch.Size([2, 5, 8]), torch.Size([2, 40, 6])]
    """

    def __init__(
        self,
        *,
        dim: int,
        memory_dim: int | None = None,
        num_heads: int = 1,
        head_dim: int | None = None,
        output_dim: int | None = None,
        dropout: float = 0.0,
        residual: bool = True,
        norm: Norm | None = None,
        attention: Factory = MultiHeadAttention,
    ) -> None:
        super().__init__()
        memory_dim = dim if memory_dim is None else memory_dim
        check_counts(dim=dim, memory_dim=memory_dim)
        if norm is not None:
            check_norm(norm, dim)
        if residual and output_dim is not None and {dim, memory_dim} != {output_dim}:
            raise ValueError(
                f"a residual cannot add inputs of {dim} and {memory_dim} features to outputs of "
                f"{output_dim}. Leave output_dim out, or pass residual=False"
            )
        self.input_dim, self.memory_dim, self.residual = dim, memory_dim, residual
        sizes = {"num_heads": num_heads, "head_dim": head_dim, "output_dim": output_dim}
        bind = partial(builder, "attention", attention, self.arguments, dropout=dropout, **sizes)
        self.attention = bind(dim=dim, memory_dim=memory_dim)()
        self.memory_attention = bind(dim=memory_dim, memory_dim=dim)()
        self.norm, self.memory_norm = (
            None if norm is None else norm(output_dim or width) for width in (dim, memory_dim)
        )

    def forward(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None = None,
        *,
        memory: Tensor | Packed,
        memory_lengths: Lengths | None = None,
        window: Window | None = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        reverse_mask: Tensor | None = None,
        context: Context | None = None,
    ) -> tuple[Any, Any]:
        """Each output has its input's form. A mask or a bias is ``[..., x, memory]``.

        The way back takes their transposes, or as its mask ``reverse_mask``, ``[..., memory, x]``.
        """
        if context is None:
            self._check_frames("memory", memory, self.memory_dim)
        first, context = self._enter(x, lengths, window, None, None, context)
        context.require_whole_items("TwoWayAttention")
        second = as_packed(memory, memory_lengths, "memory", "memory_lengths")
        context = Context(recordings=context.recordings)
        y = self.attention(first, memory=second, mask=mask, bias=bias, context=context)
        mask, bias = (None if pairs is None else pairs.mT for pairs in (mask, bias))
        if reverse_mask is not None:
            way_back = Visibility().updated(None, mask := reverse_mask, None, "reverse_")
            way_back.check_shapes(second.layout, first.layout, "reverse_")
        z = self.memory_attention(second, memory=first, mask=mask, bias=bias, context=context)
        return (
            self._finish(y, self.norm, first, x),
            self._finish(z, self.memory_norm, second, memory),
        )

    def _finish(self, y: Packed, norm: Any, frames: Packed, given: Tensor | Packed) -> Any:
        y = y if norm is None else y.map(norm)
        return self._leave(y + frames if self.residual else y, frames, given)
