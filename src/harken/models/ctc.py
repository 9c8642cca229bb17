"""Connectionist temporal classification (Graves et al., 2006)."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken.core.checks import Lengths, check_choice, check_counts
from harken.core.devices import to_device
from harken.core.groups import length_groups, map_groups
from harken.core.packed import Packed, as_packed, pack
from harken.models.classifiers import FrameClassifier
from harken.models.tokens import (
    REDUCTIONS,
    Reduction,
    Tokens,
    as_tokens,
    check_no_blank,
    check_tokens,
    reduced,
)
from harken.ops.dispatch import at_least_float32
from harken.runtime.ctc_search import search_prefixes
from harken.runtime.scorers import Scorer
from harken.runtime.search import Hypothesis, check_search


class CTCModel(FrameClassifier):
    """A front end, an encoder and a projection to each frame's logits.

    Args:
        encoder: Any encoder.
        vocab_size: How many tokens, the blank included.
        frontend: Turns the input into the encoder's frames: `ConvolutionalSubsampling`, or a
            layer that treats each frame alone, such as `torch.nn.Linear`.
        dim: The width of the encoder's output, if it has no ``dim`` of its own.

    >>> model = CTCModel(
    ...     frontend=harken.ConvolutionalSubsampling(input_dim=80, dim=8),
    ...     encoder=harken.ConformerEncoder(dim=8, num_layers=1, num_heads=2),
    ...     vocab_size=11,
    ... )
    >>> logits, lengths = model(torch.randn(2, 40, 80), [40, 21])
    >>> logits.shape, lengths
    (torch.Size([2, 10, 11]), tensor([10,  6]))
    """

    def __init__(
        self,
        *,
        encoder: nn.Module,
        vocab_size: int,
        frontend: nn.Module | None = None,
        dim: int | None = None,
    ) -> None:
        check_counts(vocab_size=vocab_size, minimum=2)
        super().__init__(
            encoder=encoder, num_classes=vocab_size, frontend=frontend, dropout=0.0, dim=dim
        )


def ctc_loss(
    logits: Tensor | Packed,
    targets: Tokens,
    lengths: Lengths | None = None,
    target_lengths: Lengths | None = None,
    *,
    blank: int = 0,
    reduction: Reduction = "mean",
    skip_impossible: bool = False,
) -> Tensor:
    """The negative log-likelihood of the targets, in float32 or better.

    Args:
        logits: ``[batch, time, vocab]`` or `Packed`. Log-probabilities give the same result.
        targets: A list of token lists, ``[batch, tokens]`` or `Packed`.
        lengths: The frames of padded logits.
        target_lengths: The tokens of padded targets.
        blank: The blank's index.
        reduction: ``"mean"`` averages each item's loss per token, as PyTorch's does.
        skip_impossible: Count an item with too few frames for its target as zero, instead of
            refusing it.

    >>> ctc_loss(torch.zeros(1, 2, 2), [[1]]).neg().exp()  # Three of the four paths spell "1".
    tensor(0.7500)
    """
    check_choice("reduction", reduction, REDUCTIONS)
    frames = _as_logits(logits, lengths, blank)
    tokens = as_tokens(targets, target_lengths, "targets", "target_lengths")
    if len(tokens) != len(frames):
        raise ValueError(f"targets must hold {len(frames)} items, as logits do, got {len(tokens)}")
    check_tokens("targets", tokens, frames.values.shape[1])
    _check_targets(tokens, frames.layout.sizes, blank, skip_impossible)
    scores = frames.values.log_softmax(-1, dtype=at_least_float32(frames.values.dtype))
    # PyTorch gives an impossible token a gradient of NaN. This makes it zero.
    scores = scores.masked_fill(scores == -math.inf, -math.inf)

    def group_losses(scores: Packed, tokens: Packed) -> list[Packed]:
        grid = scores.layout.pad(scores.values, max(scores.layout.longest, 1)).transpose(0, 1)
        sizes: Any = scores.layout.sizes, tokens.layout.sizes
        losses = F.ctc_loss(grid, tokens.values, sizes[0], sizes[1], blank, "none", skip_impossible)
        return [pack(losses[:, None])]

    if len(frames):
        # Before PyTorch 2.16, MPS has no CTC loss.
        device = torch.device("cpu") if scores.is_mps else scores.device
        inputs = (
            frames.with_values(scores).to(device),
            tokens.to(device, non_blocking=device.type == "cuda"),
        )
        losses = map_groups(group_losses, length_groups(frames.layout), *inputs)[0].to(
            scores.device
        )
    else:
        losses = scores.sum(-1)
    return reduced(losses, to_device(tokens.lengths, losses.device), reduction)


def ctc_greedy(
    logits: Tensor | Packed, lengths: Lengths | None = None, *, blank: int = 0
) -> list[list[int]]:
    """Take each frame's best token, merge repeats and drop blanks.

    >>> ctc_greedy(torch.eye(3)[[1, 1, 0, 1, 2]][None])
    [[1, 1, 2]]
    """
    best = _as_logits(logits, lengths, blank).map(lambda scores: scores.argmax(-1).cpu())
    merged = (item.unique_consecutive().tolist() for item in best.unbind())
    return [[token for token in item if token != blank] for item in merged]


def ctc_search(
    logits: Tensor | Packed,
    lengths: Lengths | None = None,
    *,
    beams: int = 8,
    n_best: int = 1,
    blank: int = 0,
    scorers: Sequence[Scorer] = (),
) -> list[list[Hypothesis]]:
    """Prefix beam search (Hannun et al., 2014). It gives each item's hypotheses, best first.

    Args:
        logits, lengths, blank: As for `ctc_loss`.
        beams: Prefixes kept per item.
        n_best: How many to return.
        scorers: Other opinions, such as a `LanguageModelScorer`. The logits are their memory.

    >>> ((best,),) = ctc_search(torch.tensor([[[0.6, 0.4], [0.6, 0.4]]]).log())
    >>> best.tokens  # Greedy search gives none, but three of the four paths spell this.
    [1]
    """
    check_search(beams, n_best, scorers)
    found = search_prefixes(_as_logits(logits, lengths, blank), beams, blank, scorers)
    return [hypotheses[:n_best] for hypotheses in found]


def _as_logits(logits: Tensor | Packed, lengths: Lengths | None, blank: int) -> Packed:
    if isinstance(logits, tuple):
        raise TypeError("logits is a tuple. For padded input, take logits, lengths = model(...)")
    frames = as_packed(logits, lengths, "logits")
    if frames.values.dim() != 2 or not frames.values.is_floating_point():
        raise ValueError("logits must be floating-point scores, [batch, time, vocab] or Packed")
    check_counts(blank=blank, minimum=0)
    if blank >= frames.values.shape[1]:
        raise ValueError(f"blank must index the {frames.values.shape[1]} logits, got {blank}")
    return frames


def _check_targets(tokens: Packed, sizes: Sequence[int], blank: int, skip_impossible: bool) -> None:
    check_no_blank(tokens := tokens.to("cpu"), blank)
    for item, (target, size) in enumerate(zip(tokens.unbind(), sizes, strict=True)):
        ids = target.tolist()
        needed = len(ids) + sum(a == b for a, b in pairwise(ids))
        if needed > size and not skip_impossible:
            raise ValueError(
                f"targets[{item}] needs {needed} frames, but its logits have {size}. "
                "Subsample less, or pass skip_impossible=True to leave such items out"
            )
