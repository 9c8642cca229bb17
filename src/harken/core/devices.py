"""Copies between the host and a device."""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Move a tensor, from the host without waiting where that is safe.

    On MPS, an asynchronous copy of a temporary reads freed memory.
    """
    return x.to(device, non_blocking=x.is_cpu and device.type in ("cuda", "meta"))


def integers(numbers: Sequence[int], device: torch.device) -> Tensor:
    """As ``torch.tensor(numbers, device=device)``, which would wait for the device."""
    return to_device(torch.tensor(numbers, dtype=torch.long, device="cpu"), device)


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64, which MPS lacks."""
    return torch.device("cpu") if device.type == "mps" else device
