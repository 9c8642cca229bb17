"""The residual connections of Transformer and Conformer blocks."""

from typing import Any

from torch import Tensor, nn

from harken.core.context import Context
from harken.core.packed import Packed
from harken.layers.fused import add_and_normalize, normalize


class Residual:
    """A block's running sum, with a norm before each layer or after each sum.

    A sum waits for the norm that follows it, so that the two take one pass.
    """

    def __init__(self, x: Packed, context: Context, norm_first: bool = True) -> None:
        self._sum, self._layout, self._context = x.values, x.layout, context
        self._norm_first = norm_first
        self._waiting: tuple[Tensor, nn.Module, float] | None = None

    def add(
        self,
        layer: nn.Module,
        norm: nn.Module,
        dropout: nn.Module,
        weight: float = 1.0,
        **inputs: Any,
    ) -> None:
        """Add ``weight`` times a layer's output, after dropout."""
        x = Packed(self._normed(norm) if self._norm_first else self._sum, self._layout)
        self._waiting = layer(x, context=self._context, **inputs).values, dropout, weight
        if not self._norm_first:
            self._sum = self._normed(norm)

    def result(self, norm: nn.Module | None = None) -> Packed:
        """The sum, after a last norm if one is given."""
        return Packed(self._normed(norm), self._layout)

    def _normed(self, norm: nn.Module | None) -> Tensor:
        if self._waiting is None:
            return self._sum if norm is None else normalize(self._sum, norm)
        self._sum, normed = add_and_normalize(self._sum, *self._waiting, norm)
        self._waiting = None
        return normed
