"""The projection of frozen and quantized models."""

import torch
from torch import Tensor, nn

from harken.core.errors import Unsupported
from harken.core.module import Configured
from harken.core.torch_internals import OpaqueWeight, buffer_slots, is_exporting
from harken.ops import frozen

DOES_NOT_EXPORT = "a frozen or quantized model does not export. Export the original"
_MANY_ROWS = 512


class FrozenLinear(OpaqueWeight, Configured):
    """A projection for inference, with an ``activation`` if it has fused one.

    Its weight lies in oneDNN's own layout, and is an ordinary tensor whenever it is saved, copied
    or moved. An int8 weight may stay ordinary until a call has many rows.
    """

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        *,
        in_features: int,
        out_features: int,
        bias: bool,
        int8: bool,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        dtype = torch.int8 if int8 else None
        self.register_buffer("weight", torch.empty(out_features, in_features, dtype=dtype))
        self.register_buffer("scale", torch.empty(out_features) if int8 else None)
        self.register_buffer("bias", torch.empty(out_features) if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            if is_exporting():
                raise Unsupported(DOES_NOT_EXPORT)
            return torch.compiler.disable(self.forward)(x)
        if x.shape[-1] != self.in_features:
            raise ValueError(f"x must have {self.in_features} features, got {list(x.shape)}")
        own = buffer_slots(self)  # Faster than three attributes of a module.
        rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        if rows.shape[0] > _MANY_ROWS and frozen.can_wait(weight := own["weight"]):
            own["weight"] = frozen.prepack(weight)
        y = frozen.frozen_linear(rows, own["weight"], own["scale"], own["bias"], self.activation)
        return y if x.dim() == 2 else y.view(*x.shape[:-1], self.out_features)

    def to_opaque(self, weight: Tensor) -> Tensor:
        return weight if frozen.can_wait(weight) else frozen.prepack(weight)

    def to_plain(self, weight: Tensor) -> Tensor:
        return frozen.plain(weight)


def is_quantized(layer: nn.Module) -> bool:
    return type(layer) is FrozenLinear and buffer_slots(layer)["scale"] is not None
