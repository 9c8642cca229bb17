"""Cut a recording at its pauses, into pieces that a model can take."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.speech.audio import Block

_PAUSE_SECONDS = 0.3


class Segment(NamedTuple):
    """Samples that begin at ``offset`` in their recording.

    ``start`` and ``stop``, in the recording too, bound the part that is this segment's own. The
    rest is context, which its neighbours own.
    """

    samples: Tensor
    offset: int
    start: int
    stop: int
    # Where pauses are cut out: each later stretch's place in ``samples``, and in the recording.
    joins: tuple[tuple[int, int], ...] = ()


def joined(parts: Iterable[Segment], longest: int) -> Iterator[Segment]:
    """Join segments without context while they fit, for a model that always hears ``longest``."""
    held: list[Segment] = []

    def join() -> Segment:
        places = accumulate(len(part.samples) for part in held)
        joins = tuple((place, part.offset) for place, part in zip(places, held[1:], strict=False))
        samples, offset = torch.cat([part.samples for part in held]), held[0].offset
        return Segment(samples, offset, offset, offset + len(samples), joins)

    for part in parts:
        if held and sum(len(other.samples) for other in held) + len(part.samples) > longest:
            yield join()
            held = []
        held.append(part)
    if held:
        yield join()


def segments(
    blocks: Iterable[Block], *, sample_rate: int, longest: int, context: int, step: int
) -> Iterator[Segment]:
    """Own at most ``longest`` samples each, in multiples of ``step``. A gap ends a segment."""
    held, offset, start = torch.zeros(0, dtype=torch.float32, device="cpu"), 0, 0
    for block in blocks:
        if block.offset != offset + len(held):
            if len(held):
                yield Segment(held, offset, start, offset + len(held))
            held, offset, start = held[:0], block.offset, block.offset
        held = torch.cat([held, block.samples])
        while offset + len(held) > start + longest + context:
            first = start + longest // 2 // step * step
            searched = held[first - offset : start + longest - offset]
            stop = first + quietest(searched, sample_rate) // step * step
            yield Segment(held[: stop + context - offset], offset, start, stop)
            kept = max(stop - context, offset)
            held, offset, start = held[kept - offset :], kept, stop
    if len(held):
        yield Segment(held, offset, start, offset + len(held))


def quietest(samples: Tensor, sample_rate: int) -> int:
    """The middle of the quietest pause; of equally quiet ones, the last."""
    hop, count = sample_rate // 100, round(_PAUSE_SECONDS * 100)
    energies = F.avg_pool1d(frame_energies(samples, hop)[None], count, 1)[0]
    return (len(energies) - 1 - int(energies.flip(0).argmin()) + count // 2) * hop


def frame_energies(samples: Tensor, size: int) -> Tensor:
    frames = samples[: len(samples) // size * size].view(-1, size)
    return (frames - frames.mean(1, keepdim=True)).square().mean(1)
