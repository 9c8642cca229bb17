"""Products with weights that no longer change: laid out ahead for oneDNN, in float32 or int8."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core import torch_internals
from harken.ops import cpu
from harken.ops.pointwise import activate
from harken.ops.rounding import pad_rows, trim_rows

# oneDNN's name and algorithm for each activation that it can fuse.
FUSED = {None: ("none", ""), "relu": ("relu", ""), "silu": ("swish", ""), "gelu": ("gelu", "none")}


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


def can_wait(weight: Tensor) -> bool:
    """Whether a plain weight has a fast route too, so that `prepack` can wait for many rows.

    That route gives the same bits. Laying out takes as long as a product with thousands of rows.
    """
    return (
        weight.dtype is torch.int8
        and weight.is_cpu
        and not weight.is_mkldnn
        and weight.is_contiguous()
        and weight.shape[1] % 4 == 0
        and _has_int8_kernel()
    )


@functools.cache
def _has_int8_kernel() -> bool:
    features = torch.cpu.get_capabilities()
    possible = cpu.ENABLED and torch_internals.int8_prepack and features.get("avx512_vnni")
    return bool(possible and cpu.vectors.HAS_VNNI and _levels() == 127)


def frozen_linear(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, activation: str | None
) -> Tensor:
    """``activation(x @ weight.T + bias)`` for ``[rows, features]``, without gradients."""
    rows, x, name = x.shape[0], x.detach() if x.requires_grad else x, activation or "identity"
    if rows and x.is_cpu and scale is None and weight.is_mkldnn:
        fused, algorithm = FUSED[activation]
        y = torch_internals.float_product(pad_rows(x.float()), weight, bias, fused, [], algorithm)
        return trim_rows(y, rows)
    if rows and scale is not None and (weight.is_mkldnn or can_wait(weight)):
        frames, scale, bias = x.float(), scale.float(), None if bias is None else bias.float()
        if _suits_kernels(frames, weight, scale, bias):
            product = _integer_product if weight.is_mkldnn else cpu.products.in_int8
            y = product(frames, weight, scale, bias, name)
            return y if frames is x else y.to(x.dtype)
    dense = plain(weight) if scale is None else (plain(weight) * scale[:, None]).to(x.dtype)
    y = F.linear(x, dense, bias if bias is None or scale is None else bias.to(x.dtype))
    return activate(y, name, overwrite=True)


def _suits_kernels(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> bool:
    shape = x.shape[1:] + scale.shape if weight.is_mkldnn else scale.shape + x.shape[1:]
    return (
        cpu.takes(x, scale, bias)
        and weight.shape == shape
        and (bias is None or bias.shape == scale.shape)
    )


def _integer_product(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, activation: str
) -> Tensor:
    """Each row has a scale of its own, which keeps the items independent."""
    codes, steps = cpu.products.to_codes(x, levels := _levels())
    y = trim_rows(_multiply_codes(codes, levels + 1, weight, scale), x.shape[0])
    cpu.products.finish(y, steps, bias, activation)
    return y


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
