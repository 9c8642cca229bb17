"""Find speech with Silero's voice detector, and bring it to a usual level."""

import functools
import importlib.util
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from harken import ops
from harken.core.extras import require
from harken.core.packed import pack
from harken.ops.dispatch import no_autocast
from harken.speech.audio import Block, read_audio
from harken.speech.segments import Segment, frame_energies, segments

# The detector hears windows of 32 ms, each with some samples of the one before.
_RATE, _WINDOW, _BEFORE = 16_000, 512, 64
_THRESHOLD = 0.3
# In windows: what is kept on either side of speech, and half of the longest pause that stays.
_MARGIN, _HALF_PAUSE = 16, 24
# The root mean square of speech's loudest windows, and that of a last bit's noise.
_USUAL_LEVEL, _FAINTEST = 0.15, 1e-5
# From here up to full scale, speech stays as it is: models have been trained on such levels.
_LEAST_USUAL = 0.004


def speech(blocks: Iterable[Block], sample_rate: int) -> Iterator[Block]:
    """The parts of contiguous blocks that hold speech, with a margin."""
    size = round(sample_rate * _WINDOW / _RATE)
    for piece in segments(
        blocks, sample_rate=sample_rate, longest=1000 * size, context=64 * size, step=size
    ):
        samples = F.pad(piece.samples, (0, -len(piece.samples) % size))
        if not len(samples):
            continue
        # The detector misses faint speech, and takes no loud noise for speech.
        levels = _highest(frame_energies(samples, size).sqrt(), _MARGIN).clamp(min=_FAINTEST)
        raised = F.pad(piece.samples - piece.samples.mean(), (0, len(samples) - len(piece.samples)))
        raised *= _per_sample((_USUAL_LEVEL / levels).clamp(min=1), len(samples))
        heard = read_audio((raised, sample_rate), _RATE)
        heard = F.pad(heard, (0, len(samples) // size * _WINDOW - len(heard)))
        speaking = _highest((probabilities(heard) > _THRESHOLD).float(), _HALF_PAUSE)
        kept = -_highest(-speaking, _HALF_PAUSE - _MARGIN)
        stop = piece.offset
        for keep, windows in groupby(kept.tolist()):
            start, stop = max(stop, piece.start), stop + size * len(list(windows))
            if keep and start < min(stop, piece.stop):
                own = slice(start - piece.offset, min(stop, piece.stop) - piece.offset)
                yield Block(start, piece.samples[own])


def prepared(segment: Segment, sample_rate: int) -> Segment:
    """At a usual level, and without digital silence at its ends, which can leave a model mute."""
    samples = _levelled(segment.samples, sample_rate)
    sounding = (samples.abs() >= samples.abs().max() * 1e-4).nonzero()
    first, stop = int(sounding[0]), int(sounding[-1]) + 1
    return segment._replace(samples=samples[first:stop], offset=segment.offset + first)


def _levelled(samples: Tensor, sample_rate: int) -> Tensor:
    """Scale speech of an unusual level, and raise a speaker who is much fainter than another."""
    levels = frame_energies(samples, round(sample_rate * _WINDOW / _RATE)).sqrt()
    if not len(levels) or not (peak := float(levels.quantile(0.98))):
        return samples
    # Fill the pauses in, without blurring where a speaker begins.
    ends = F.pad(levels, (2 * _HALF_PAUSE + 1,) * 2, value=peak)
    filled = -_highest(-_highest(ends, _HALF_PAUSE), _HALF_PAUSE)
    fainter = peak / filled[2 * _HALF_PAUSE + 1 :][: len(levels)].clamp(min=_FAINTEST)
    # Up to 12 dB is a speaker's own range. From 18 dB on, all but 6 are made up.
    gains = torch.minimum((fainter / 4).square(), fainter / 2).clamp(min=1)
    gains = -_highest(-gains, 2)  # A rise must not catch the end of the louder word.
    overall = 1 if _LEAST_USUAL <= peak <= 1 else _USUAL_LEVEL / max(peak, _FAINTEST)
    offset = samples.mean() * (overall != 1)
    return (samples - offset) * _per_sample(gains * overall, len(samples))


@torch.no_grad()
def probabilities(samples: Tensor) -> Tensor:
    """The chance of speech in each whole window of 16 kHz samples."""
    weights, lstm = _detector()
    windows = F.pad(samples, (_BEFORE, 0)).unfold(0, _BEFORE + _WINDOW, _WINDOW)
    frames = F.pad(windows, (0, _BEFORE), "reflect").unfold(1, 256, 128)

    def project(x: Tensor, layer: str) -> Tensor:
        weight, bias = weights[f"{layer}.weight"].flatten(1), weights.get(f"{layer}.bias")
        return ops.linear(x.reshape(-1, weight.shape[1]), weight, bias).view(*x.shape[:2], -1)

    with no_autocast(samples.device):
        x = torch.hypot(*project(frames, "stft_conv").chunk(2, 2))
        for layer, stride in enumerate((1, 2, 2, 1), 1):
            x = project(F.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride), f"conv{layer}").relu()
        states, _ = ops.recur(pack([x[:, 0]]), lstm)
        return project(states.values.relu()[:, None], "final_conv").flatten().sigmoid()


@functools.cache
def _detector() -> tuple[dict[str, Tensor], nn.LSTM]:
    # Importing the package would set the number of threads to one.
    found = importlib.util.find_spec("silero_vad") or require("silero_vad", "speech").__spec__
    with torch.inference_mode(False):
        weights = load_file(Path(str(found.origin)).parent / "data/silero_vad_16k.safetensors")
        lstm = nn.LSTM(128, 128, batch_first=True, device="meta")
        cell = {name: weights[f"lstm_cell.{name[:-3]}"] for name in lstm.state_dict()}
        lstm.load_state_dict(cell, assign=True)
    return weights, lstm


def _highest(x: Tensor, reach: int) -> Tensor:
    return F.max_pool1d(x[None], 2 * reach + 1, 1, reach)[0]


def _per_sample(gains: Tensor, count: int) -> Tensor:
    return F.interpolate(gains[None, None], count, mode="linear")[0, 0]
