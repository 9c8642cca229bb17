"""Fit word times to the sound. Attention runs on through pauses, and CTC marks a word briefly."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from harken.speech.segments import Segment, frame_energies
from harken.speech.transcripts import Word

_FRAMES_PER_SECOND = 50
# In frames: a gap longer than any within a word, and the most that an edge moves outward.
_PAUSE, _REACH = 10, 15


def fitted(words: Sequence[Word], segment: Segment, sample_rate: int) -> list[Word]:
    """Take the pauses out of each word, then give it the adjoining sound that no other has."""
    size = sample_rate // _FRAMES_PER_SECOND
    energies = frame_energies(segment.samples, size)
    if not words or not len(energies):
        return list(words)

    def frame(time: float) -> int:
        return min(round((time * sample_rate - segment.offset) / size), len(energies))

    def time(frame: int) -> float:
        return round((segment.offset + frame * size) / sample_rate, 3)

    sounding = (energies >= energies.max() * 1e-7).nonzero()[:, 0]
    noise, levels = float(energies.quantile(0.1)), energies.tolist()
    frames = sounding.tolist()
    spans = (_on_sound(frames, frame(word.start), frame(word.end)) for word in words)
    cores = [_core(energies, *span, noise) for span in spans]
    nexts = [start for start, _, _ in cores[1:]] + [len(levels)]
    result, taken = [], 0
    for word, (start, stop, quiet), following in zip(words, cores, nexts, strict=True):
        earliest, latest = max(start - _REACH, taken), min(stop + _REACH, following)
        while start > earliest and levels[start - 1] > quiet:
            start -= 1
        while stop < latest and levels[stop] > quiet:
            stop += 1
        start = max(start, taken)
        result.append(replace(word, start=time(start), end=time(taken := max(stop, start))))
    return result


def _on_sound(sounding: list[int], start: int, stop: int) -> tuple[int, int]:
    """Move a word that lies in digital silence to a frame with sound, if one is near."""
    place = bisect_left(sounding, start)
    nearest = min(
        sounding[max(place - 1, 0) : place + 1], key=lambda n: abs(n - (start + stop) / 2)
    )
    silent = place == len(sounding) or sounding[place] >= max(stop, start + 1)
    return (
        (nearest, nearest + 1)
        if silent and start - _REACH <= nearest < stop + _REACH
        else (start, stop)
    )


def _core(energies: Tensor, start: int, stop: int, noise: float) -> tuple[int, int, float]:
    """The weightiest stretch without a pause, and the energy that is quiet beside it."""
    peak = float(energies[start:stop].max()) if stop > start else 0.0
    if not peak:
        return start, stop, torch.inf
    quiet = max(3 * noise, peak / 1000)
    loud = ((energies[start:stop] > min(quiet, peak / 4)).nonzero()[:, 0] + start).tolist()
    stretches = [[loud[0], loud[0] + 1]]
    for before, frame in pairwise(loud):
        if frame - before > _PAUSE:
            stretches.append([frame, frame])
        stretches[-1][1] = frame + 1
    start, stop = max(stretches, key=lambda span: float(energies[slice(*span)].sqrt().sum()))
    return start, stop, quiet


def on_recordings_clock(words: Sequence[Word], segment: Segment, sample_rate: int) -> list[Word]:
    """Put back the pauses that were cut out. A word stays within the stretch of its middle."""
    if not segment.joins:
        return list(words)
    places, offsets = zip((0, segment.offset), *segment.joins, strict=True)
    places, result = (*places, len(segment.samples)), []
    for word in words:
        edges = [time * sample_rate - segment.offset for time in (word.start, word.end)]
        n = bisect_right(places, sum(edges) / 2, 1, len(offsets)) - 1
        start, end = (min(max(edge, places[n]), places[n + 1]) - places[n] for edge in edges)
        start, end = (round((offsets[n] + edge) / sample_rate, 3) for edge in (start, end))
        result.append(replace(word, start=start, end=end))
    return result
