"""The matrix product behind every projection."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core import torch_internals
from harken.ops import cpu
from harken.ops.dispatch import is_plain_cpu, needs_gradient
from harken.ops.rounding import round_rows, with_filler, without_filler

# Below these sizes, oneDNN's cost per call outweighs its gain.
_ONEDNN_MIN_MULTIPLICATIONS = 1 << 23
_ONEDNN_MIN_TRAINING_ROWS = 16
# With few rows, the libraries' time goes into copying the weight.
_FEW_ROWS = 32
_LARGE_WEIGHT = 1 << 14


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, on a faster route where the processor has one.

    ``torch.backends.mkldnn.enabled = False`` switches those routes off.
    """
    if torch.compiler.is_compiling() or x.dim() != 2 or not x.is_cpu:
        return F.linear(x, weight, bias)
    if x.itemsize == 2 or torch.is_autocast_enabled("cpu"):
        return _half_product(x, weight, bias)
    rows, weights = x.shape[0], weight.numel()
    large = _is_amd() and rows * weights >= _ONEDNN_MIN_MULTIPLICATIONS
    if needs_gradient(x, weight, bias):
        if large and rows >= _ONEDNN_MIN_TRAINING_ROWS and _suits_onednn(x, weight, bias):
            return _Product.apply(x, weight, bias, False)
        return F.linear(x, weight, bias)
    if 0 < rows <= _FEW_ROWS and weights >= _LARGE_WEIGHT and _suits_kernel(x, weight, bias):
        return cpu.products.few_rows(x, weight, bias)
    if large and _suits_onednn(x, weight, bias):
        return _multiply(x, weight, bias)
    return F.linear(x, weight, bias)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """``left.T @ right`` for two matrices with a row per frame, as a weight's gradient is."""
    if (
        _is_amd()
        and len(left) >= _ONEDNN_MIN_TRAINING_ROWS
        and _suits_onednn(left.T, right.T, None)
    ):
        return _outer_sum(left, right)
    return left.T @ right


def _outer_sum(left: Tensor, right: Tensor) -> Tensor:
    # The first factor is copied to transpose it. Swapping the factors copies the result instead.
    if left.numel() <= right.numel() + left.shape[1] * right.shape[1]:
        return _multiply(left.T, right.T, summed=True)
    return _multiply(right.T, left.T, summed=True).T


@functools.cache
def _is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a") and torch.backends.mkl.is_available())


@functools.cache
def _onednn_wins() -> bool:
    # MKL, behind F.linear, leaves AVX-512 unused on AMD processors.
    return bool(torch.cpu.get_capabilities().get("avx512_f") and torch_internals.float_product)


def _suits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return _is_plain_product(x, weight, bias) and weight.stride(1) == 1 and cpu.takes(x, weight)


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return _onednn_wins() and _is_plain_product(x, weight, bias)


def _is_plain_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    for tensor in tensors:
        if tensor.dtype is not torch.float32 or tensor.layout is not torch.strided:
            return False
    return (
        weight.dim() == 2
        and x.shape[1] == weight.shape[1]
        and (bias is None or bias.shape == (weight.shape[0],))
        and is_plain_cpu(*tensors)
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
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
        return without_filler(F.linear(with_filler(x), weight, bias), rows)
    # Filler that holds anything would reach the weight's gradient.
    return F.linear(F.pad(x, (0, 0, 0, round_rows(rows) - rows)), weight, bias)[:rows].clone()


def _multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, summed: bool = False
) -> Tensor:
    """``x @ weight.T + bias``. Frames are the rows of ``x`` or, if ``summed``, its columns."""
    if needs_gradient(x, weight, bias):
        return _Product.apply(x, weight, bias, summed)
    frames = x.shape[summed]
    if not frames:
        return F.linear(x, weight, bias)
    if summed:
        most = round_rows(frames, down=True)
        return _onednn(x[:, :most], weight[:, :most]).addmm_(x[:, most:], weight[:, most:].T)
    return without_filler(_onednn(with_filler(x), weight, bias), frames)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The operator takes a transposed weight, but misreads a bias with strides.
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch_internals.float_product(x.contiguous(), weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    """`_multiply` with gradients. The backward pass calls it too, so it has every derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, summed: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight, bias, summed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        return (
            _multiply(grad, weight.T) if needs_x else None,
            _outer_sum(grad, x) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            None,
        )
