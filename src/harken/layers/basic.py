"""PyTorch's frame-wise layers, on harken's tuned routes."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from harken import ops
from harken.core.checks import check_choice, check_probabilities, describe

Activation = str | Callable[[], nn.Module]

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
}


class Linear(nn.Linear):
    """`torch.nn.Linear` on the processor's fastest route. Always call it, so that adapters work.

    >>> Linear(4, 2)(torch.randn(3, 4)).shape
    torch.Size([3, 2])
    """

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.weight, self.bias)


class Dropout(nn.Dropout):
    """`torch.nn.Dropout` with cheap masks on CPU.

    >>> Dropout(1.0)(torch.ones(2))
    tensor([0., 0.])
    """

    def __init__(self, p: float = 0.5) -> None:
        check_probabilities(dropout=p)
        super().__init__(p)

    def forward(self, input: Tensor) -> Tensor:
        return ops.dropout(input, self.p) if self.training else input


_IN_PLACE: dict[type, Callable[[Tensor], Tensor]] = {
    nn.ReLU: Tensor.relu_,
    nn.SiLU: partial(F.silu, inplace=True),
}


def project_and_activate(x: Tensor, project: nn.Module, activation: nn.Module) -> Tensor:
    """``activation(project(x))``, in place if nothing can see the value in between.

    It is a model's largest tensor, and a second one costs more in page faults than to compute.
    """
    y = project(x)
    in_place = _IN_PLACE.get(type(activation)) if isinstance(project, Linear) else None
    if in_place is None or y.requires_grad or has_hooks(project) or has_hooks(activation):
        return activation(y)
    return in_place(y)


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook watches the module's forward pass."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
    )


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
