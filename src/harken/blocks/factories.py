"""What the encoders share in turning sizes into parts."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from harken.core.checks import check_counts, check_depth, describe
from harken.core.module import Module
from harken.layers.positions import (
    ABSOLUTE,
    Positions,
    PositionsName,
    check_positions,
    make_positions,
)

Factory = Callable[..., nn.Module]
Norm = Callable[[int], nn.Module]

# Other parts use these too, or they must be given, so a factory is free to ignore them.
_SHARED = ("dim", "num_heads", "dropout", "activation")


def builder(
    name: str, factory: Factory, given: Mapping[str, Any], **sizes: Any
) -> Callable[[], nn.Module]:
    """Bind a factory to those of ``sizes`` that it takes and has not bound already.

    An option that the user has ``given`` to the encoder must not go unused.
    """
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(
            f"{name} must be a function or a class that builds a new module for each block, "
            f"got {describe(factory)}"
        )
    parameters = inspect.signature(factory).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    bound = factory.keywords if isinstance(factory, functools.partial) else {}
    taken = {k: v for k, v in sizes.items() if (takes_all or k in parameters) and k not in bound}
    for option in sizes.keys() - taken.keys() - set(_SHARED):
        if option in given and sizes[option] is not None:
            raise ValueError(
                f"{option}={sizes[option]!r} would have no effect, since the {name} factory does "
                "not take it. Leave it out, or let the factory take it"
            )

    def build() -> nn.Module:
        part = factory(**taken)
        if not isinstance(part, Module):
            raise TypeError(f"{name} must build a harken.SequenceModule, got {describe(part)}")
        return part

    return build


def check_norm(norm: Norm, dim: int, norm_first: bool = True) -> None:
    """Check what blocks say about their norms."""
    check_counts(dim=dim)
    if isinstance(norm, nn.Module) or not callable(norm):
        raise TypeError(f"norm must be a class such as torch.nn.RMSNorm, got {describe(norm)}")
    if not isinstance(norm_first, bool):
        raise TypeError(f"norm_first must be True or False, got {describe(norm_first)}")


def split_positions(
    positions: PositionsName, *, dim: int, num_layers: int, num_heads: int, max_length: int | None
) -> tuple[Positions | None, PositionsName]:
    """Check the sizes, and return the scheme of the stack's input and that of each attention."""
    check_counts(dim=dim, num_heads=num_heads)
    check_depth(num_layers)
    if isinstance(positions, Positions):
        raise TypeError(
            "positions must be a name here, since each layer needs a scheme of its own. "
            "Build the module in an attention= factory"
        )
    check_positions(positions, max_length)
    if positions not in ABSOLUTE:
        return None, positions
    added = make_positions(positions, dim=dim, num_heads=1, head_dim=dim, max_length=max_length)
    return added, None
