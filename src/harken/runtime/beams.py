"""What the searches that advance by frame share: their hypotheses, and asking the scorers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from harken.core.devices import to_device
from harken.core.packed import Packed
from harken.runtime.scorers import Fusion, Scorer
from harken.runtime.search import Hypothesis


class Emission(NamedTuple):
    """A token with its frames and its log-probability, after the tokens before it."""

    before: Emission | None
    token: int
    start: int
    stop: int
    score: float


def hypothesis(last: Emission | None, score: float) -> Hypothesis:
    emissions = []
    while last is not None:
        emissions.append(last)
        last = last.before
    emissions.reverse()
    return Hypothesis(
        [e.token for e in emissions],
        score,
        spans=[(e.start, e.stop) for e in emissions],
        confidences=[math.exp(e.score) for e in emissions],
    )


@dataclass(slots=True)
class Beam:
    """One hypothesis.

    Attributes:
        prefix: A number for its tokens, from `Beams.number`.
        score: The model's log-probability of all paths that it stands for.
        bonus: What the scorers have added.
        last: Its latest token, on its likeliest path.
        parent: The place of the beam that it continues.
        grown: Whether it has a token that the scorers have not seen.
    """

    prefix: int
    score: float
    bonus: float
    last: Emission | None
    parent: int
    grown: bool


class Beams:
    """Keeps the scorers in step with lists of beams, one for each item that is being searched."""

    def __init__(
        self, scorers: Sequence[Scorer], memory: Packed, beams: int, blank: int, margin: float
    ) -> None:
        self.fusion, self.size, self.blank = Fusion(scorers, memory, beams), beams, blank
        self.fusion.require_grown()
        self._margin = margin
        self._device, self._numbers = memory.values.device, {(-1, -1): 0}

    def candidates(self, vocab_size: int) -> int:
        """How many tokens besides the blank are worth trying."""
        return min(max(2 * self.size, 16) if self.fusion else self.size + 1, vocab_size - 1)

    def number(self, prefix: int, token: int) -> int:
        """The same number for the same tokens. That of none is 0."""
        return self._numbers.setdefault((prefix, token), len(self._numbers))

    def rank(self, beam: Beam) -> float:
        return self.fusion.model_weight * beam.score + beam.bonus

    def best[B: Beam](self, beams: Iterable[B]) -> list[B]:
        """Those that go on, best first: the possible ones within the margin of the best."""
        ranked = sorted(beams, key=self.rank, reverse=True)
        near = [b for b in ranked if self.rank(b) > self.rank(ranked[0]) - self._margin]
        # Else one text, at several frames, could take all of a transducer's beams.
        leading = {b.prefix: b for b in reversed(near)}
        kept = sorted(near, key=lambda b: leading[b.prefix] is not b)[: self.size]
        return sorted(kept, key=self.rank, reverse=True)

    def grid(self, rows: Sequence[Sequence[float]], fill: float, dtype: torch.dtype) -> Tensor:
        """``[items, beams]`` on the host, from a value for each beam that an item has."""
        full = [[*row, *[fill] * (self.size - len(row))] for row in rows]
        return torch.tensor(full, dtype=dtype, device="cpu").view(len(rows), self.size)

    def tokens(self, items: Sequence[Sequence[Beam]]) -> Tensor:
        rows = [[b.last.token if b.last else self.blank for b in beams] for beams in items]
        return self.grid(rows, self.blank, torch.long)

    def gains(self, items: Sequence[Sequence[Beam]], candidates: Tensor) -> Tensor:
        """What the scorers add for each candidate. The first is the blank, and means the end."""
        if not self.fusion:
            return torch.zeros_like(candidates, dtype=torch.float64)
        grown = self.grid([[b.grown for b in beams] for beams in items], False, torch.bool)
        inputs = (to_device(x, self._device) for x in (self.tokens(items), candidates, grown))
        return self.fusion.step(*inputs).cpu().double()

    def select(self, items: Sequence[Sequence[Beam]], kept: Sequence[int] | None) -> None:
        """Go on with these beams, of the items in the places ``kept``."""
        if self.fusion and items:
            parents = self.grid([[b.parent for b in beams] for beams in items], 0, torch.long)
            self.fusion.select(to_device(parents, self._device), kept)


def log_add(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))
