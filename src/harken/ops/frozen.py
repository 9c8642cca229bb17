"""Products with weights that no longer change: laid out ahead for oneDNN, in float32 or int8."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core import torch_internals
from harken.ops import cpu
from harken.ops.pointwise import activate
from harken.ops.rounding import with_filler, without_filler

# oneDNN's name and algorithm for each activation that it can fuse.
FUSED = {None: ("none", ""), "relu": ("relu", ""), "silu": ("swish", ""), "gelu": ("gelu", "none")}
# A search or a stream calls a projection this often, with at most so many rows.
_STEPS, _FEW_ROWS = 16, 48


def quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 weights and a float32 scale for each output."""
    scale = torch.maximum(weight.amax(1), -weight.amin(1)).float().clamp(min=1e-30) / 127
    return (weight / scale[:, None]).round_().to(torch.int8), scale


def prepack(weight: Tensor) -> Tensor:
    """Lay a weight out for `frozen_linear`. Where no kernel gains from that, it stays as it is."""
    if not (weight.is_cpu and torch.cpu.get_capabilities().get("avx2")):
        return weight
    if weight.dtype == torch.int8 and torch_internals.int8_prepack:
        return torch_internals.int8_prepack(weight.contiguous(), None)
    if weight.dtype == torch.float32 and torch_internals.float_prepack:
        return torch_internals.float_prepack(weight.contiguous(), 256)
    return weight


def plain(weight: Tensor) -> Tensor:
    """The reverse of `prepack`."""
    if not weight.is_mkldnn:
        return weight
    return weight.to_dense().T.contiguous() if weight.dtype == torch.int8 else weight.to_dense()


def frozen_linear(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, activation: str | None
) -> Tensor:
    """``activation(x @ weight.T + bias)`` for ``[rows, features]``, without gradients."""
    rows, x, name = x.shape[0], x.detach() if x.requires_grad else x, activation or "identity"
    if weight.is_mkldnn and rows and x.is_cpu:
        if scale is None:
            fused, algorithm = FUSED[activation]
            y = torch_internals.float_product(
                with_filler(x.float()), weight, bias, fused, [], algorithm
            )
            return without_filler(y, rows)
        frames, scale, bias = x.float(), scale.float(), None if bias is None else bias.float()
        if _suits_kernels(frames, weight, scale, bias):
            y = _integer_product(frames, weight, scale, bias, name)
            return y if frames is x else y.to(x.dtype)
    dense = plain(weight) if scale is None else (plain(weight) * scale[:, None]).to(x.dtype)
    y = F.linear(x, dense, bias if bias is None or scale is None else bias.to(x.dtype))
    return activate(y, name, overwrite=True)


def _suits_kernels(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> bool:
    return (
        cpu.takes(x, scale, bias)
        and weight.shape == x.shape[1:] + scale.shape
        and (bias is None or bias.shape == scale.shape)
    )


def _integer_product(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, activation: str
) -> Tensor:
    """Each row has a scale of its own, which keeps the items independent."""
    if x.shape[0] <= _FEW_ROWS and (copy := _copy_for_steps(weight)):
        return cpu.products.few_rows_in_int8(x, *copy, scale, bias, activation)
    codes, steps = cpu.products.to_codes(x, levels := _levels())
    y = without_filler(_multiply_codes(codes, levels + 1, weight, scale), x.shape[0])
    cpu.products.finish(y, steps, bias, activation)
    return y


def _copy_for_steps(weight: Any) -> tuple[Tensor, Tensor] | None:
    """A weight that keeps meeting few rows gets a plain copy, on which one call does it all.

    The copy lives and ends with the prepacked tensor, which nothing changes in place.
    """
    own = weight.__dict__
    if "copy" not in own:
        own["steps"] = own.get("steps", 0) + 1
        if own["steps"] < _STEPS:
            return None
        own["copy"] = None
        if cpu.vectors.HAS_VNNI and _levels() == 127 and weight.shape[0] % 4 == 0:
            rows = plain(weight)
            own["copy"] = (
                rows.flatten().view(torch.int32).view(len(rows), -1),
                rows.sum(1, dtype=torch.int32) * -128,
            )
    return own["copy"]


def _multiply_codes(codes: Tensor, zero: int, weight: Tensor, scale: Tensor) -> Tensor:
    """``(codes - zero) @ (weight * scale).T`` for uint8 codes and a prepacked int8 weight."""
    zeros = _zero_points(scale.shape[0])
    return torch_internals.int8_product(
        codes, 1.0, zero, weight, scale, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


@functools.lru_cache(maxsize=64)
def _zero_points(outputs: int) -> Tensor:
    return torch.zeros(outputs, dtype=torch.long, device="cpu")


@functools.cache
def _levels() -> int:
    """The largest input code: 127, or 63 if the kernel saturates on 8-bit inputs.

    Without VNNI it sums pairs of products in 16 bits. Only a trial tells, since oneDNN can be told
    to leave the processor's instructions unused.
    """
    with torch.device("cpu"):
        weight = prepack(torch.full((64, 64), 127, dtype=torch.int8))
        codes = torch.full((32, 64), 255, dtype=torch.uint8)
        sums = _multiply_codes(codes, 128, weight, torch.ones(64, dtype=torch.float32))
    return 127 if bool((sums == 64 * 127 * 127).all()) else 63
