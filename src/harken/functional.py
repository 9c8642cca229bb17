"""Attention as plain functions of padded tensors, ``[batch, (heads,) time, width]``.

They compute on whatever they are given. The layers skip the padding.
"""

from torch import Tensor

from harken import ops
from harken.core.checks import Lengths, check_heads, check_mask, check_probabilities
from harken.core.packed import pack
from harken.core.storage import compact
from harken.ops.dispatch import at_least_float32
from harken.ops.nystrom import Segments

__all__ = ["attention", "attention_scores", "merge_heads", "nystrom_attention", "split_heads"]


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """From ``[batch, time, dim]`` to ``[batch, heads, time, dim / heads]``.

    >>> split_heads(torch.zeros(3, 5, 8), 2).shape
    torch.Size([3, 2, 5, 4])
    """
    check_heads(num_heads, dim=x.shape[-1])
    return x.unflatten(-1, (num_heads, -1)).transpose(-2, -3)


def merge_heads(x: Tensor) -> Tensor:
    """The reverse of `split_heads`."""
    return x.transpose(-2, -3).flatten(-2)


def attention_scores(
    queries: Tensor,
    keys: Tensor,
    *,
    mask: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """The softmax of scaled dot products, ``[..., queries, keys]``.

    Args:
        queries, keys: ``[..., time, width]``.
        mask: True where a key is visible: ``[queries, keys]``, ``[batch, queries, keys]`` or, with
            heads, ``[batch, heads, queries, keys]``. A query that sees nothing gets zeros.
        scale: By default ``width ** -0.5``.
        dropout: Is always applied, so pass 0 outside training.

    >>> attention_scores(torch.ones(1, 2, 4), torch.ones(1, 2, 4), mask=harken.masks.look_ahead(2))
    tensor([[[1.0000, 0.0000],
             [0.5000, 0.5000]]])
    """
    check_probabilities(dropout=dropout)
    if mask is not None:
        check_mask("mask", mask)
        mask = mask[:, None] if (mask.dim(), queries.dim()) == (3, 4) else mask
    dtype = at_least_float32(queries.dtype)
    scores = queries.to(dtype) * _scale(queries, scale) @ keys.to(dtype).mT
    return ops.dropout(ops.masked_softmax(scores, mask), dropout).to(queries.dtype)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    mask: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """The values, weighted by `attention_scores`."""
    return attention_scores(queries, keys, mask=mask, scale=scale, dropout=dropout) @ values


def nystrom_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Lengths | None = None,
    *,
    num_landmarks: int = 64,
    inverse_iterations: int = 6,
    segments: Segments = "even",
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Approximate `attention` on ``[batch, heads, time, width]``, as `NystromAttention` does.

    >>> x = torch.randn(2, 4, 100, 8)
    >>> nystrom_attention(x, x, x, [100, 37], num_landmarks=16).shape
    torch.Size([2, 4, 100, 8])
    """
    check_probabilities(dropout=dropout)
    if {queries.dim(), keys.dim(), values.dim()} != {4}:
        raise ValueError("queries, keys and values must have heads: use split_heads")
    q, k, v = (pack(x.transpose(1, 2), lengths) for x in (queries, keys, values))
    task = ops.Task(_scale(queries, scale), dropout=dropout)
    y = ops.attend_nystrom(q, k, v, task, ops.Nystrom(num_landmarks, inverse_iterations, segments))
    return y.map(compact).padded(queries.shape[2]).transpose(1, 2)


def _scale(queries: Tensor, scale: float | None) -> float:
    return queries.shape[-1] ** -0.5 if scale is None else scale
