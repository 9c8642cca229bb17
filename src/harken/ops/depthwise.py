"""The CPU's route for a convolution of each channel alone."""

from array import array
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from harken.core.packed import Packed
from harken.core.window import Window
from harken.ops import cpu
from harken.ops.dispatch import (
    autocast_dtype,
    needs_gradient,
    needs_plain_backward,
    plain_gradients,
)


def suits_depthwise(x: Packed, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        cpu.takes(x.values, weight, bias)
        and autocast_dtype(x.values) in cpu.DTYPES
        and (x.values.dim(), weight.dim()) == (2, 3)
        and weight.shape[:2] == (x.values.shape[1], 1)
        and (bias is None or bias.shape == weight.shape[:1])
        and x.values.shape[0] == sum(x.layout.sizes) > 0
        and 0 < weight.shape[2] <= cpu.convolution.MOST_TAPS
        and weight.shape[0] > 0
    )


def convolve_depthwise(
    x: Packed,
    weight: Tensor,
    bias: Tensor | None,
    past: int,
    dilation: int,
    window: Window,
    reflect: bool,
    plain: Callable[..., Tensor],
) -> Packed:
    """As `convolve`. ``plain`` gives the same result from the three tensors."""
    layout, rows = x.layout, x.values.shape[0]
    values = (
        x.values if (dtype := autocast_dtype(x.values)) is x.values.dtype else x.values.to(dtype)
    )
    bounds = layout.cached("bounds", lambda: array("q", [0, *accumulate(layout.sizes)]))
    right = rows if window.right is None else min(window.right, rows)
    reach = cpu.convolution.Reach(
        past, dilation, right, min(window.chunk, rows), reflect and window.right is None
    )
    if needs_gradient(values, weight, bias):
        return Packed(_Depthwise.apply(values, weight, bias, bounds, reach, plain), layout)
    return Packed(cpu.convolution.forward(values, weight, bias, bounds, reach), layout)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        *ctx.options, ctx.plain = rest
        return cpu.convolution.forward(x, weight, bias, *ctx.options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        if needs_plain_backward(grad):
            return *plain_gradients(ctx.plain, (x, weight, bias), grad), None, None, None
        grads = cpu.convolution.backward(grad, x, weight, *ctx.options)
        return *grads, None if bias is None else grad.sum(0, dtype=bias.dtype), None, None, None
