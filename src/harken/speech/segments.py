"""Cut a recording at its pauses, into pieces that a model can take."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_PAUSE_SECONDS = 0.3
# Below the noise of any microphone, and near the last bit of 16.
_SILENT_RMS = 5e-5
# In tenths of a second: longer than a word holds one sound.
_STEADY_FRAMES = 10


class Segment(NamedTuple):
    """Samples that begin at ``offset`` in their recording.

    ``start`` and ``stop``, in the recording too, bound the part that is this segment's own. The
    rest is context, which its neighbours own.
    """

    samples: Tensor
    offset: int
    start: int
    stop: int


def segments(
    blocks: Iterable[Tensor], *, sample_rate: int, longest: int, context: int, step: int
) -> Iterator[Segment]:
    """Own at most ``longest`` samples each, and cut on multiples of ``step``."""
    held, offset, start = torch.zeros(0), 0, 0
    for block in blocks:
        held = torch.cat([held, block])
        while offset + len(held) > start + longest + context:
            first = start + longest // 2 // step * step
            searched = held[first - offset : start + longest - offset]
            stop = first + quietest(searched, sample_rate) // step * step
            yield Segment(held[: stop + context - offset], offset, start, stop)
            kept = max(stop - context, 0)
            held, offset, start = held[kept - offset :], kept, stop
    yield Segment(held, offset, start, offset + len(held))


def quietest(samples: Tensor, sample_rate: int) -> int:
    """The middle of the quietest pause; of equally quiet ones, the last."""
    hop, count = sample_rate // 100, round(_PAUSE_SECONDS * 100)
    energies = F.avg_pool1d(frame_energies(samples, hop)[None], count, 1)[0]
    return (len(energies) - 1 - int(energies.flip(0).argmin()) + count // 2) * hop


def is_silent(samples: Tensor, sample_rate: int) -> bool:
    """Whether it is too short or too faint for a word, or as steady as hiss and hum are."""
    size = sample_rate // 10
    audible = frame_energies(samples, size) >= _SILENT_RMS**2
    if audible.sum() < _STEADY_FRAMES:
        return not audible.any()
    frames = samples[: len(audible) * size].view(-1, size)[audible]
    power = torch.fft.rfft(frames * torch.hann_window(size, device=frames.device)).abs().square()
    # The bins are 10 Hz apart. Rumble lies lower, and wavers too much to tell anything.
    bands = torch.stack([power[:, 30:100].sum(1), power[:, 100:400].sum(1)])
    bands = bands + size**2 * _SILENT_RMS**2 / 10
    return bool((bands.amax(1) < 3 * bands.quantile(0.25, dim=1)).all())


def frame_energies(samples: Tensor, size: int) -> Tensor:
    frames = samples[: len(samples) // size * size].view(-1, size)
    return (frames - frames.mean(1, keepdim=True)).square().mean(1)
