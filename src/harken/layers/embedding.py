"""From tokens to frames."""

from typing import Any

import torch
from torch import Tensor, nn

from harken.core.checks import check_counts, describe, holds_tokens
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.layers.basic import Dropout, Linear
from harken.layers.noise import GaussianNoise


class Embedding(SequenceModule):
    """Look up a vector for each token of ``[batch, time]``. Padding is never looked up.

    Args:
        vocab_size: How many tokens.
        dim: Features per vector.
        vectors: A pretrained ``[vocab_size, dim]`` tensor or array to copy, in place of the sizes.
        trainable: By default, a new table learns and a pretrained one does not.
        scale: Multiplies the vectors. By default 1 if they are pretrained, and else ``dim ** 0.5``
            (Vaswani et al., 2017). A new table starts so that scaled vectors have unit variance.
        noise: The deviation of Gaussian noise, added in training before the scale.
        dropout: Follows the noise.

    >>> Embedding(vocab_size=10, dim=8)(torch.tensor([[3, 1], [4, -1]]), [2, 1]).shape
    torch.Size([2, 2, 8])
    """

    def __init__(
        self,
        *,
        vocab_size: int | None = None,
        dim: int | None = None,
        vectors: Any = None,
        trainable: bool | None = None,
        scale: float | None = None,
        noise: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if vectors is not None:
            vectors = torch.as_tensor(vectors)
            if vectors.dim() != 2 or any(
                size not in (None, actual)
                for size, actual in zip((vocab_size, dim), vectors.shape, strict=True)
            ):
                raise ValueError(f"vectors must be [vocab_size, dim], got {describe(vectors)}")
            (vocab_size, dim), scale = vectors.shape, 1.0 if scale is None else scale
            trainable = bool(trainable)
            # The table holds them from here on.
            del self.arguments["vectors"]
            self.arguments.update(vocab_size=vocab_size, dim=dim, scale=scale, trainable=trainable)
        if vocab_size is None or dim is None:
            raise TypeError("an embedding needs vocab_size= and dim=, or vectors=")
        check_counts(vocab_size=vocab_size, dim=dim)
        self.dim, self.vocab_size = dim, vocab_size
        self.scale = dim**0.5 if scale is None else scale
        if not self.scale > 0:
            raise ValueError(f"scale must be positive, got {scale}")
        self.table = nn.Embedding(vocab_size, dim)
        with torch.no_grad():
            if vectors is None:
                self.table.weight.div_(self.scale)
            else:
                self.table.weight.copy_(vectors)
        self.table.requires_grad_(trainable is None or trainable)
        self.noise, self.dropout = GaussianNoise(std=noise), Dropout(dropout)

    def example_input(self, length: int) -> Tensor:
        return torch.full((length,), self.vocab_size - 1)

    def compute(self, x: Packed, context: Context) -> Packed:
        tokens = x.values
        if not holds_tokens(tokens):
            raise TypeError(f"an embedding takes one integer per token, got {describe(tokens)}")
        try:
            vectors = self.table(tokens.long())
        except IndexError:
            raise ValueError(
                f"tokens must lie from 0 to vocab_size - 1 = {self.vocab_size - 1}, got "
                f"{int(tokens.min())} to {int(tokens.max())}. For padding, pass the lengths too"
            ) from None
        return x.with_values(self.dropout(self.noise(vectors)) * self.scale)


def tie(head: nn.Module | None, embedding: nn.Module | None) -> None:
    """Make the one table within ``embedding`` the weight of ``head``."""
    parts = () if embedding is None else embedding.modules()
    tables = [part.weight for part in parts if isinstance(part, nn.Embedding)]
    shapes = [list(table.shape) for table in tables]
    if not isinstance(head, Linear) or shapes != [list(head.weight.shape)]:
        raise ValueError(
            f"tie_embeddings needs one target embedding of [vocab_size, dim], got {shapes}"
        )
    head.weight = tables[0]
