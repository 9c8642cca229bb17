"""Make a model for inference only."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from harken.core.checks import check_instance
from harken.layers.basic import Linear, has_hooks
from harken.layers.convolution import ConformerConvolution
from harken.layers.feed_forward import FeedForward
from harken.layers.frozen import FrozenLinear
from harken.layers.gating import ConvolutionalGating
from harken.layers.norms import BatchNorm
from harken.ops import frozen

M = TypeVar("M", bound=nn.Module)

_FUSED = {nn.ReLU: "relu", nn.SiLU: "silu", nn.GELU: "gelu"}
# Smaller products gain nothing from either form.
_MIN_WEIGHTS = 1 << 12


def freeze(model: M) -> M:
    """Return a faster copy for inference, with packed weights and fused activations and norms.

    The copy is in eval mode and takes no gradients. ``model`` stays as it is.

    >>> encoder = harken.ConformerEncoder(dim=64, num_layers=1, num_heads=2)
    >>> x = torch.randn(1, 5, 64)
    >>> torch.allclose(freeze(encoder)(x), encoder.eval()(x), atol=1e-5)
    True
    """
    return _frozen_copy(model, int8=False)


def quantize(model: M) -> M:
    """As `freeze`, with projections in int8. Each frame has its own scale, so items stay apart."""
    return _frozen_copy(model, int8=True)


@torch.no_grad()
def _frozen_copy(model: M, int8: bool) -> M:
    check_instance("model", model, nn.Module, "an encoder, or what harken.load returns")
    # Standing in for the projections during the copy keeps their weights from being held thrice.
    replaced: dict[int, Any] = {}
    uses = [part for _, part in model.named_modules(remove_duplicate=False)]
    for parent in model.modules():
        # PyTorch's own Transformer layers read their projections' weights.
        if type(parent).__module__.startswith("torch.nn") and not _is_container(parent):
            continue
        if hasattr(parent, "base_layer"):
            raise ValueError("model has adapters. Merge them first, with merge_and_unload()")
        for name, child in parent.named_children():
            if _suits(child, int8) and id(child) not in replaced:
                fuses = name == "expand" and uses.count(child) == 1
                replaced[id(child)] = _frozen(child, int8, _fusable(parent) if fuses else None)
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


def _fusable(parent: Any) -> str | None:
    if type(parent) not in (FeedForward, ConvolutionalGating) or has_hooks(parent.activation):
        return None
    exact = getattr(parent.activation, "approximate", "none") == "none"
    return _FUSED.get(type(parent.activation)) if exact else None


def _frozen(layer: Any, int8: bool, activation: str | None) -> Any:
    with torch.device("meta"):
        ours = FrozenLinear(
            in_features=layer.in_features,
            out_features=layer.out_features,
            bias=layer.bias is not None,
            int8=int8,
            activation=getattr(layer, "activation", None) or activation,
        )
    weight = frozen.unpack(layer.weight.data if isinstance(layer, nn.Linear) else layer.weight)
    if int8:
        weight, ours.scale = frozen.quantize_rows(weight)
    packed = frozen.prepack(weight)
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
