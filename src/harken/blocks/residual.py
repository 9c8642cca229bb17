"""The residual connection of Transformer and Conformer blocks."""

from typing import Any

from torch import nn

from harken.core.context import Context
from harken.core.packed import Packed


def residual(
    x: Packed,
    layer: nn.Module,
    norm: nn.Module,
    dropout: nn.Module,
    norm_first: bool,
    context: Context,
    weight: float = 1.0,
    **inputs: Any,
) -> Packed:
    """Add a layer's output to its input, with a norm before the layer or after the sum."""
    y = layer(x.map(norm) if norm_first else x, context=context, **inputs).values
    y = x.values.add(dropout(y) if dropout.training else y, alpha=weight)
    return Packed(y if norm_first else norm(y), x.layout)
