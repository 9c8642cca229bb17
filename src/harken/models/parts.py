"""How models hold the parts that users hand them."""

from torch import nn

from harken.core.checks import check_counts
from harken.core.context import Context
from harken.core.module import Module
from harken.core.packed import Packed


def apply(part: nn.Module | None, x: Packed, context: Context) -> Packed:
    """Run a harken module, a `torch.nn.Sequential`, or any other layer on each frame alone."""
    if part is None:
        return x
    if any(isinstance(module, Module) for module in part.modules()):
        if not isinstance(part, nn.Sequential):
            return part(x, context=context)
        for layer in part:
            x = apply(layer, x, context)
        return x
    return x.map(part)


def input_dim(part: nn.Module) -> int | None:
    """The features that a part takes, where it says."""
    return part.in_features if isinstance(part, nn.Linear) else getattr(part, "input_dim", None)


def encoder_dim(encoder: nn.Module, dim: int | None) -> int:
    """The width of an encoder's output: the caller's ``dim``, or the encoder's own."""
    dim = getattr(encoder, "dim", input_dim(encoder)) if dim is None else dim
    if dim is None:
        raise TypeError(f"{type(encoder).__name__} does not say how wide its output is. Pass dim=")
    check_counts(dim=dim)
    return dim
