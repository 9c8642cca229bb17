"""What the encoders share in turning sizes into parts."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from harken.core.checks import check_counts, check_heads, describe
from harken.layers.positions import ABSOLUTE, Positions, PositionsName, make_positions

Factory = Callable[..., nn.Module]
Norm = Callable[[int], nn.Module]


def build(name: str, factory: Factory, **sizes: Any) -> nn.Module:
    """Call a factory with those of ``sizes`` that it takes and has not bound already."""
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(
            f"{name} must be a function or a class that builds a new module for each block, "
            f"got {describe(factory)}"
        )
    parameters = inspect.signature(factory).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    bound = factory.keywords if isinstance(factory, functools.partial) else {}
    return factory(
        **{k: v for k, v in sizes.items() if (takes_all or k in parameters) and k not in bound}
    )


def split_positions(
    positions: PositionsName, *, dim: int, num_layers: int, num_heads: int, max_length: int | None
) -> tuple[Positions | None, PositionsName]:
    """Check the sizes, and return the scheme of the stack's input and that of each attention."""
    check_counts(num_layers=num_layers)
    check_heads(num_heads, dim=dim)
    if isinstance(positions, Positions):
        raise TypeError(
            "positions must be a name here, since each layer needs a scheme of its own. "
            "Build the module in an attention= factory"
        )
    scheme = make_positions(
        positions, dim=dim, num_heads=num_heads, head_dim=dim // num_heads, max_length=max_length
    )
    return (scheme, None) if positions in ABSOLUTE else (None, positions)
