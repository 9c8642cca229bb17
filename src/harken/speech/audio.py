"""Read sound as blocks of mono samples, so that no recording is ever held whole."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import torch
from torch import Tensor

from harken.core.checks import check_counts, describe
from harken.core.extras import require

# A path, a binary file, or samples with their rate.
Audio = str | os.PathLike[str] | IO[bytes] | tuple[Any, int]

_MAX_CHANNELS = 64
_RATES = range(1000, 768_001)


class AudioError(ValueError):
    """A recording cannot be read. The message names it and the cause."""


def read_audio(audio: Audio, sample_rate: int = 16_000) -> Tensor:
    """Decode, mix and resample a whole recording, to float32 ``[time]``.

    Args:
        audio: A local file, a binary file object, or ``(samples, rate)``. Samples are a tensor or
            an array, ``[time]`` or with channels on the shorter of two axes.
        sample_rate: The rate of the result.

    >>> read_audio((torch.ones(2, 800), 16_000)).shape
    torch.Size([800])
    """
    check_counts(sample_rate=sample_rate)
    return torch.cat([torch.zeros(0), *read_blocks(audio, sample_rate)])


def read_blocks(audio: Audio, sample_rate: int) -> Iterator[Tensor]:
    """As `read_audio`, about a second at a time."""
    with opened(audio, sample_rate) as pieces:
        held: list[Tensor] = []
        for piece in pieces:
            if held and (
                len(piece) != len(held[0]) or sum(p.shape[1] for p in held) >= sample_rate
            ):
                yield _mix(torch.cat(held, dim=1), audio)
                held.clear()
            held.append(piece)
        if held:
            yield _mix(torch.cat(held, dim=1), audio)


def name_of(audio: Audio) -> str:
    name = audio if isinstance(audio, str | os.PathLike) else getattr(audio, "name", "the audio")
    return os.fspath(name) if isinstance(name, os.PathLike) else str(name)


@contextmanager
def opened(audio: Audio, sample_rate: int) -> Iterator[Iterable[Tensor]]:
    """Check that there is sound to read, and give it lazily as ``[channels, time]`` pieces."""
    if isinstance(audio, tuple) and len(audio) == 2:
        samples, rate = _channels_first(audio[0]), audio[1]
        check_counts(sample_rate=rate)
        _check_rate(rate := int(rate), audio)
        pieces = samples.split(rate, dim=1) if samples.numel() else ()
        same = rate == sample_rate
        yield (
            pieces
            if same
            else _resampled((_frame(_mix(p, audio), rate) for p in pieces), sample_rate)
        )
        return
    if not isinstance(audio, str | os.PathLike) and not hasattr(audio, "read"):
        raise TypeError(
            f"audio must be a path, a binary file or (samples, rate), got {describe(audio)}"
        )
    av = require("av", "speech")
    with ExitStack() as stack:
        try:
            # Opened here, a name is never taken for a URL, and a playlist reaches nothing else.
            is_path = isinstance(audio, str | os.PathLike)
            file = stack.enter_context(open(audio, "rb")) if is_path else audio  # type: ignore[arg-type]
            options = {"protocol_whitelist": "none"}
            container = stack.enter_context(av.open(file, "r", container_options=options))
        except (av.FFmpegError, OSError) as error:
            cause = error.strerror if is_path and not os.path.isfile(name_of(audio)) else None
            raise AudioError(f"{name_of(audio)}: {cause or 'it is empty, or not audio'}") from None
        if not container.streams.audio:
            raise AudioError(f"{name_of(audio)}: it has no sound track")
        yield _resampled(_decoded(container, audio), sample_rate)


def _decoded(container: Any, audio: Audio) -> Iterator[Any]:
    """A damaged or cut-off file gives the frames that it has."""
    av, damage, heard = require("av", "speech"), None, False
    try:
        for packet in container.demux(
            container.streams.best("audio") or container.streams.audio[0]
        ):
            try:
                for frame in packet.decode():
                    _check_rate(frame.sample_rate, audio)
                    heard = True
                    yield frame
            except av.FFmpegError as error:
                damage = error
    except (av.InvalidDataError, av.EOFError) as error:
        damage = error
    except (av.FFmpegError, OSError) as error:
        damage, heard = error, False
    if damage is not None and not heard:
        raise AudioError(f"{name_of(audio)}: its sound cannot be decoded ({damage.strerror})")


def _resampled(frames: Iterable[Any], sample_rate: int) -> Iterator[Tensor]:
    def converted(frame: Any) -> Iterator[Tensor]:
        for result in resampler.resample(frame) if resampler else ():
            yield torch.from_numpy(result.to_ndarray()).view(result.samples, -1).T

    av, form = require("av", "speech"), None
    resampler: Any = None
    for frame in frames:
        # Files that were joined end to end change their form on the way.
        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
            yield from converted(None)
            resampler = av.AudioResampler("flt", frame.layout, int(sample_rate))
        frame.pts = None
        yield from converted(frame)
    yield from converted(None)


def _frame(samples: Tensor, rate: int) -> Any:
    frame = require("av", "speech").AudioFrame.from_ndarray(samples[None].numpy(), "flt", "mono")
    frame.sample_rate = rate
    return frame


def _mix(channels: Tensor, audio: Audio) -> Tensor:
    """The mean of the channels or, where they cancel, the loudest one."""
    if not channels.isfinite().all():
        raise AudioError(f"{name_of(audio)}: some samples are NaN or infinite")
    mean, energies = channels.mean(0), channels.square().sum(1)
    cancels = mean.square().sum() * len(channels) < 0.25 * energies.mean()
    return channels[energies.argmax()].contiguous() if cancels else mean


def _channels_first(samples: Any) -> Tensor:
    x = samples.detach().cpu() if isinstance(samples, Tensor) else torch.tensor(samples.copy())
    if x.dim() == 2 and x.shape[0] > x.shape[1] > 0:
        x = x.T
    if x.dim() not in (1, 2) or (x.dim() == 2 and len(x) > _MAX_CHANNELS and x.numel()):
        raise ValueError(f"samples must be [time], or that and channels, got {describe(x)}")
    if x.dtype in (torch.int16, torch.int32):
        x = x / -torch.iinfo(x.dtype).min
    elif not x.is_floating_point():
        raise TypeError(f"samples must be floats, int16 or int32, got {describe(x)}")
    return torch.atleast_2d(x.float())


def _check_rate(rate: int, audio: Audio) -> None:
    if rate not in _RATES:
        raise AudioError(f"{name_of(audio)}: the rate must be 1,000 to 768,000 Hz, got {rate}")
