"""Read `torch.nn`'s and SpeechBrain's masks, in which True hides and floats are added."""

import math

import torch
from torch import Tensor

from harken.core.errors import Unsupported
from harken.core.window import FULL, Window


def split(mask: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Return what is visible or, for floats that do more than hide, a bias."""
    if mask.dtype == torch.bool:
        return ~mask, None
    if not mask.is_floating_point():
        raise Unsupported(f"a mask is {mask.dtype}")
    visible = mask == 0
    if mask.requires_grad or not (visible | (mask == -math.inf)).all():
        return None, mask
    return visible, None


def as_lengths(visible: Tensor) -> Tensor:
    """Each item's frames up to the last visible one of ``[batch, time]``."""
    return (visible.flip(1).cumsum(1) > 0).sum(1)


def has_holes(visible: Tensor) -> bool:
    return bool((visible[:, 1:] > visible[:, :-1]).any())


def as_window(visible: Tensor, guess: Window) -> Window | None:
    """The window that ``[queries, keys]`` stands for, if any. ``guess`` is tried first."""
    size = len(visible)
    first, last = visible[[0, -1]].sum(1).tolist() if size else (0, 0)
    if not first or not last:
        return None
    left, right = (None if seen == size else seen - 1 for seen in (last, first))
    chunks = None if last == size else max(last - 1, 0) // first
    times = torch.arange(size, device=visible.device)
    for window in (guess, FULL, Window(left, right), Window.chunked(first, chunks)):
        if (window.visible(times[:, None], times) == visible).all():
            return window
    return None
