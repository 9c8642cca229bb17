"""A language model as a scorer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken.core.checks import check_counts, check_instance
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.runtime.decoding import Decoding
from harken.runtime.modes import eval_view
from harken.runtime.prefixes import Prefix, Prefixes
from harken.runtime.scorers import Scorer, Scoring, check_weight
from harken.runtime.search import check_search, log_probabilities


class LanguageModelScorer(Scorer):
    """Shallow fusion: a hypothesis gains ``weight`` times its log-probability under a model.

    Args:
        model: A `LanguageModel` over the search's tokens. It runs in eval mode.
        weight: Multiplies its scores.
        bos, eos: The tokens that begin and end its texts; by default those of the search, which
            for CTC and transducers are the blank.
        temperature: Divides its logits.
        token_bonus: Added to the hypothesis's score for each token, lest short texts win.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        weight: float = 0.5,
        bos: int | None = None,
        eos: int | None = None,
        temperature: float = 1.0,
        token_bonus: float = 0.0,
    ) -> None:
        check_instance("model", model, SequenceModule, "harken.LanguageModel(...)")
        check_counts(bos=bos or 0, eos=eos or 0, minimum=0)
        check_search(1, 1, (), temperature)
        check_weight(weight)
        self.model, self.weight, self.bos, self.eos = model, weight, bos, eos
        self.temperature, self.token_bonus = temperature, token_bonus

    def start(self, memory: Packed, beams: int) -> Scoring:
        return _Continuations(self, len(memory), beams)


class _Continuations:
    """On a `Decoding` if all hypotheses grow together, and else on a stream for each."""

    def __init__(self, scorer: LanguageModelScorer, items: int, beams: int) -> None:
        self._scorer, self._beams, self._model = scorer, beams, eval_view(scorer.model)
        self._decoding: Decoding | None = None
        self._prefixes, self._started = Prefixes(self._model), False
        self._held: list[Any] = [None] * (items * beams)

    def step(self, tokens: Tensor, candidates: Tensor, grown: Tensor | None = None) -> Tensor:
        scorer = self._scorer
        if not self._started and tokens.numel():
            tokens = tokens if scorer.bos is None else torch.full_like(tokens, scorer.bos)
            self._check_marks(int(tokens[0, 0]), int(candidates[0, 0, 0]))
        if grown is None:
            self._decoding = self._decoding or Decoding(self._model, beams=self._beams)
            scores = log_probabilities(self._decoding.step(tokens), scorer.temperature)
        else:
            scores = self._extended(tokens.flatten().tolist(), grown).unflatten(0, tokens.shape)
        self._started = True
        if scorer.eos is not None:
            candidates = F.pad(candidates[..., 1:], (1, 0), value=scorer.eos)
        # A token that the model does not know is impossible.
        known = candidates < scores.shape[2]
        gains = scores.gather(2, candidates * known).masked_fill(~known, -math.inf)
        gains[..., 1:] += scorer.token_bonus / scorer.weight
        return gains

    def _check_marks(self, start: int, end: int) -> None:
        size = getattr(self._model, "vocab_size", math.inf)
        end = end if self._scorer.eos is None else self._scorer.eos
        if max(start, end) >= size:
            raise ValueError(
                f"texts begin with token {start} and end with {end}, but the language model has "
                f"{size} tokens. Pass its own as bos= and eos="
            )

    def _extended(self, tokens: list[int], grown: Tensor) -> Tensor:
        held = self._held
        places = [n for n, new in enumerate(grown.flatten().tolist()) if new or not self._started]
        extended = self._prefixes.extend([held[n] for n in places], [tokens[n] for n in places])
        for place, (logits, state) in zip(places, extended, strict=True):
            held[place] = Prefix(log_probabilities(logits, self._scorer.temperature), state)
        return torch.stack([prefix.output for prefix in held])

    def select(self, parents: Tensor, items: Sequence[int] | None = None) -> None:
        if self._decoding is not None:
            self._decoding.select(parents, items)
        else:
            rows = zip(
                range(len(parents)) if items is None else items, parents.tolist(), strict=True
            )
            self._held = [self._held[item * self._beams + n] for item, row in rows for n in row]
