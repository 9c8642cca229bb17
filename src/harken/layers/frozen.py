"""The projection of frozen and quantized models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from harken.core.errors import Unsupported
from harken.core.module import Configured
from harken.core.tracing import is_exporting
from harken.ops import frozen

DOES_NOT_EXPORT = "a frozen or quantized model does not export. Export the original"


class FrozenLinear(Configured):
    """A projection for inference, with an ``activation`` if it has fused one.

    Its weight lies in oneDNN's own layout, and is an ordinary tensor whenever it is saved, copied
    or moved.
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
        own: Any = self._buffers
        rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
        y = frozen.frozen_linear(rows, own["weight"], own["scale"], own["bias"], self.activation)
        return y if x.dim() == 2 else y.view(*x.shape[:-1], self.out_features)

    @contextmanager
    def plain_weight(self) -> Iterator[None]:
        self.weight = frozen.plain(self.weight)
        try:
            yield
        finally:
            self.weight = frozen.prepack(self.weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self.plain_weight():
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self.plain_weight():
            super()._load_from_state_dict(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, True)
        destination[f"{prefix}weight"] = frozen.plain(self.weight)

    def __getstate__(self) -> dict[str, Any]:
        buffers = self._buffers | {"weight": frozen.plain(self.weight)}
        return super().__getstate__() | {"_buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.weight = frozen.prepack(self.weight)
