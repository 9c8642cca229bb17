"""Batched beam search. Greedy search is one beam."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from numbers import Real

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core.checks import check_counts, check_instance, describe
from harken.core.devices import integers
from harken.ops.dispatch import at_least_float32
from harken.runtime.decoding import Decoding
from harken.runtime.scorers import Fusion, Scorer


@dataclass(frozen=True)
class Hypothesis:
    """One result of a search.

    Attributes:
        tokens: Without the start and end tokens, and without blanks.
        score: The log score. That of `SequenceToSequence.generate` includes the end token, and is
            divided by ``(len(tokens) + 1) ** length_penalty``.
        truncated: Whether ``max_length`` forced its end.
        spans: From a CTC or a transducer search: each token's first frame, and the frame after
            its last.
        confidences: From those too: the probability that the model gave each token there.
    """

    tokens: list[int]
    score: float
    truncated: bool = False
    spans: list[tuple[int, int]] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)


def check_search(
    beams: int, n_best: int, scorers: Sequence[Scorer], temperature: float = 1
) -> None:
    check_counts(beams=beams, n_best=n_best)
    if n_best > beams:
        raise ValueError(f"n_best={n_best} needs as many beams, got beams={beams}")
    check_instance("scorers", scorers, Sequence, "[harken.CTCPrefixScorer(head)]")
    for scorer in scorers:
        check_instance("each of scorers", scorer, Scorer, "harken.CTCPrefixScorer(head)")
    if not (isinstance(temperature, Real) and 0 < temperature < math.inf):
        raise ValueError(f"temperature must be a positive number, got {describe(temperature)}")


def log_probabilities(logits: Tensor, temperature: float = 1) -> Tensor:
    logits = logits.to(at_least_float32(logits.dtype))
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def check_not_nan(scores: Iterable[float]) -> None:
    if any(map(math.isnan, scores)):
        raise ValueError("the search met NaN scores. Check the input and the weights")


@dataclass(frozen=True, kw_only=True)
class Search:
    """Settings that `SequenceToSequence.generate` and `AttentionRecognizer` describe."""

    bos: int
    eos: int
    beams: int = 1
    n_best: int = 1
    min_length: int = 0
    length_penalty: float = 1.0
    temperature: float = 1.0
    scorers: Sequence[Scorer] = ()
    eos_threshold: float | None = None
    early_stopping: bool = False
    score_all_tokens: bool = False

    def __post_init__(self) -> None:
        check_counts(bos=self.bos, eos=self.eos, min_length=self.min_length, minimum=0)
        check_search(self.beams, self.n_best, self.scorers, self.temperature)
        if not isinstance(self.length_penalty, Real) or not math.isfinite(self.length_penalty):
            raise ValueError(
                f"length_penalty must be a finite number, got {describe(self.length_penalty)}"
            )

    @torch.no_grad()
    def run(
        self, decoding: Decoding, max_lengths: Sequence[int], min_lengths: Sequence[int] = ()
    ) -> list[list[Hypothesis]]:
        """Return each item's best hypotheses, best first. An item that is done leaves the batch."""
        limits = zip(min_lengths or [self.min_length] * len(max_lengths), max_lengths, strict=True)
        results = [_Item(least, most, [[]] * self.beams) for least, most in limits]
        items, device = results, decoding.memory.values.device
        fusion = Fusion(self.scorers, decoding.memory, self.beams)
        tokens = torch.full((len(items), self.beams), self.bos, device=device)
        scores = torch.full(tokens.shape, -math.inf, device=device)
        scores[:, 0] = 0
        for length in count():
            if not items:
                break
            candidates, gains = self._score(decoding.step(tokens), tokens, fusion)
            totals = scores[..., None] + gains
            scores, best = totals[..., 1:].flatten(1).topk(self.beams)
            tokens = candidates[..., 1:].flatten(1).gather(1, best)
            parents = best // (candidates.shape[2] - 1)
            if self.early_stopping:
                # An ending that is among the best takes a beam from the others.
                may_end = integers([length >= item.least for item in items], device)[:, None]
                totals[..., 0].masked_fill_(may_end == 0, -math.inf)
                cut = torch.cat([totals[..., 0], scores], 1).topk(self.beams).values[:, -1:]
                scores = scores.masked_fill(scores < cut, -math.inf)
            # The step's one wait for the device. Floats hold these integers exactly.
            report = torch.stack(
                [t.to(totals.dtype) for t in (totals[..., 0], scores, parents, tokens)], 1
            ).cpu()
            rows = zip(items, report[:, :2].tolist(), report[:, 2:].long().tolist(), strict=True)
            going = [
                i for i, (item, a, b) in enumerate(rows) if self._advance(item, length, *a, *b)
            ]
            kept = _filling_gaps(going) if len(going) < len(items) else None
            if kept is not None:
                items, index = [items[i] for i in kept], integers(kept, device)
                scores, tokens, parents, report = (
                    scores[index],
                    tokens[index],
                    parents[index],
                    report[kept],
                )
            decoding.select(report[:, 2].long(), kept)
            fusion.select(parents, kept)
        return [item.ended[: self.n_best] for item in results]

    def _score(self, logits: Tensor, tokens: Tensor, fusion: Fusion) -> tuple[Tensor, Tensor]:
        """The end token and the decoder's best others, with what each adds to the score."""
        vocab_size = logits.shape[-1]
        if self.eos >= vocab_size:
            raise ValueError(f"eos must be one of the {vocab_size} tokens, got {self.eos}")
        scores = log_probabilities(logits, self.temperature)
        ending = scores[..., self.eos, None].clone()
        if self.eos_threshold is not None:
            ending.masked_fill_(ending <= self.eos_threshold * scores.amax(-1, True), -math.inf)
        scores[..., self.eos] = -math.inf
        if fusion and self.score_all_tokens:
            gains = scores
            candidates = torch.arange(vocab_size, device=scores.device).expand(scores.shape)
        else:
            wanted = max(2 * self.beams, 16) if fusion else self.beams
            gains, candidates = scores.topk(min(wanted, vocab_size - 1))
        gains, candidates = (
            torch.cat([ending, gains], -1),
            F.pad(candidates, (1, 0), value=self.eos),
        )
        if fusion:
            gains *= fusion.model_weight
            gains += fusion.step(tokens, candidates)
        return candidates, gains

    def _advance(
        self,
        item: _Item,
        length: int,
        endings: list[float],
        scores: list[float],
        parents: list[int],
        tokens: list[int],
    ) -> bool:
        """Take one item's step, and say whether it goes on."""
        check_not_nan(endings + scores)
        last, divisor = length >= item.limit, (length + 1) ** self.length_penalty
        # An ending competes for the beam like any other candidate.
        cut = sorted(endings + scores)[-self.beams]
        ends = [
            Hypothesis(prefix, score / divisor, truncated=score < cut)
            for prefix, score in zip(item.prefixes, endings, strict=True)
            if score > -math.inf and (last or (score >= cut and length >= item.least))
        ]
        if last and self.early_stopping and scores[0] > -math.inf:
            # Whatever token comes next stands for the end.
            ends.append(Hypothesis(item.prefixes[parents[0]], scores[0] / divisor, truncated=True))
        item.ended = sorted(item.ended + ends, key=lambda found: -found.score)[: self.beams]
        item.prefixes = [[*item.prefixes[p], t] for p, t in zip(parents, tokens, strict=True)]
        if len(item.ended) < self.beams:
            return not last and scores[0] > -math.inf
        return not (last or self.early_stopping) and scores[0] / divisor > item.ended[-1].score


def _filling_gaps(indices: list[int]) -> list[int]:
    """Order sorted indices so that as many as possible stay in their place."""
    present, late = set(indices), indices[::-1]
    return [place if place in present else late.pop(0) for place in range(len(indices))]


@dataclass
class _Item:
    least: int
    limit: int
    prefixes: list[list[int]]
    ended: list[Hypothesis] = field(default_factory=list)
