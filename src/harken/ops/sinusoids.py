"""Sinusoid tables and rotation. Angles are computed in float64, so late frames stay exact."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from harken.core.checks import check_instance
from harken.core.devices import float64_device
from harken.core.torch_internals import is_exporting
from harken.ops import cpu
from harken.ops.dispatch import at_least_float32, is_plain, needs_gradient, needs_plain_backward

# For items up to this long, making the table would be a noticeable part of a layer's time.
_KEPT_TIMES = 512


def sinusoids(
    times: Tensor, dim: int, *, base: float = 10_000.0, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Return ``[*times.shape, dim]``: sines in even channels and cosines in odd ones.

    >>> sinusoids(torch.tensor([0, 1]), 4)
    tensor([[0.0000, 1.0000, 0.0000, 1.0000],
            [0.8415, 0.5403, 0.0100, 0.9999]])
    """
    check_instance("times", times, Tensor, "torch.arange(length)")
    if (device := times.device) != float64_device(device):
        return sinusoids(times.cpu(), dim, base=base, dtype=dtype).to(device)
    exact = torch.float64
    exponents = torch.arange(0, dim, 2, dtype=exact, device=times.device) / -dim
    angles = times.to(exact)[..., None] * base**exponents
    if is_exporting() and dtype != torch.float64:
        # ONNX Runtime before 1.29 has no cosine in float64. Within one turn, float32 is as good.
        turn = torch.tensor(math.tau, dtype=exact, device=times.device)
        angles = (angles - (angles / turn + 0.5).long() * turn).float()
    table = torch.stack([angles.sin().to(dtype), angles.cos().to(dtype)], dim=-1).flatten(-2)
    return table[..., :dim].clone() if dim % 2 else table


def sinusoid_range(
    first: int, stop: int, dim: int, base: float, like: Tensor, dtype: torch.dtype
) -> Tensor:
    """`sinusoids` of consecutive times, on the device of ``like``. Do not write to them."""
    if not is_plain(like) or max(-first, stop) > _KEPT_TIMES:
        times = torch.arange(first, stop, device=like.device)
        return sinusoids(times, dim, base=base, dtype=dtype)
    return _kept_table(dim, base, dtype, like.device)[_KEPT_TIMES + first : _KEPT_TIMES + stop]


@functools.lru_cache(maxsize=8)
def _kept_table(dim: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Autograd refuses inference tensors.
        times = torch.arange(-_KEPT_TIMES, _KEPT_TIMES, device=device)
        return sinusoids(times, dim, base=base, dtype=dtype)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Turn adjacent pairs of channels by the angles of a `sinusoids` table (Su et al., 2021).

    >>> rotate(torch.tensor([[1.0, 0.0]]), sinusoids(torch.tensor([1]), 2))
    tensor([[0.5403, 0.8415]])
    """
    if x.shape[-1] % 2 or table.shape[-1] != x.shape[-1]:
        raise ValueError(
            "x and table must have the same even number of channels, "
            f"got {x.shape[-1]} and {table.shape[-1]}"
        )
    by_row = x.dim() == 3 and table.shape == (x.shape[0], 1, x.shape[2])
    if cpu.takes(x, table) and by_row and x.numel() and not table.requires_grad:
        return (
            _Rotate.apply(x, table) if needs_gradient(x) else cpu.pointwise.rotated(x, table, 1.0)
        )
    return _rotated(x, table, 1.0)


def _rotated(x: Tensor, table: Tensor, sign: float) -> Tensor:
    dtype = at_least_float32(x.dtype)
    first, second = x.to(dtype).reshape(*x.shape[:-1], x.shape[-1] // 2, 2).unbind(-1)
    sines, cosines = table.to(dtype).unflatten(-1, (-1, 2)).unbind(-1)
    sines = sines if sign == 1 else -sines
    turned = torch.stack([first * cosines - second * sines, first * sines + second * cosines], -1)
    return turned.reshape(*turned.shape[:-2], x.shape[-1]).to(x.dtype)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(table)
        return cpu.pointwise.rotated(x, table, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        turn = _rotated if needs_plain_backward(grad) else cpu.pointwise.rotated
        return turn(grad, ctx.saved_tensors[0], -1.0), None
