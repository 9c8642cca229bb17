"""Make a model for inference only."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from harken.blocks.branchformer import BranchformerBlock
from harken.blocks.conformer import ConformerBlock
from harken.blocks.decoder import DecoderBlock
from harken.blocks.transformer import TransformerBlock
from harken.core.checks import check_instance
from harken.core.torch_internals import has_hooks
from harken.layers.basic import Linear
from harken.layers.convolution import ConformerConvolution
from harken.layers.feed_forward import FeedForward
from harken.layers.frozen import FrozenLinear
from harken.layers.gating import ConvolutionalGating
from harken.layers.norms import BatchNorm
from harken.ops import frozen

_FUSED = {nn.ReLU: "relu", nn.SiLU: "silu", nn.GELU: "gelu"}
_NORMED: dict[type, dict[str, str]] = {
    BranchformerBlock: {"convolution_norm": "convolution"},
    ConformerBlock: {
        "first_norm": "first_feed_forward",
        "convolution_norm": "convolution",
        "last_norm": "last_feed_forward",
    },
    DecoderBlock: {"feed_forward_norm": "feed_forward"},
    TransformerBlock: {"feed_forward_norm": "feed_forward"},
}
# Smaller products gain nothing from either form.
_MIN_WEIGHTS = 1 << 12


def freeze[M: nn.Module](model: M) -> M:
    """Return a faster copy for inference, with packed weights and fused activations and norms.

    The copy is in eval mode and takes no gradients. ``model`` stays as it is.

    >>> encoder = harken.ConformerEncoder(dim=64, num_layers=1, num_heads=2)
    >>> x = torch.randn(1, 5, 64)
    >>> torch.allclose(freeze(encoder)(x), encoder.eval()(x), atol=1e-5)
    True
    """
    return _frozen_copy(model, int8=False)


def quantize[M: nn.Module](model: M) -> M:
    """As `freeze`, with projections in int8. Each frame has its own scale, so items stay apart."""
    return _frozen_copy(model, int8=True)


@torch.no_grad()
def _frozen_copy[M: nn.Module](model: M, int8: bool) -> M:
    check_instance("model", model, nn.Module, "an encoder, or what harken.load returns")
    # Standing in for the projections during the copy keeps their weights from being held thrice.
    replaced: dict[int, Any] = {}
    uses = Counter(part for _, part in model.named_modules(remove_duplicate=False))
    factors = {}
    for norm, layer in _normed_projections(model) if int8 else ():
        if _suits(layer, int8) and uses[norm] == uses[layer] == 1:
            replaced[id(norm)], factors[layer] = _smoothed(norm)
    for parent in model.modules():
        # PyTorch's own Transformer layers read their projections' weights.
        if type(parent).__module__.startswith("torch.nn") and not _is_container(parent):
            continue
        if hasattr(parent, "base_layer"):
            raise ValueError("model has adapters. Merge them first, with merge_and_unload()")
        for name, child in parent.named_children():
            if _suits(child, int8) and id(child) not in replaced:
                fuses = name == "expand" and uses[child] == 1
                replaced[id(child)] = _frozen(
                    child, int8, _fusable(parent) if fuses else None, factors.get(child)
                )
    result = _frozen(model, int8, None) if _suits(model, int8) else copy.deepcopy(model, replaced)
    for part in list(result.modules()):
        expand = getattr(part, "expand", None)
        if isinstance(expand, FrozenLinear) and expand.activation:
            part.activation = nn.Identity()
        if type(part) is ConformerConvolution and isinstance(part.norm, BatchNorm):
            _fold_norm(part)
    return result.eval().requires_grad_(False)


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)


def _suits(layer: Any, int8: bool) -> bool:
    if isinstance(layer, FrozenLinear):
        return int8 and layer.scale is None
    plain = type(layer) in (Linear, nn.Linear) and not has_hooks(layer)
    return plain and layer.weight.numel() >= _MIN_WEIGHTS


def _normed_projections(model: nn.Module) -> Iterator[tuple[nn.LayerNorm, nn.Module]]:
    """Each LayerNorm whose output goes to one projection and nowhere else."""
    for block in model.modules():
        pairs = _NORMED.get(type(block), {}) if getattr(block, "norm_first", True) else {}
        for norm, layer in ((getattr(block, a), getattr(block, b)) for a, b in pairs.items()):
            plain = type(layer) in (FeedForward, ConformerConvolution, ConvolutionalGating)
            if plain and type(norm) is nn.LayerNorm and norm.bias is not None:
                yield norm, layer.expand


def _smoothed(norm: nn.LayerNorm) -> tuple[nn.LayerNorm, Tensor]:
    """Move half of each channel's size into the next weight (after Xiao et al., 2023).

    A few loud channels would take a frame's whole range. The norm says which, without data.
    """
    sizes = torch.hypot(norm.weight, norm.bias)
    factors, norm = sizes.clamp(min=float(sizes.mean()) / 100 + 1e-6).sqrt(), copy.deepcopy(norm)
    norm.weight.div_(factors)
    norm.bias.div_(factors)
    return norm, factors


def _fusable(parent: Any) -> str | None:
    if type(parent) not in (FeedForward, ConvolutionalGating) or has_hooks(parent.activation):
        return None
    exact = getattr(parent.activation, "approximate", "none") == "none"
    return _FUSED.get(type(parent.activation)) if exact else None


def _frozen(layer: Any, int8: bool, activation: str | None, factors: Tensor | None = None) -> Any:
    with torch.device("meta"):
        ours = FrozenLinear(
            in_features=layer.in_features,
            out_features=layer.out_features,
            bias=layer.bias is not None,
            int8=int8,
            activation=getattr(layer, "activation", None) or activation,
        )
    weight = frozen.plain(layer.weight.data if isinstance(layer, nn.Linear) else layer.weight)
    if int8:
        weight, ours.scale = frozen.quantize_rows(weight if factors is None else weight * factors)
    packed = ours.to_opaque(weight)
    ours.weight = packed if packed.is_mkldnn or int8 else weight.clone()
    ours.bias = None if layer.bias is None else layer.bias.data.clone()
    return ours


def _fold_norm(layer: Any) -> None:
    norm, depthwise = layer.norm, layer.depthwise
    if norm.running_var is None or not norm.affine:
        return
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = (0 if depthwise.bias is None else depthwise.bias) - norm.running_mean
    depthwise.weight = nn.Parameter(depthwise.weight * gain[:, None, None])
    depthwise.bias = nn.Parameter(shift * gain + norm.bias)
    depthwise.arguments["bias"], layer.norm = True, nn.Identity()
