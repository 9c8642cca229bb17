"""Token times from cross-attention, by dynamic time warping."""

import torch
import torch.nn.functional as F
from torch import Tensor


def align(weights: Tensor, skipped: int) -> list[int]:
    """Each query's first frame, but for the ``skipped`` ones. Takes [heads, queries, frames]."""
    weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-30)
    deviation, mean = torch.std_mean(weights, dim=1, keepdim=True, correction=0)
    scores = (weights - mean) / deviation.clamp(min=1e-30)
    scores = F.pad(scores, (3, 3), "replicate").unfold(2, 7, 1).median(3).values.mean(0)[skipped:]
    return best_starts(scores)


def best_starts(scores: Tensor) -> list[int]:
    """Share the frames out among ``[queries, frames]``, in order, for the highest total score."""
    # A query takes the frames from its start to the next one's. With sums over frames, the best
    # start for each end is a running maximum.
    sums = F.pad(scores.double().cumsum(1), (1, 0))
    best, choices = torch.zeros_like(sums[0]), []
    for row in sums:
        best, starts = (best - row).cummax(0)
        best = best + row
        choices.append(starts)
    frames = [sums.shape[1] - 1]
    for starts in reversed(choices):
        frames.append(int(starts[frames[-1]]))
    return frames[:0:-1]
