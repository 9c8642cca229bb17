"""Token sequences, in the forms that users hold them."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from harken.core.checks import Lengths, describe, holds_tokens
from harken.core.devices import to_device
from harken.core.layout import Layout
from harken.core.packed import Packed, as_packed

Tokens = Tensor | Packed | Sequence[Sequence[int] | Tensor]
Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = get_args(Reduction)


def as_tokens(tokens: Tokens, lengths: Lengths | None, name: str, lengths_name: str) -> Packed:
    """Pack a list of token lists, a padded ``[batch, tokens]`` tensor or `Packed` tokens."""
    if isinstance(tokens, Tensor) and tokens.dim() == 1:
        raise ValueError(
            f"{name} must be [batch, tokens], got shape {list(tokens.shape)}. "
            f"For concatenated items pass {name}.split(sizes), and no {lengths_name}"
        )
    batch = _from_lists(tokens, name) if isinstance(tokens, Sequence) else tokens
    packed = as_packed(batch, lengths, name, lengths_name)
    values = packed.values
    if not holds_tokens(values):
        raise TypeError(f"{name} must hold one integer per token, got {describe(values)}")
    return packed.map(Tensor.long)


def check_tokens(name: str, tokens: Packed, vocab_size: int) -> None:
    """Require tokens inside the vocabulary."""
    outside = tokens.values[(tokens.values < 0) | (tokens.values >= vocab_size)]
    if len(outside):
        raise ValueError(
            f"{name} must hold tokens from 0 to {vocab_size - 1}, got {int(outside[0])}. "
            "If that is padding, pass the lengths too"
        )


def check_no_blank(targets: Packed, blank: int) -> None:
    """The targets are on the host."""
    if len(items := targets.layout.items[targets.values == blank]):
        raise ValueError(
            f"targets[{int(items[0])}] holds the blank, {blank}. Number the tokens around it, and "
            "for padded targets pass target_lengths"
        )


def reduced(losses: Tensor, tokens: Tensor, reduction: Reduction) -> Tensor:
    """``"mean"`` averages each item's loss per token."""
    if reduction == "mean":
        return (losses / tokens.clamp(min=1)).sum() / max(len(losses), 1)
    return losses.sum() if reduction == "sum" else losses


def tokens_beside(module: nn.Module, tokens: Packed) -> Packed:
    """The tokens, on the device of a module's weights."""
    device = next(module.parameters()).device
    return tokens.map(lambda ids: to_device(ids, device)).to(device)


def _from_lists(items: Sequence[Sequence[int] | Tensor], name: str) -> Packed:
    try:
        lists = [item.tolist() if isinstance(item, Tensor) else list(item) for item in items]
        flat = [token for item in lists for token in item]
        values = torch.tensor(flat, dtype=None if flat else torch.long)
    except TypeError, ValueError, RuntimeError:
        raise TypeError(
            f"{name} must hold a list of integers for each item, got {describe(items)}"
        ) from None
    return Packed(values, Layout.from_sizes([len(item) for item in lists], values.device))
