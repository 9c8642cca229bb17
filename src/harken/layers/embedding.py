"""From tokens to frames."""

import torch
from torch import nn

from harken.core.checks import check_counts, describe
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed


class Embedding(SequenceModule):
    """Look up a vector for each token of ``[batch, time]``. Padding is never looked up.

    Args:
        vocab_size: How many tokens.
        dim: Features per vector.
        scale: Multiplies the vectors; by default ``dim ** 0.5`` (Vaswani et al., 2017). The table
            starts so that scaled vectors have unit variance.

    >>> Embedding(vocab_size=10, dim=8)(torch.tensor([[3, 1], [4, -1]]), [2, 1]).shape
    torch.Size([2, 2, 8])
    """

    def __init__(self, *, vocab_size: int, dim: int, scale: float | None = None) -> None:
        super().__init__()
        check_counts(vocab_size=vocab_size, dim=dim)
        self.dim, self.vocab_size = dim, vocab_size
        self.scale = dim**0.5 if scale is None else scale
        if not self.scale > 0:
            raise ValueError(f"scale must be positive, got {scale}")
        self.table = nn.Embedding(vocab_size, dim)
        nn.init.normal_(self.table.weight, std=1 / self.scale)

    def compute(self, x: Packed, context: Context) -> Packed:
        tokens = x.values
        if tokens.dim() != 1 or tokens.is_floating_point() or tokens.dtype == torch.bool:
            raise TypeError(f"an embedding takes one integer per token, got {describe(tokens)}")
        try:
            return x.with_values(self.table(tokens.long()) * self.scale)
        except IndexError:
            raise ValueError(
                f"tokens must lie from 0 to vocab_size - 1 = {self.vocab_size - 1}, got "
                f"{int(tokens.min())} to {int(tokens.max())}. For padding, pass the lengths too"
            ) from None
