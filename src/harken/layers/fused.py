"""Run neighbouring frame-wise modules as one operation, if nothing could tell the difference.

A module of another class, or with a hook, is called as usual.
"""

from typing import Any

from torch import Tensor, nn

from harken import ops
from harken.core.torch_internals import is_stock, parameter_slots
from harken.layers.basic import Dropout, Linear

_NAMES = {nn.Identity: "identity", nn.ReLU: "relu", nn.SiLU: "silu", nn.GELU: "gelu"}


def activation_name(module: nn.Module) -> str | None:
    """What `harken.ops` calls an activation, if it may stand in for it."""
    exact = module.__dict__.get("approximate", "none") == "none"
    return _NAMES.get(type(module)) if exact and is_stock(module) else None


def project_and_activate(
    x: Tensor, project: nn.Module, activation: nn.Module, dropout: nn.Module | None = None
) -> Tensor:
    """``dropout(activation(project(x)))``, in place if nothing can see the value in between.

    It is a model's largest tensor, so a second one would set the peak of inference's memory.
    """
    y, name, p = project(x), activation_name(activation), _rate(dropout)
    if name is None or p is None:
        return activation(y) if dropout is None else dropout(activation(y))
    overwrite = type(project) is Linear and is_stock(project)
    return ops.activate(y, name, dropout=p, overwrite=overwrite)


def gate(x: Tensor, activation: nn.Module, dropout: nn.Module) -> Tensor:
    """``dropout(first_half * activation(second_half))``."""
    name, p = activation_name(activation), _rate(dropout)
    if name is not None and p is not None:
        return ops.activate(x, name, gated=True, dropout=p)
    content, gates = x.chunk(2, -1)
    return dropout(content * activation(gates))


def normalize(x: Tensor, norm: nn.Module, activation: nn.Module | None = None) -> Tensor:
    """``activation(norm(x))``."""
    parts, name = (
        _layer_norm(norm),
        "identity" if activation is None else activation_name(activation),
    )
    if parts is None or name is None:
        return norm(x) if activation is None else activation(norm(x))
    return ops.normalize(x, parts, name)


def add_and_normalize(
    x: Tensor, branch: Tensor, dropout: nn.Module, weight: float, norm: nn.Module | None
) -> tuple[Tensor, Tensor]:
    """``x + weight * dropout(branch)``, and its norm."""
    parts, p = _layer_norm(norm), _rate(dropout)
    if parts is not None and p is not None:
        return ops.add_and_normalize(x, branch, parts, p, weight)
    sums = x.add(branch if p == 0 else dropout(branch), alpha=weight)
    return sums, sums if norm is None else norm(sums)


def _layer_norm(norm: Any) -> ops.LayerNorm | None:
    if type(norm) not in (nn.LayerNorm, nn.RMSNorm) or not is_stock(norm):
        return None
    own, centred = parameter_slots(norm), type(norm) is nn.LayerNorm
    if own.get("weight") is None or (centred and "bias" not in own):
        return None
    return ops.LayerNorm(own["weight"], own.get("bias"), norm.eps, centred)


def _rate(dropout: nn.Module | None) -> float | None:
    if dropout is None:
        return 0.0
    if type(dropout) is not Dropout or not is_stock(dropout):
        return None
    return dropout.p if dropout.training else 0.0
