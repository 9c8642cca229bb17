"""Batched beam search. Greedy search is one beam."""

import math
from collections.abc import Sequence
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
from harken.runtime.scorers import Scorer, Scoring


@dataclass(frozen=True)
class Hypothesis:
    """One result of a search.

    Attributes:
        tokens: Without the start and end tokens.
        score: The log score, end token included, over ``(len(tokens) + 1) ** length_penalty``.
        truncated: Whether ``max_length`` forced its end.
    """

    tokens: list[int]
    score: float
    truncated: bool = False


@dataclass(frozen=True, kw_only=True)
class Search:
    """The settings of a search, which `SequenceToSequence.generate` describes."""

    bos: int
    eos: int
    beams: int = 1
    n_best: int = 1
    min_length: int = 0
    length_penalty: float = 1.0
    scorers: Sequence[Scorer] = ()

    def __post_init__(self) -> None:
        check_counts(bos=self.bos, eos=self.eos, min_length=self.min_length, minimum=0)
        check_counts(beams=self.beams, n_best=self.n_best)
        if self.n_best > self.beams:
            raise ValueError(f"n_best={self.n_best} needs as many beams, got beams={self.beams}")
        if not isinstance(self.length_penalty, Real) or not math.isfinite(self.length_penalty):
            raise ValueError(
                f"length_penalty must be a finite number, got {describe(self.length_penalty)}"
            )
        check_instance("scorers", self.scorers, Sequence, "[harken.CTCPrefixScorer(head)]")
        for scorer in self.scorers:
            check_instance("each of scorers", scorer, Scorer, "harken.CTCPrefixScorer(head)")

    @torch.no_grad()
    def run(self, decoding: Decoding, max_lengths: Sequence[int]) -> list[list[Hypothesis]]:
        """Return each item's best hypotheses, best first. An item that is done leaves the batch."""
        results = [_Item(limit, [[]] * self.beams) for limit in max_lengths]
        items, device = results, decoding.memory.values.device
        scorings = [
            (scorer.weight, scorer.start(decoding.memory, self.beams))
            for scorer in self.scorers
            if scorer.weight
        ]
        tokens = torch.full((len(items), self.beams), self.bos, device=device)
        scores = torch.full(tokens.shape, -math.inf, device=device)
        scores[:, 0] = 0
        for length in count():
            if not items:
                break
            candidates, gains = self._score(decoding.step(tokens), tokens, scorings)
            totals = scores[..., None] + gains
            scores, best = totals[..., 1:].flatten(1).topk(self.beams)
            tokens = candidates[..., 1:].flatten(1).gather(1, best)
            parents = best // (candidates.shape[2] - 1)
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
            for _, scoring in scorings:
                scoring.select(parents, kept)
        return [item.ended[: self.n_best] for item in results]

    def _score(
        self, logits: Tensor, tokens: Tensor, scorings: list[tuple[float, Scoring]]
    ) -> tuple[Tensor, Tensor]:
        """The end token and the decoder's best others, with what each adds to the score."""
        vocab_size = logits.shape[-1]
        if self.eos >= vocab_size:
            raise ValueError(f"eos must be one of the {vocab_size} tokens, got {self.eos}")
        scores = logits.log_softmax(-1, dtype=at_least_float32(logits.dtype))
        ending = scores[..., self.eos, None].clone()
        scores[..., self.eos] = -math.inf
        wanted = max(2 * self.beams, 16) if scorings else self.beams
        gains, candidates = scores.topk(min(wanted, vocab_size - 1))
        gains, candidates = (
            torch.cat([ending, gains], -1),
            F.pad(candidates, (1, 0), value=self.eos),
        )
        if scorings:
            gains *= math.prod(scorer.decoder_weight for scorer in self.scorers)
        for weight, scoring in scorings:
            opinion = scoring.step(tokens, candidates)
            if not isinstance(opinion, Tensor) or opinion.shape != candidates.shape:
                raise ValueError(
                    f"{type(scoring).__name__}.step must score each candidate, "
                    f"{list(candidates.shape)}, got {describe(opinion)}. For scores over the "
                    "vocabulary return scores.gather(2, candidates)"
                )
            gains += weight * opinion
        return candidates, gains

    def _advance(
        self,
        item: "_Item",
        length: int,
        endings: list[float],
        scores: list[float],
        parents: list[int],
        tokens: list[int],
    ) -> bool:
        """Take one item's step, and say whether it goes on."""
        if any(map(math.isnan, endings + scores)):
            raise ValueError("the search met NaN scores. Check the input and the weights")
        last, divisor = length >= item.limit, (length + 1) ** self.length_penalty
        if length >= self.min_length or last:
            # An ending competes for the beam like any other candidate.
            cut = sorted(endings + scores)[-self.beams]
            item.ended += [
                Hypothesis(prefix, score / divisor, truncated=score < cut)
                for prefix, score in zip(item.prefixes, endings, strict=True)
                if score > -math.inf and (last or score >= cut)
            ]
            item.ended.sort(key=lambda hypothesis: -hypothesis.score)
            del item.ended[self.beams :]
        item.prefixes = [[*item.prefixes[p], t] for p, t in zip(parents, tokens, strict=True)]
        to_beat = item.ended[-1].score if len(item.ended) == self.beams else -math.inf
        return not last and scores[0] / divisor > to_beat


def _filling_gaps(indices: list[int]) -> list[int]:
    """Order sorted indices so that as many as possible stay in their place."""
    present, late = set(indices), indices[::-1]
    return [place if place in present else late.pop(0) for place in range(len(indices))]


@dataclass
class _Item:
    limit: int
    prefixes: list[list[int]]
    ended: list[Hypothesis] = field(default_factory=list)
