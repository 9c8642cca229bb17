"""CTC's searches. The prefix beam search runs on the host, for all items frame by frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, groupby

import torch
import torch.nn.functional as F

from harken.core.devices import integers
from harken.core.packed import Packed
from harken.runtime.beams import Beam, Beams, Emission, hypothesis, log_add
from harken.runtime.scorers import Scorer
from harken.runtime.search import Hypothesis, check_not_nan, log_probabilities

_HOST = torch.device("cpu")


@dataclass(slots=True)
class _Prefix(Beam):
    """Its score is split by how the paths end. ``shorter`` numbers all tokens but the last."""

    in_blank: float
    in_token: float
    shorter: int


@torch.no_grad()
def search_prefixes(
    logits: Packed, size: int, blank: int, scorers: Sequence[Scorer], margin: float = math.inf
) -> list[list[Hypothesis]]:
    beams, lengths = Beams(scorers, logits, size, blank, margin), logits.layout.sizes
    # One more row lets the last item be read where it has ended.
    scores = F.pad(log_probabilities(logits.values), (0, 0, 0, 1)).cpu()
    check_not_nan(scores[:, 0].tolist())
    blanks = scores[:, blank].tolist()
    scores[:, blank] = -math.inf
    best_scores, best_tokens = scores.topk(beams.candidates(scores.shape[1]))
    best_tokens, width = F.pad(best_tokens, (1, 0), value=blank), best_scores.shape[1]
    offsets, results = logits.layout.offsets.tolist(), {}
    items = {
        item: [_Prefix(0, 0.0, 0.0, None, 0, True, 0.0, -math.inf, -1)]
        for item in range(len(lengths))
    }
    for frame in count():
        if not items:
            break
        present, rows = list(items.values()), integers([offsets[i] + frame for i in items], _HOST)
        candidates, latest = best_tokens[rows, None].expand(-1, size, -1), beams.tokens(present)
        gains = beams.gains(present, candidates)
        # Only a blank can come between a token and its repetition.
        after_blank, after_any = (
            beams.grid(
                [[getattr(b, name) for b in own] for own in present], -math.inf, torch.float64
            )
            for name in ("in_blank", "score")
        )
        bonuses = beams.grid([[b.bonus for b in own] for own in present], 0, torch.float64)
        repeats = candidates[..., 1:] == latest[..., None]
        paths = torch.where(repeats, after_blank[..., None], after_any[..., None])
        paths += best_scores[rows, None]
        bonuses = bonuses[..., None] + gains[..., 1:]
        ranks = (beams.fusion.model_weight * paths + bonuses).flatten(1)
        # Up to one for each beam may be a prefix that is there already.
        places = ranks.topk(min(2 * size, size * width)).indices
        chosen = [x.flatten(1).gather(1, places).tolist() for x in (paths, bonuses)]
        chosen += [
            x[rows].gather(1, places % max(width, 1)).tolist()
            for x in (best_tokens[:, 1:], best_scores)
        ]
        parents, again = (places // max(width, 1)).tolist(), scores[rows[:, None], latest].tolist()
        kept = []
        for place, (item, own) in enumerate(list(items.items())):
            if frame == lengths[item]:
                ends = zip(own, gains[place, :, 0].tolist(), strict=False)
                ended = [hypothesis(b.last, beams.rank(b) + end) for b, end in ends]
                results[item] = sorted(ended, key=lambda found: -found.score)
                del items[item]
                continue
            new = _stayed(own, frame, blanks[offsets[item] + frame], again[place])
            for parent, path, bonus, token, score in zip(
                parents[place], *(x[place] for x in chosen), strict=True
            ):
                if path + bonus > -math.inf:
                    old = own[parent]
                    if (number := beams.number(old.prefix, token)) not in new:
                        last = Emission(old.last, token, frame, frame + 1, score)
                        new[number] = _Prefix(
                            number, path, bonus, last, parent, True, -math.inf, path, old.prefix
                        )
            items[item] = beams.best(new.values())
            kept.append(place)
        beams.select(list(items.values()), kept if len(kept) < len(present) else None)
    return [results[item] for item in range(len(lengths))]


def _stayed(old: list[_Prefix], frame: int, blank: float, again: list[float]) -> dict[int, _Prefix]:
    """The same prefixes one frame later. ``again`` is this frame's score of their last tokens."""
    by_number, new = {b.prefix: b for b in old}, {}
    for place, (b, score) in enumerate(zip(old, again, strict=False)):
        in_blank, in_token, last = b.score + blank, b.in_token + score, b.last
        if last is not None:
            staying = log_add(in_blank, in_token)
            if in_token > in_blank:
                last = last._replace(stop=frame + 1, score=max(last.score, score))
            if (shorter := by_number.get(b.shorter)) is not None:
                repeated = shorter.last is not None and shorter.last.token == last.token
                entering = (shorter.in_blank if repeated else shorter.score) + score
                in_token = log_add(in_token, entering)
                if entering > staying:
                    last = Emission(shorter.last, last.token, frame, frame + 1, score)
        total = log_add(in_blank, in_token)
        new[b.prefix] = _Prefix(
            b.prefix, total, b.bonus, last, place, False, in_blank, in_token, b.shorter
        )
    return new


def follow_best_path(logits: Packed, blank: int) -> list[Hypothesis]:
    """Greedy search, with the tokens' spans and confidences."""
    scores, tokens = (logits.with_values(x.cpu()) for x in log_probabilities(logits.values).max(1))
    results = []
    for own, path in zip(scores.unbind(), tokens.unbind(), strict=True):
        last, stop, listed = None, 0, own.tolist()
        check_not_nan(listed)
        for token, run in groupby(path.tolist()):
            start, stop = stop, stop + len(list(run))
            if token != blank:
                last = Emission(last, token, start, stop, max(listed[start:stop]))
        results.append(hypothesis(last, sum(listed)))
    return results
