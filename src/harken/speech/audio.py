"""Read sound as blocks of mono samples, so that no recording is ever held whole."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harken.core.checks import check_counts, describe
from harken.core.extras import require
from harken.speech.containers import MAX_CHANNELS, Audio, AudioError, check_rate, decoding, name_of


class Block(NamedTuple):
    """Mono samples that begin at ``offset`` on their recording's clock."""

    offset: int
    samples: Tensor


class Selection(NamedTuple):
    """Which sound of a recording to take. Both count from 0."""

    track: int | None = None
    channel: int | None = None


ALL = Selection()


def read_audio(
    audio: Audio, sample_rate: int = 16_000, *, track: int | None = None, channel: int | None = None
) -> Tensor:
    """Decode, mix and resample a whole recording, to float32 ``[time]``. Its gaps are left out.

    Args:
        audio: A local file, a binary file object, or ``(samples, rate)``. Samples are a tensor or
            an array, ``[time]`` or with channels on the shorter of two axes.
        sample_rate: The rate of the result.
        track: One of the file's sound tracks, counted from 0; by default its main one.
        channel: Take this channel alone, counted from 0.

    >>> read_audio((torch.ones(2, 800), 16_000)).shape
    torch.Size([800])
    """
    check_counts(sample_rate=sample_rate)
    blocks = read_blocks(audio, sample_rate, Selection(track, channel))
    none = torch.zeros(0, dtype=torch.float32, device="cpu")
    return torch.cat([none, *(block.samples for block in blocks)])


def read_blocks(
    audio: Audio, sample_rate: int, selection: Selection = ALL, *, live: bool = False
) -> Iterator[Block]:
    """As `read_audio`, about a second at a time or, if ``live``, as soon as there is sound."""
    with opened(audio, sample_rate, selection, live=live) as pieces:
        held: list[Tensor] = []
        offset = 0

        def block() -> Block:
            samples = _mix(torch.cat(held, dim=1), audio, selection.channel)
            held.clear()
            return Block(offset - len(samples), samples)

        for piece in pieces:
            if held and (isinstance(piece, int) or len(piece) != len(held[0])):
                yield block()
            if isinstance(piece, int):
                offset += piece
                continue
            held.append(piece)
            offset += piece.shape[1]
            if live or sum(p.shape[1] for p in held) >= sample_rate:
                yield block()
        if held:
            yield block()


@contextmanager
def opened(
    audio: Audio, sample_rate: int, selection: Selection = ALL, *, live: bool = False
) -> Iterator[Iterable[Tensor | int]]:
    """Check that there is sound to read, and give it lazily.

    It comes as ``[channels, time]`` pieces, and as the number of samples that a gap lacks.
    """
    check_counts(track=selection.track or 0, channel=selection.channel or 0, minimum=0)
    if isinstance(audio, tuple) and len(audio) == 2:
        samples, rate = _channels_first(audio[0]), audio[1]
        check_counts(sample_rate=rate)
        check_rate(rate := int(rate), audio)
        if selection.track:
            raise AudioError(
                f"samples have one sound track, so there is no track {selection.track}"
            )
        pieces = samples.split(rate, dim=1) if samples.numel() else ()
        framed = (_frame(p, rate) for p in pieces)
        yield pieces if rate == sample_rate else _resampled(framed, sample_rate, audio)
        return
    if not isinstance(audio, str | os.PathLike) and not hasattr(audio, "read"):
        raise TypeError(
            f"audio must be a path, a binary file or (samples, rate), got {describe(audio)}"
        )
    with decoding(audio, selection.track, live) as frames:
        yield _resampled(frames, sample_rate, audio)


def _resampled(frames: Iterable[Any], sample_rate: int, audio: Audio) -> Iterator[Tensor | int]:
    def converted(frame: Any) -> Iterator[Tensor]:
        try:
            results = resampler.resample(frame) if resampler else ()
        except av.FFmpegError as error:
            raise AudioError(
                f"{name_of(audio)}: its sound cannot be resampled ({error.strerror})"
            ) from None
        for result in results:
            yield torch.from_numpy(result.to_ndarray()).view(result.samples, -1).T

    av, form = require("av", "speech"), None
    resampler: Any = None
    for frame in frames:
        if isinstance(frame, float):
            yield from converted(None)
            yield round(frame * sample_rate)
            form = resampler = None
            continue
        # Files that were joined end to end change their form on the way.
        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
            yield from converted(None)
            resampler = av.AudioResampler("flt", frame.layout, int(sample_rate))
        frame.pts = None
        yield from converted(frame)
    yield from converted(None)


def _frame(channels: Tensor, rate: int) -> Any:
    interleaved, layout = (
        channels.T.reshape(1, -1).contiguous().numpy(),
        f"{len(channels)} channels",
    )
    frame = require("av", "speech").AudioFrame.from_ndarray(interleaved, "flt", layout)
    frame.sample_rate = rate
    return frame


def _mix(channels: Tensor, audio: Audio, channel: int | None) -> Tensor:
    """The chosen channel, or the mean of all or, where they cancel, the loudest one."""
    if channel is not None:
        if channel >= len(channels):
            raise AudioError(
                f"{name_of(audio)}: its channels are 0 to {len(channels) - 1}, got {channel}"
            )
        channels = channels[channel, None]
    # A sum is much faster to test, and is finite unless a sample is not or it overflows.
    if not (channels.sum().isfinite() or channels.isfinite().all()):
        raise AudioError(f"{name_of(audio)}: some samples are NaN or infinite")
    if len(channels) == 1:
        return channels[0].contiguous()
    mean, energies = channels.mean(0), channels.square().sum(1)
    cancels = mean.square().sum() * len(channels) < 0.25 * energies.mean()
    return channels[energies.argmax()].contiguous() if cancels else mean


def _channels_first(samples: Any) -> Tensor:
    x = samples.detach().cpu() if isinstance(samples, Tensor) else torch.tensor(samples.copy())
    if x.dim() == 2 and x.shape[0] > x.shape[1] > 0:
        x = x.T
    if x.dim() not in (1, 2) or (x.dim() == 2 and len(x) > MAX_CHANNELS and x.numel()):
        raise ValueError(f"samples must be [time], or that and channels, got {describe(x)}")
    if x.dtype in (torch.int16, torch.int32):
        x = x / -torch.iinfo(x.dtype).min
    elif not x.is_floating_point():
        raise TypeError(f"samples must be floats, int16 or int32, got {describe(x)}")
    return torch.atleast_2d(x.float())
