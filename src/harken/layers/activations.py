"""Activations, by name or by class."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from harken.core.checks import check_choice, describe
from harken.core.torch_internals import has_hooks
from harken.layers.basic import Linear

Activation = str | Callable[[], nn.Module]

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
}


_IN_PLACE: dict[type, Callable[[Tensor], Tensor]] = {
    nn.ReLU: Tensor.relu_,
    nn.SiLU: partial(F.silu, inplace=True),
}


def project_and_activate(x: Tensor, project: nn.Module, activation: nn.Module) -> Tensor:
    """``activation(project(x))``, in place if nothing can see the value in between.

    It is a model's largest tensor, so a second one would set the peak of inference's memory.
    """
    y = project(x)
    in_place = _IN_PLACE.get(type(activation)) if isinstance(project, Linear) else None
    if in_place is None or y.requires_grad or has_hooks(project) or has_hooks(activation):
        return activation(y)
    return in_place(y)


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
