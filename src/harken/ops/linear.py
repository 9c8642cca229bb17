"""The matrix product behind every projection."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core import torch_internals
from harken.ops import cpu
from harken.ops.dispatch import is_plain_cpu, needs_gradient, needs_plain_backward
from harken.ops.rounding import pad_rows, round_rows, trim_rows

# With few rows the libraries spend their time on copying the weight, which the kernel does not.
_FEW_ROWS, _FEW_ROWS_ON_AMD = 16, 288
# Below this many multiplications, a route's cost per call outweighs its gain.
_LEAST_INFERENCE, _LEAST_TRAINING = 1 << 18, 1 << 22


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, on a faster route where the processor has one.

    ``torch.backends.mkldnn.enabled = False`` switches those routes off.
    """
    if torch.compiler.is_compiling() or x.dim() != 2 or not x.is_cpu:
        return F.linear(x, weight, bias)
    if x.itemsize == 2 or torch.is_autocast_enabled("cpu"):
        return _half_product(x, weight, bias)
    rows, training = x.shape[0], needs_gradient(x, weight, bias)
    # Reading a weight takes as long as multiplying it by a few rows.
    large = (rows + 4) * weight.numel() >= (_LEAST_TRAINING if training else _LEAST_INFERENCE)
    if not (large and rows and _is_plain_product(x, weight, bias)):
        return F.linear(x, weight, bias)
    if not training:
        return _multiply(x, weight, bias)
    return _Product.apply(x, weight, bias) if _onednn_wins() else F.linear(x, weight, bias)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """``left.T @ right`` for two matrices with a row per frame, as a weight's gradient is."""
    if _onednn_wins() and left.numel() and right.numel() and len(left) == len(right):
        # oneDNN's operator would need a transposed copy of one factor.
        return cpu.products.outer_sum(left, right)
    return left.T @ right


@functools.cache
def _onednn_wins() -> bool:
    """MKL, behind `F.linear`, leaves AVX-512 unused on AMD processors."""
    features = torch.cpu.get_capabilities()
    amd = features.get("sse4a") and torch.backends.mkl.is_available()
    return bool(amd and features.get("avx512_f") and torch_internals.float_product)


def _is_plain_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    shape = weight.shape
    return (
        x.dtype is weight.dtype is torch.float32
        and shape[1:] == x.shape[1:]
        and (bias is None or (bias.dtype is torch.float32 and bias.shape == shape[:1]))
        and cpu.takes(x, weight, bias)
        and bool(torch.backends.mkldnn.enabled)
    )


def _half_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In 16 bits `F.linear` runs on oneDNN itself, so it needs a round number of rows too."""
    rows = x.shape[0]
    fits = x.layout is torch.strided and weight.dim() == 2 and x.shape[1] == weight.shape[1]
    tuned = fits and is_plain_cpu(x, weight) and torch.backends.mkldnn.enabled
    if round_rows(rows) == rows or not tuned:
        return F.linear(x, weight, bias)
    # Neither result is a view, which autograd would keep callers from changing in place.
    if not needs_gradient(x, weight, bias):
        return trim_rows(F.linear(pad_rows(x), weight, bias), rows)
    # Spare rows that hold anything would reach the weight's gradient.
    return F.linear(F.pad(x, (0, 0, 0, round_rows(rows) - rows)), weight, bias)[:rows].clone()


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, onednn = x.shape[0], _onednn_wins()
    if rows <= (_FEW_ROWS_ON_AMD if onednn else _FEW_ROWS):
        if weight.is_contiguous():
            return cpu.products.few_rows(x, weight, bias)
        if bias is None and weight.stride(0) == 1:
            return cpu.products.few_rows_back(x, weight.T)
    if not onednn:
        return F.linear(x, weight, bias)
    # The operator takes a transposed weight, but misreads a bias with strides.
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    x, bias = pad_rows(x).contiguous(), None if bias is None else bias.contiguous()
    return trim_rows(torch_internals.float_product(x, weight, bias, "none", [], ""), rows)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        plain = needs_plain_backward(grad)
        return (
            (grad @ weight if plain else _multiply(grad, weight.T)) if needs_x else None,
            (grad.T @ x if plain else outer_sum(grad, x)) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )
