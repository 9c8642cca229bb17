"""The softmax behind all explicit attention weights."""

import math

import torch
from torch import Tensor


def masked_softmax(scores: Tensor, visible: Tensor | None) -> Tensor:
    """Softmax over the visible part of the last axis. A row with none gives zeros."""
    if visible is None:
        return scores.softmax(-1)
    sees = visible.any(-1, keepdim=True)
    hidden = torch.where(sees, -math.inf, 0.0).to(scores.dtype)
    return torch.where(visible, scores, hidden).softmax(-1) * sees
