"""Other opinions on the hypotheses of a search."""

import inspect
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core.checks import check_counts, check_probabilities, describe
from harken.core.devices import float64_device, integers
from harken.core.packed import Packed
from harken.ops.dispatch import at_least_float32
from harken.runtime.grouped import in_groups
from harken.runtime.modes import eval_view

# Two factors of at least exp(-_RANGE) stay clear of float32's subnormals, which are slow.
_RANGE = 43.0


class Scoring(Protocol):
    """A scorer's state during one search."""

    def step(self, tokens: Tensor, candidates: Tensor, grown: Tensor | None = None) -> Tensor:
        """Take each hypothesis's latest token, ``[items, beams]``, at first the start token.

        Return what each of its ``[items, beams, count]`` candidates would add to its log score.
        The first candidate is always the end token.

        In a CTC or a transducer search, the blank is the start and the end token, and a hypothesis
        may pass a step without a new token. Those searches also give ``grown``, ``[items, beams]``,
        which is False where ``tokens`` has one that an earlier step has shown.
        """

    def select(self, parents: Tensor, items: Sequence[int] | None = None) -> None:
        """As `Decoding.select`."""


class Scorer:
    """The base of scorers. A hypothesis gains ``weight`` times the scores of `start`'s result.

    Attributes:
        decoder_weight: Multiplies the decoder's own scores.
    """

    weight: float = 1.0
    decoder_weight: float = 1.0

    def start(self, memory: Packed, beams: int) -> Scoring:
        """Begin a search over the encoder's output."""
        raise NotImplementedError(f"{type(self).__name__} must define start(memory, beams)")


def check_weight(weight: float) -> None:
    if not (isinstance(weight, Real) and 0 <= weight < math.inf):
        raise ValueError(f"weight must be a number from 0 on, got {describe(weight)}")


class Fusion:
    """The scorers of one search, as one `Scoring` that gives the weighted sum of their scores.

    Attributes:
        model_weight: Multiplies the model's own scores.
    """

    def __init__(self, scorers: Sequence[Scorer], memory: Packed, beams: int) -> None:
        self._scorings = [(s.weight, s.start(memory, beams)) for s in scorers if s.weight]
        self.model_weight = math.prod(s.decoder_weight for s in scorers) if self._scorings else 1.0

    def __bool__(self) -> bool:
        return bool(self._scorings)

    def step(self, tokens: Tensor, candidates: Tensor, *grown: Tensor) -> Tensor:
        total = torch.zeros_like(candidates, dtype=torch.float32)
        for weight, scoring in self._scorings:
            opinion = scoring.step(tokens, candidates, *grown)
            if not isinstance(opinion, Tensor) or opinion.shape != candidates.shape:
                raise ValueError(
                    f"{type(scoring).__name__}.step must score each candidate, "
                    f"{list(candidates.shape)}, got {describe(opinion)}. For scores over the "
                    "vocabulary return scores.gather(2, candidates)"
                )
            total = total + weight * opinion
        return total

    def select(self, parents: Tensor, items: Sequence[int] | None) -> None:
        for _, scoring in self._scorings:
            scoring.select(parents, items)

    def require_grown(self) -> None:
        for _, scoring in self._scorings:
            try:
                inspect.signature(scoring.step).bind(None, None, None)
            except TypeError:
                raise TypeError(
                    f"{type(scoring).__name__}.step must take (tokens, candidates, grown) in a CTC "
                    "or a transducer search, where a hypothesis may pass a step without a new token"
                ) from None


class CTCPrefixScorer(Scorer):
    """Joint CTC and attention decoding (Watanabe et al., 2017).

    A hypothesis scores ``(1 - weight) * decoder + weight * ctc``.

    Args:
        head: From the encoder's frames to CTC logits, over the decoder's tokens.
        weight: CTC's share, below 1.
        blank: The blank's index.
    """

    def __init__(
        self, head: Callable[[Tensor], Tensor], *, weight: float = 0.3, blank: int = 0
    ) -> None:
        if not callable(head):
            raise TypeError(f"head must be a layer from frames to CTC logits, got {describe(head)}")
        check_probabilities(weight=weight)
        check_counts(blank=blank, minimum=0)
        if weight == 1:
            raise ValueError("weight must be below 1, since the decoder proposes the candidates")
        self.head, self.blank = head, blank
        self.weight, self.decoder_weight = weight, 1 - weight

    def start(self, memory: Packed, beams: int) -> Scoring:
        return in_groups(
            memory.map(eval_view(self.head)), lambda logits: _CTCPrefixes(logits, beams, self.blank)
        )


class _CTCPrefixes:
    """For each prefix, the log-probability of the paths that spell it in 0 to all frames.

    The recursion over frames is linear, so it is a cumulative sum. That needs float64.
    """

    def __init__(self, logits: Packed, beams: int, blank: int) -> None:
        if blank >= logits.values.shape[1]:
            raise ValueError(f"blank must index the {logits.values.shape[1]} logits, got {blank}")
        logits = logits.to(float64_device(logits.values.device))
        scores = logits.values.log_softmax(-1, dtype=at_least_float32(logits.values.dtype))
        if scores.isnan().any():
            raise ValueError("the CTC head gave NaN scores. Check the input and the weights")
        # Differences of cumulative sums cannot hold minus infinity.
        scores = scores.clamp(min=-1e4)
        self._scores = logits.layout.pad(scores).mT.contiguous()
        self._blank, self._lengths, self._real = blank, logits.lengths, logits.layout.real
        self._in_blank = _running(self._scores[:, None, blank]).repeat(1, beams, 1)
        self._in_token = torch.full_like(self._in_blank, -math.inf)
        self._last = self._lengths.new_full(self._in_blank.shape[:2], -1)
        self._so_far, self._started = torch.zeros_like(self._in_blank[..., :1]), False
        self._chances: Tensor | None = None

    def step(self, tokens: Tensor, candidates: Tensor, grown: Tensor | None = None) -> Tensor:
        if (device := tokens.device) != self._scores.device:
            grown = None if grown is None else grown.cpu()
            return self.step(tokens.cpu(), candidates.cpu(), grown).float().to(device)
        if self._started:
            self._extend(tokens, grown)
        self._started = True
        many = candidates.shape[2] > self._scores.shape[1]
        totals = self._enter_all(candidates) if many else self._enter(candidates)[1]
        ends = self._lengths[:, None, None]
        spelled = self._in_blank.logaddexp(self._in_token).take_along_dim(ends, 2)
        totals = totals.masked_fill(candidates == self._blank, -math.inf)
        totals[..., :1] = spelled
        return (totals - self._so_far).nan_to_num(-math.inf, -math.inf, -math.inf)

    def select(self, parents: Tensor, items: Sequence[int] | None = None) -> None:
        parents = parents.to(self._scores.device)
        rows = torch.arange(len(parents), device=parents.device)
        if items is not None:
            rows = integers(items, parents.device)
            self._scores, self._lengths = self._scores[rows], self._lengths[rows]
            self._real = self._real[rows]
            self._chances = None if self._chances is None else self._chances[rows]
        index = rows[:, None], parents
        self._in_blank, self._in_token = self._in_blank[index], self._in_token[index]
        self._last, self._so_far = self._last[index], self._so_far[index]

    def _enter(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The paths that begin each token at each frame, and their sum over the frames."""
        repeats = (tokens == self._last[..., None])[..., None]
        either = self._in_blank.logaddexp(self._in_token)
        before = torch.where(repeats, self._in_blank[:, :, None, :-1], either[:, :, None, :-1])
        entering = torch.where(self._real[:, None, None], before + self._of(tokens), -math.inf)
        return entering, entering.logsumexp(-1)

    def _enter_all(self, tokens: Tensor) -> Tensor:
        """The sums of `_enter` for a whole vocabulary, as one product of probabilities."""
        if self._chances is None:
            chances = (self._scores.clamp(min=-2 * _RANGE) + _RANGE).exp()
            self._chances = chances.masked_fill(~self._real[:, None], 0)
        before = self._in_blank.logaddexp(self._in_token)[..., :-1]
        before = before.masked_fill(~self._real[:, None], -math.inf)
        top = F.pad(before, (1, 0), value=-math.inf).amax(-1, keepdim=True)
        weights = (before - top).nan_to_num(0).clamp(min=-_RANGE).exp().to(self._chances.dtype)
        sums = (weights @ self._chances.mT).log()
        known = tokens < sums.shape[2]
        totals = sums.gather(2, tokens * known).masked_fill(~known, -1e4) + (top - _RANGE)
        last = self._last[..., None]
        return torch.where(tokens == last, self._enter(last.clamp(min=0))[1], totals)

    def _extend(self, tokens: Tensor, grown: Tensor | None) -> None:
        """Append the tokens, and find the log-probability of everything that begins so."""
        entering, total = self._enter(tokens[..., None])
        blanks = self._scores[:, None, self._blank]
        in_token = _stay(entering[:, :, 0], self._of(tokens))
        new = [in_token, _stay(in_token[..., :-1] + blanks, blanks), total]
        if grown is not None:
            old = self._in_token, self._in_blank, self._so_far
            new = [torch.where(grown[..., None], *pair) for pair in zip(new, old, strict=True)]
            tokens = torch.where(grown, tokens, self._last)
        (self._in_token, self._in_blank, self._so_far), self._last = new, tokens

    def _of(self, tokens: Tensor) -> Tensor:
        """Each token's scores over time. One that CTC does not know is as good as impossible."""
        items = torch.arange(len(tokens), device=tokens.device).view(-1, *[1] * (tokens.dim() - 1))
        known = tokens < self._scores.shape[1]
        return torch.where(known[..., None], self._scores[items, tokens * known], -1e4)


def _running(scores: Tensor) -> Tensor:
    """Sums over the first 0 to all frames."""
    return F.pad(scores.cumsum(-1, dtype=torch.float64), (1, 0))


def _stay(entering: Tensor, staying: Tensor) -> Tensor:
    """Solve ``paths[t + 1] = logaddexp(paths[t] + staying[t], entering[t])``, from no paths."""
    sums = _running(staying)[..., 1:]
    return F.pad(sums + (entering - sums).logcumsumexp(-1), (1, 0), value=-math.inf)
