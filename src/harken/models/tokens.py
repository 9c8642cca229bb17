"""Token sequences, in the forms that users hold them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from harken.core.checks import Lengths, describe, holds_tokens
from harken.core.layout import Layout
from harken.core.packed import Packed, as_packed

Tokens = Tensor | Packed | Sequence[Sequence[int] | Tensor]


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


def _from_lists(items: Sequence[Sequence[int] | Tensor], name: str) -> Packed:
    try:
        lists = [item.tolist() if isinstance(item, Tensor) else list(item) for item in items]
        flat = [token for item in lists for token in item]
        values = torch.tensor(flat, dtype=None if flat else torch.long)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{name} must hold a list of integers for each item, got {describe(items)}"
        ) from None
    return Packed(values, Layout.from_sizes([len(item) for item in lists], values.device))
