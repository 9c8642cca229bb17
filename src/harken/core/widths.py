"""How many features a part takes and gives, where it says."""

from torch import nn

from harken.core.checks import check_counts
from harken.core.module import Layer, Module


def check_joins(first: nn.Module | None, second: nn.Module, names: tuple[str, str]) -> None:
    """Require one part's output to be as wide as the next one's input, where both say."""
    gives, takes = declared_dim(first), input_dim(second)
    if None not in (gives, takes) and gives != takes:
        raise ValueError(f"{names[0]} gives {gives} features, but {names[1]} takes {takes}")


def input_dim(part: nn.Module) -> int | None:
    """The features that a part takes, where it says."""
    if isinstance(part, nn.Sequential):
        changing = (layer for layer in part if not _keeps_width(layer))
        return next(map(input_dim, changing), None)
    return getattr(part, "in_features", getattr(part, "input_dim", None))


def _keeps_width(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Dropout | nn.LayerNorm | nn.RMSNorm | Layer)


def declared_dim(part: nn.Module | None, default: int | None = None) -> int | None:
    """The features that a part gives, where it says."""
    if hasattr(part, "out_features"):
        return getattr(part, "out_features", None)
    return getattr(part, "dim", default) if isinstance(part, Module) else None


def output_dim(part: nn.Module, dim: int | None) -> int:
    """The features that an encoder or a decoder gives: the caller's ``dim``, or its own."""
    dim = getattr(part, "dim", None) if dim is None else dim
    if dim is None:
        raise TypeError(f"{type(part).__name__} does not say how wide its output is. Pass dim=")
    check_counts(dim=dim)
    return dim
