"""Random layers beside dropout. All draw from PyTorch's generator, in training only."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from harken.core.checks import check_choice, check_instance, check_probabilities, describe
from harken.core.devices import to_device
from harken.core.module import Layer


class GaussianNoise(Layer):
    """Add noise to a tensor in training.

    >>> GaussianNoise(std=0.0, mean=1.0)(torch.zeros(2))
    tensor([1., 1.])
    """

    def __init__(self, *, std: float, mean: float = 0.0) -> None:
        super().__init__()
        if not isinstance(std, int | float) or not 0 <= std < math.inf:
            raise ValueError(f"the noise's std must be zero or more, got {describe(std)}")
        self.std, self.mean = std, mean

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not (self.std or self.mean):
            return x
        return x + torch.empty_like(x).normal_(self.mean, self.std)


class ModalityDropout(Layer):
    """Drop one modality of each item, so that a model does not lean on it.

    It maps names to ``[batch, ...]`` tensors, and scales what is left to keep each one's mean.

    Args:
        p: With ``"hard"``, the probability that an item loses the modality that it draws. With
            ``"soft"``, that of losing each of its elements.
        mode: ``"hard"`` or ``"soft"``.
        weights: How often each modality is drawn; by default equally.

    >>> dropout = ModalityDropout(p=1.0, weights={"audio": 1, "text": 0})
    >>> dropout({"audio": torch.ones(1, 2), "text": torch.ones(1, 1)})
    {'audio': tensor([[0., 0.]]), 'text': tensor([[1.]])}
    """

    def __init__(
        self,
        *,
        p: float = 0.5,
        mode: Literal["hard", "soft"] = "hard",
        weights: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        check_probabilities(p=p)
        check_choice("mode", mode, ("hard", "soft"))
        if weights is not None:
            check_instance("weights", weights, Mapping, "{'audio': 1, 'text': 3}")
            if not all(0 <= w < math.inf for w in weights.values()) or not any(weights.values()):
                raise ValueError(f"weights must be zero or more, and not all zero, got {weights}")
        self.p, self.mode, self.weights = p, mode, None if weights is None else dict(weights)

    def forward(
        self, features: Mapping[str, Tensor], present: Tensor | None = None
    ) -> dict[str, Tensor]:
        """``present``, ``[batch, modalities]``, keeps an item from losing the only one it has."""
        _check_features(features)
        self.check_names(features)
        batch = next(iter(features.values()))
        if not self.training or not self.p or not len(batch):
            return dict(features)
        weights = [1.0 if self.weights is None else self.weights[name] for name in features]
        shares = to_device(torch.tensor(weights, device="cpu") / sum(weights), batch.device)
        drawn = torch.multinomial(shares, len(batch), replacement=True)
        if present is None:
            present = torch.ones(len(batch), len(shares), dtype=torch.bool, device=batch.device)
        rates = self.p * (present.sum(1) > 1)
        results = {}
        for index, (name, x) in enumerate(features.items()):
            items = (len(x), *[1] * (x.dim() - 1))
            chance = (rates * (drawn == index)).view(items)
            kept = torch.rand(items if self.mode == "hard" else x.shape, device=x.device) >= chance
            mean = (1 - rates * shares[index]).view(items).clamp(min=1e-6)
            results[name] = x * (kept / mean).to(x.dtype)
        return results

    def check_names(self, modalities: Mapping[str, object]) -> None:
        if self.weights is not None and self.weights.keys() != modalities.keys():
            raise ValueError(
                f"weights must name the modalities {list(modalities)}, got {list(self.weights)}"
            )


def _check_features(features: Mapping[str, Tensor]) -> None:
    parts = list(features.values()) if isinstance(features, Mapping) else []
    if not parts or not all(isinstance(x, Tensor) for x in parts):
        raise TypeError(
            f"features must map names to [batch, ...] tensors, got {describe(features)}"
        )
    if any(x.shape[0] != parts[0].shape[0] for x in parts):
        sizes = {name: x.shape[0] for name, x in features.items()}
        raise ValueError(f"features must hold the same items in each modality, got {sizes}")
