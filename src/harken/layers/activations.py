"""Activations, by name or by class."""

from collections.abc import Callable

from torch import nn

from harken.core.checks import check_choice, describe

Activation = str | Callable[[], nn.Module]

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
}


def make_activation(activation: Activation, name: str = "activation") -> nn.Module:
    """Build an activation from its name, or from a class such as `torch.nn.Mish`."""
    if isinstance(activation, str):
        check_choice(name, activation, _ACTIVATIONS)
        return _ACTIVATIONS[activation]()
    try:
        module = activation()
    except TypeError:
        module = None
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"{name} must be a name such as 'gelu' or a class such as torch.nn.GELU, "
            f"got {describe(activation)}"
        )
    return module
