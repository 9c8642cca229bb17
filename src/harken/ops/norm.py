"""Layer normalisation, with the residual sum before it or the activation after it."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.ops import cpu, pointwise
from harken.ops.dispatch import needs_gradient, needs_plain_backward, plain_gradients
from harken.ops.dropout_masks import NO_MASK, Mask, draw_mask

_DEFAULT_EPS = torch.finfo(torch.float32).eps


class LayerNorm(NamedTuple):
    """The parts of a `torch.nn.LayerNorm` over the last axis or, if not ``centred``, an RMSNorm."""

    weight: Tensor
    bias: Tensor | None
    eps: float | None
    centred: bool = True


def normalize(x: Tensor, norm: LayerNorm, activation: str = "identity") -> Tensor:
    """Normalise each frame, and apply one of `ACTIVATIONS`."""
    if not _suits_kernel(x, None, norm):
        return _plain(x, *norm, activation)
    return _fused(x, None, norm, NO_MASK, activation)[1]


def add_and_normalize(
    x: Tensor, branch: Tensor, norm: LayerNorm, dropout: float = 0.0, weight: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return ``x + weight * dropout(branch)``, and the norm of that."""
    if not _suits_kernel(x, branch, norm):
        sums = x.add(pointwise.dropout(branch, dropout), alpha=weight)
        return sums, _plain(sums, *norm, "identity")
    return _fused(x, branch, norm, draw_mask(x.shape[0], x.shape[1], dropout, weight), "identity")


def _plain(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: Any, centred: bool, activation: str
) -> Tensor:
    if centred:
        normed = F.layer_norm(x, weight.shape, weight, bias, eps)
    else:
        normed = F.rms_norm(x, weight.shape, weight, eps)
    return pointwise.ACTIVATIONS[activation](normed)


def _suits_kernel(x: Tensor, branch: Tensor | None, norm: LayerNorm) -> bool:
    weight, bias, eps, _ = norm
    return (
        cpu.takes(x, branch, weight, bias)
        and (eps is not None or x.dtype is torch.float32)
        and len(shape := x.shape) == 2
        and 0 not in shape
        and weight.shape == shape[1:]
        and (bias is None or bias.shape == weight.shape)
        and (branch is None or branch.shape == shape)
    )


def _fused(
    x: Tensor, branch: Tensor | None, norm: LayerNorm, mask: Mask, activation: str
) -> tuple[Tensor, Tensor]:
    run = _AddNorm.apply if needs_gradient(x, branch, *norm[:2]) else cpu.norm.forward
    eps = _DEFAULT_EPS if norm.eps is None else float(norm.eps)
    return run(x, branch, norm.weight, norm.bias, mask, eps, norm.centred, activation)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None, *rest: Any) -> tuple[Any, Tensor]:
        sums, y = cpu.norm.forward(x, branch, *rest)
        ctx.save_for_backward(sums, *rest[:2])
        ctx.branch_dtype, ctx.options = None if branch is None else branch.dtype, rest[2:]
        ctx.set_materialize_grads(False)
        return None if branch is None else sums, y

    @staticmethod
    def backward(ctx: Any, grad_sums: Any, grad_y: Tensor | None) -> tuple[Tensor | None, ...]:
        (sums, *affine), (mask, *options) = ctx.saved_tensors, ctx.options
        if grad_y is not None and not needs_plain_backward(grad_sums, grad_y):
            operands = sums, ctx.branch_dtype, *affine, *ctx.options
            return *cpu.norm.backward((grad_sums, grad_y), *operands), None, None, None, None
        grads: list[Tensor | None] = [None, None]
        grad = grad_sums
        if grad_y is not None:
            own, *grads = plain_gradients(lambda *x: _plain(*x, *options), (sums, *affine), grad_y)
            grad = own if grad is None else grad + own
        grad_branch = None if ctx.branch_dtype is None or grad is None else mask.apply(grad)
        return grad, grad_branch, *grads, None, None, None, None
