"""An activation, a gate and dropout, which the CPU does in one pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core.checks import check_choice, check_probabilities
from harken.ops import cpu
from harken.ops.dispatch import needs_gradient, needs_plain_backward, plain_gradients
from harken.ops.dropout_masks import Mask, draw_mask

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
}


def activate(
    x: Tensor, name: str, *, gated: bool = False, dropout: float = 0.0, overwrite: bool = False
) -> Tensor:
    """Apply one of `ACTIVATIONS`, then dropout.

    Args:
        x: ``[..., width]``.
        name: The activation.
        gated: Activate the second half of the channels, and multiply the first half by that.
        dropout: The probability of zeroing each result.
        overwrite: Nothing else reads ``x``, so it may hold the result.
    """
    if name not in ACTIVATIONS:
        check_choice("name", name, ACTIVATIONS)
    if name == "identity" and not (gated or dropout):
        return x
    if dropout:
        check_probabilities(dropout=dropout)
    if gated and x.shape[-1] % 2:
        raise ValueError(f"a gate needs an even number of channels, got {x.shape[-1]}")
    if not (cpu.takes(x) and x.dim() and x.numel()):
        y = _plain(x, name, gated, overwrite and not x.requires_grad)
        return F.dropout(y, dropout) if dropout else y
    rows = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    mask = draw_mask(rows.shape[0], rows.shape[1] // (1 + gated), dropout)
    if needs_gradient(x):
        y = _Activate.apply(rows, name, gated, mask)
    else:
        y = cpu.pointwise.forward(
            rows, name, gated, mask, overwrite and not gated and x.is_contiguous()
        )
    return y if x.dim() == 2 else y.view(*x.shape[:-1], -1)


def dropout(x: Tensor, p: float) -> Tensor:
    """Zero each element with probability ``p`` and scale the rest by ``1 / (1 - p)``."""
    return activate(x, "identity", dropout=p)


def _plain(x: Tensor, name: str, gated: bool, in_place: bool = False) -> Tensor:
    if gated:
        content, gate = x.chunk(2, -1)
        return F.glu(x) if name == "sigmoid" else content * ACTIVATIONS[name](gate)
    if in_place and name in ("relu", "silu"):
        return getattr(F, name)(x, inplace=True)
    return ACTIVATIONS[name](x)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str, gated: bool, mask: Mask) -> Tensor:
        y = cpu.pointwise.forward(x, name, gated, mask)
        ctx.options = name, gated, mask
        if gated or name != "identity":
            # ReLU's slope shows in its result too, which the next projection keeps anyway.
            ctx.save_for_backward(y if name == "relu" and not gated else x)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        (name, gated, mask), saved = ctx.options, ctx.saved_tensors
        if not needs_plain_backward(grad):
            grad = cpu.pointwise.backward(grad, saved[0] if saved else grad, name, mask)
        elif saved:
            (grad,) = plain_gradients(lambda x: _plain(x, name, gated), saved, mask.apply(grad))
        else:
            grad = mask.apply(grad)
        return grad, None, None, None
