"""Parts that users hand to a stack or a model: harken's modules, or layers on single frames."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.checks import check_instance
from harken.core.context import Context
from harken.core.module import Module, ResizingModule, SequenceModule
from harken.core.packed import Packed
from harken.core.torch_internals import child_slots

# On packed rows, these would mix the items.
_SLIDING = tuple(
    kind
    for kind in vars(nn).values()
    if isinstance(kind, type) and kind.__module__.endswith((".conv", ".pooling", ".upsampling"))
)
_MIX_FRAMES = (nn.RNNBase, nn.MultiheadAttention, *_SLIDING)


def check_part(name: str, part: Any) -> Any:
    """Require something that `apply` can run, and return it."""
    if part is None or isinstance(part, Module):
        return part
    check_instance(name, part, nn.Module, "harken.FeedForward(dim=dim) or torch.nn.LayerNorm(dim)")
    if isinstance(part, _MIX_FRAMES):
        raise TypeError(
            f"{name} holds a {type(part).__name__}, which mixes frames and knows no lengths. "
            "Use harken's layers, or wrap it in a SequenceModule"
        )
    for child in part.children():
        check_part(name, child)
    return part


def apply(part: nn.Module | None, x: Packed, context: Context, **inputs: Any) -> Packed:
    """Run a harken module, a `torch.nn.Sequential`, or any other layer on each frame alone."""
    if part is None:
        return x
    if isinstance(part, Module):
        return part(x, context=context, **_taken(part, inputs))
    inner = (module for module in part.modules() if isinstance(module, Module))
    if not child_slots(part) or (outermost := next(inner, None)) is None:
        return x.map(part)
    if not isinstance(part, nn.Sequential):  # A wrapper, such as activation checkpointing's.
        y = part(x, context=context, **_taken(outermost, inputs))
        cut_off = torch.is_grad_enabled() and not y.values.requires_grad
        if cut_off and any(weight.requires_grad for weight in part.parameters()):
            raise RuntimeError(
                f"no gradient can pass through {type(part).__name__}. Reentrant checkpointing "
                "does not see tensors inside Packed: pass use_reentrant=False"
            )
        return y
    for layer in part:
        x = apply(layer, x, context, **inputs)
    return x


def _taken(module: Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """A block of one sequence passes a memory by."""
    return {} if isinstance(module, SequenceModule) else inputs


def resizes(part: nn.Module | None) -> bool:
    """Whether it may change the lengths."""
    return part is not None and any(isinstance(m, ResizingModule) for m in part.modules())


def total_stride(module: nn.Module) -> int:
    """Input frames per output frame, through all of a module's parts."""
    parts = (part for _, part in module.named_modules(remove_duplicate=False))
    return math.prod(part.stride for part in parts if isinstance(part, ResizingModule))


def frame_period(module: nn.Module) -> int:
    """The frames that its parts group together, and that a stream's step must not cut."""
    return (module._period if isinstance(module, Module) else 1) * math.lcm(
        *map(frame_period, module.children())
    )


def example_input(module: nn.Module) -> Tensor | None:
    """One item that a module takes, as it or its first part says."""
    if isinstance(module, Module) and (item := module.example_input(2)) is not None:
        return item
    if isinstance(module, nn.Linear):
        return torch.zeros(2, module.in_features)
    return next((x for x in map(example_input, module.children()) if x is not None), None)
