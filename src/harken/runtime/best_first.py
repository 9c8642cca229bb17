"""A transducer's beam search that expands its best hypothesis first (Graves, 2012).

It prunes as Jain et al. (2019) do, ranks by the score per token, and merges no paths.
"""

import heapq
from collections.abc import Generator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harken.core.devices import integers
from harken.core.packed import Packed
from harken.runtime.beams import Emission, hypothesis
from harken.runtime.prefixes import Prefix, Prefixes
from harken.runtime.search import Hypothesis, check_not_nan, log_probabilities
from harken.runtime.transducer_search import Parts

# After so many expansions per beam at one frame, the blank is taken however unlikely it is.
_MOST_EXPANSIONS = 100


class Pruning(NamedTuple):
    """Margins in log-probability.

    Attributes:
        state: A frame is done once a hypothesis that has left it leads the best open one by this.
        expand: Only tokens this close to the likeliest one extend a hypothesis.
    """

    state: float
    expand: float


@dataclass(slots=True, eq=False)
class _Text:
    """What hypotheses with the same tokens share. Its prefixes lack ``token`` until it is read."""

    token: int
    length: int
    prefixes: list[Prefix | None]
    read: bool = False
    longer: dict[int, _Text] = field(default_factory=dict)

    def followed_by(self, token: int) -> _Text:
        if token not in self.longer:
            self.longer[token] = _Text(token, self.length + 1, list(self.prefixes))
        return self.longer[token]


class _Path(NamedTuple):
    text: _Text
    score: float
    last: Emission | None

    def rank(self) -> float:
        return self.score / self.text.length


# The blank's score, and the likeliest tokens with their scores and the language model's.
_Arcs = tuple[float, list[tuple[int, float, float]]]


@torch.no_grad()
def search_best_first(
    model: Parts,
    frames: Packed,
    beams: int,
    pruning: Pruning,
    language_model: nn.Module | None,
    language_weight: float,
) -> list[Hypothesis]:
    """Each item's best hypothesis. Every round expands one hypothesis of each item, as a batch."""
    readers = [Prefixes(part) for part in (model.predictor, language_model) if part is not None]
    offsets, results = frames.layout.offsets.tolist(), dict[int, Hypothesis]()
    searches = {
        item: _search(_Text(model.blank, 1, [None] * len(readers)), n, beams, pruning)
        for item, n in enumerate(frames.layout.sizes)
    }
    answers: dict[int, Any] = dict.fromkeys(searches)
    while True:
        asked = {}
        for item, arcs in answers.items():
            try:
                asked[item] = searches[item].send(arcs)
            except StopIteration as end:
                results[item] = end.value
        if not asked:
            return [results[item] for item in searches]
        texts = [text for text, _ in asked.values()]
        rows = [offsets[item] + frame for item, (_, frame) in asked.items()]
        predictions, *language = _outputs(readers, texts)
        logits = model.joiner(frames.values[integers(rows, predictions.device)] + predictions)
        scores = log_probabilities(logits)
        best, tokens = scores.topk(min(beams, scores.shape[1]))
        gains = torch.zeros_like(best)
        if language:
            gains = language_weight * log_probabilities(language[0]).gather(1, tokens)
        blanks = scores[:, model.blank].tolist()
        check_not_nan(blanks)
        columns = zip(tokens.tolist(), best.tolist(), gains.tolist(), strict=True)
        arcs = [list(zip(*row, strict=True)) for row in columns]
        answers = dict(zip(asked, zip(blanks, arcs, strict=True), strict=True))


def _outputs(readers: list[Prefixes], texts: list[_Text]) -> list[Tensor]:
    """What the predictor and the language model give after each text."""
    new, outputs = [text for text in texts if not text.read], []
    for index, reader in enumerate(readers):
        extended = reader.extend([t.prefixes[index] for t in new], [t.token for t in new])
        for text, prefix in zip(new, extended, strict=True):
            text.prefixes[index], text.read = prefix, True
        outputs.append(torch.stack([p.output for t in texts if (p := t.prefixes[index])]))
    return outputs


def _search(
    start: _Text, length: int, beams: int, pruning: Pruning
) -> Generator[tuple[_Text, int], _Arcs, Hypothesis]:
    """One item's search, which yields a text and a frame whenever it needs their arcs."""
    blank, done, order = start.token, [_Path(start, 0.0, None)], count()
    del start  # It holds every text that was ever tried.
    for frame in range(length):
        waiting = [(-path.rank(), next(order), path) for path in done]
        heapq.heapify(waiting)
        done, expansions = [], 0
        while waiting and len(done) < beams:
            *_, path = heapq.heappop(waiting)
            if done and max(done, key=_Path.rank).score >= path.score + pruning.state:
                break
            of_blank, arcs = yield path.text, frame
            expansions += 1
            tokens = [arc for arc in arcs if arc[0] != blank]
            if len(tokens) < len(arcs) or expansions > _MOST_EXPANSIONS * beams:
                done.append(path._replace(score=path.score + of_blank))
            for token, score, gain in tokens:
                if score >= tokens[0][1] - pruning.expand:
                    last = Emission(path.last, token, frame, frame + 1, score)
                    longer = _Path(path.text.followed_by(token), path.score + score + gain, last)
                    heapq.heappush(waiting, (-longer.rank(), next(order), longer))
    best = max(done, key=_Path.rank)
    return hypothesis(best.last, best.rank())
