"""A transducer's greedy search, which can go on with more frames, and its beam search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken.core.devices import integers
from harken.core.packed import Packed
from harken.runtime.beams import Beam, Beams, Emission, hypothesis, log_add
from harken.runtime.prefixes import Prefix, Prefixes
from harken.runtime.scorers import Scorer
from harken.runtime.search import Hypothesis, check_not_nan, log_probabilities

# A greedy step scores up to this many frames of each item, while that makes about so many rows.
_MOST_AHEAD, _ROWS = 8, 64


class Parts(Protocol):
    """What a search reads of a `Transducer`, in eval mode."""

    predictor: nn.Module
    joiner: nn.Module
    blank: int
    durations: tuple[int, ...]
    max_tokens_per_frame: int


@dataclass(slots=True)
class _Path(Beam):
    """It stands at ``frame``, where it has emitted ``count`` tokens.

    If it has ``grown``, its last token is not yet in ``prediction``.
    """

    prediction: Prefix | None
    frame: int
    count: int


class _Scores:
    def __init__(self, model: Parts, temperature: float) -> None:
        self._model, self._temperature = model, temperature
        self._prefixes = Prefixes(model.predictor)

    def predict(self, paths: list[_Path]) -> None:
        grown = [path for path in paths if path.grown]
        tokens = [path.last.token if path.last else self._model.blank for path in grown]
        extended = self._prefixes.extend([path.prediction for path in grown], tokens)
        for path, prediction in zip(grown, extended, strict=True):
            path.prediction = prediction

    def __call__(
        self, paths: list[_Path], frames: Tensor, rows: list[int]
    ) -> tuple[Tensor, Tensor]:
        """The log-probabilities of tokens and of durations, for each predicted path at its row."""
        model = self._model
        predictions = torch.stack([path.prediction.output for path in paths if path.prediction])
        logits = model.joiner(frames[integers(rows, frames.device)] + predictions)
        size = logits.shape[1] - len(model.durations)
        return log_probabilities(logits[:, :size], self._temperature), log_probabilities(
            logits[:, size:]
        )


def _start() -> _Path:
    return _Path(0, 0.0, 0.0, None, 0, True, None, 0, 0)


class GreedySearch:
    """Follow each item's likeliest token and duration. The frames may come in pieces."""

    def __init__(self, model: Parts, items: int, temperature: float = 1.0) -> None:
        self._model, self._scores = model, _Scores(model, temperature)
        self._paths, self._seen = [_start() for _ in range(items)], [0] * items

    @torch.no_grad()
    def advance(self, frames: Packed) -> list[Hypothesis]:
        """Take each item's next frames, and return the tokens that they add, with their score."""
        paths, durations = self._paths, self._model.durations
        # Each item's row for the first frame of its whole sequence.
        firsts = [
            row - seen for row, seen in zip(frames.layout.offsets.tolist(), self._seen, strict=True)
        ]
        self._seen = [seen + n for seen, n in zip(self._seen, frames.layout.sizes, strict=True)]
        while items := [i for i, path in enumerate(paths) if path.frame < self._seen[i]]:
            # Blanks leave the prediction as it is, so the next frames can be scored with this one.
            ahead = 1 if durations else min(_MOST_AHEAD, -(-_ROWS // len(items)))
            places = [
                (i, frame)
                for i in items
                for frame in range(paths[i].frame, min(paths[i].frame + ahead, self._seen[i]))
            ]
            self._scores.predict([paths[i] for i in items])
            rows = [firsts[i] + frame for i, frame in places]
            of_tokens, of_durations = self._scores(
                [paths[i] for i, _ in places], frames.values, rows
            )
            best = [*of_tokens.max(1), *(of_durations.max(1) if durations else ())]
            # The step's one wait for the device. Floats hold these integers exactly.
            report = torch.stack([x.to(of_tokens.dtype) for x in best], 1).tolist()
            check_not_nan(row[0] for row in report)
            emitted = None
            for (item, _), (score, token, *duration) in zip(places, report, strict=True):
                if item == emitted:
                    continue
                paths[item].score += score + (duration[0] if durations else 0)
                skipped = durations[int(duration[1])] if durations else 0
                self._take(paths[item], int(token), score, skipped)
                emitted = item if paths[item].grown else None
        self._scores.predict(paths)
        found = [hypothesis(path.last, path.score) for path in paths]
        for path in paths:
            path.last, path.score, path.grown = None, 0.0, False
        return found

    def _take(self, path: _Path, token: int, score: float, skipped: int) -> None:
        path.grown = token != self._model.blank
        if path.grown:
            path.last = Emission(path.last, token, path.frame, path.frame + max(skipped, 1), score)
            path.count += 1
        if skipped or not path.grown or path.count == self._model.max_tokens_per_frame:
            path.frame, path.count = path.frame + max(skipped, 1), 0


@torch.no_grad()
def search_beams(
    model: Parts,
    frames: Packed,
    size: int,
    temperature: float,
    scorers: Sequence[Scorer],
    margin: float,
) -> list[list[Hypothesis]]:
    """At each step every hypothesis takes one token or one blank (Saon et al., 2020).

    Those with the same tokens at the same frame merge, and those that have ended keep their beams.
    """
    beams, scores = Beams(scorers, frames, size, model.blank, margin), _Scores(model, temperature)
    lengths, offsets = frames.layout.sizes, frames.layout.offsets.tolist()
    # An item without frames has ended as it begins.
    results = {item: [hypothesis(None, 0.0)] for item, n in enumerate(lengths) if not n}
    items = {item: [_start()] for item in range(len(lengths))}
    while len(results) < len(lengths):
        going = [
            (place * size + beam, path, offsets[item] + path.frame, lengths[item] - path.frame)
            for place, (item, own) in enumerate(items.items())
            for beam, path in enumerate(own)
            if path.frame < lengths[item]
        ]
        slots, paths, rows, left = (list(column) for column in zip(*going, strict=True))
        present = list(items.values())
        scores.predict(paths)
        arcs = _arcs(model, beams, present, slots, paths, left, *scores(paths, frames.values, rows))
        kept = []
        for place, (item, own) in enumerate(list(items.items())):
            items[item] = own = _merged(beams, own, arcs[place], lengths[item])
            if any(path.frame < lengths[item] for path in own):
                kept.append(place)
            else:
                results[item] = [
                    hypothesis(path.last, beams.rank(path)) for path in items.pop(item)
                ]
        beams.select(list(items.values()), kept if len(kept) < len(present) else None)
    return [results[item] for item in range(len(lengths))]


class _Arc(NamedTuple):
    """A token or a blank from the beam ``parent``. ``score`` includes that of its duration."""

    parent: int
    token: int
    skipped: int
    token_score: float
    score: float
    gain: float


def _arcs(
    model: Parts,
    beams: Beams,
    items: list[list[_Path]],
    slots: list[int],
    paths: list[_Path],
    left: list[int],
    of_tokens: Tensor,
    of_durations: Tensor,
) -> list[list[_Arc]]:
    """Each item's best arcs. The open ``paths`` lie in ``slots``, and have frames ``left``."""
    blank, host = model.blank, torch.device("cpu")
    of_blank = of_tokens[:, blank, None].clone()
    of_tokens[:, blank] = -math.inf
    of_tokens, tokens = of_tokens.topk(beams.candidates(of_tokens.shape[1]))
    of_tokens = torch.cat([of_blank, of_tokens], 1).cpu().double()
    tokens, places = F.pad(tokens.cpu(), (1, 0), value=blank), integers(slots, host)
    check_not_nan(of_tokens[:, 0].tolist())

    def spread(x: Tensor, fill: float) -> Tensor:
        grid = x.new_full((len(items) * beams.size, *x.shape[1:]), fill).index_copy_(0, places, x)
        return grid.unflatten(0, (len(items), beams.size))

    gains = beams.gains(items, spread(tokens, blank)).flatten(0, 1)[places, :, None]
    is_blank, frames = (tokens == blank)[..., None], integers(left, host)[:, None, None]
    scores, skipped = of_tokens[..., None], is_blank.long()
    if model.durations:
        scores, skipped = scores + of_durations.cpu()[:, None], integers(model.durations, host)
    # As in the loss, a path ends with a blank that leads just past the last frame.
    crowded = integers([path.count >= model.max_tokens_per_frame for path in paths], host)
    allowed = torch.where(
        is_blank,
        (skipped > 0) & (skipped <= frames),
        (skipped < frames) & (crowded[:, None, None] == 0),
    )
    gains = torch.where(is_blank & (skipped < frames), 0, gains)
    before = torch.tensor([beams.rank(path) for path in paths], dtype=torch.float64, device=host)
    ranks = before[:, None, None] + beams.fusion.model_weight * scores + gains
    ranks = spread(ranks.masked_fill(~allowed, -math.inf), -math.inf).flatten(1)
    ranks, best = ranks.topk(min(max(len(model.durations), 2) * beams.size, ranks.shape[1]))
    parts = tokens[..., None], skipped, of_tokens[..., None], scores, gains
    columns = [spread(x.expand(scores.shape), 0).flatten(1).gather(1, best).tolist() for x in parts]
    columns = [(best // scores[0].numel()).tolist(), *columns]
    counts = (ranks > -math.inf).sum(1).tolist()
    return [
        list(map(_Arc, *rows, strict=True))[:count]
        for count, *rows in zip(counts, *columns, strict=True)
    ]


def _merged(beams: Beams, old: list[_Path], arcs: list[_Arc], length: int) -> list[_Path]:
    """Arcs come best first, so a merged path has the times of its likeliest part."""
    new = {}
    for parent, path in enumerate(old):
        if path.frame == length:
            path.parent, path.grown = parent, False
            new[path.prefix, length] = path
    for parent, token, skipped, token_score, score, gain in arcs:
        path, grown = old[parent], token != beams.blank
        prefix = beams.number(path.prefix, token) if grown else path.prefix
        frame, score = path.frame + skipped, path.score + score
        if (same := new.get((prefix, frame))) is not None:
            same.score = log_add(same.score, score)
            continue
        last, count = path.last, 0 if skipped else path.count + 1
        if grown:
            last = Emission(last, token, path.frame, max(frame, path.frame + 1), token_score)
        new[prefix, frame] = _Path(
            prefix, score, path.bonus + gain, last, parent, grown, path.prediction, frame, count
        )
    return beams.best(new.values())
