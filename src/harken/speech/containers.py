"""Decode a file's sound with PyAV, on the file's own clock."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, pairwise
from typing import IO, Any

from harken.core.extras import require

# A path, a binary file, or samples with their rate.
Audio = str | os.PathLike[str] | IO[bytes] | tuple[Any, int]

MAX_CHANNELS = 64
_RATES = range(1000, 768_001)
# Timestamps stray by less than this many seconds.
_JITTER = 0.1
# So many packets are more than the damage at a cut, and about half a second.
_MOST_LOST_PACKETS = 16
_LIVE = {"probesize": "32", "analyzeduration": "1", "max_probe_packets": "1"}


class AudioError(ValueError):
    """A recording cannot be read. The message names it and the cause."""


def name_of(audio: Audio) -> str:
    name = audio if isinstance(audio, str | os.PathLike) else getattr(audio, "name", "the audio")
    return os.fspath(name) if isinstance(name, os.PathLike) else str(name)


def check_rate(rate: int, audio: Audio) -> None:
    if rate not in _RATES:
        raise AudioError(f"{name_of(audio)}: the rate must be 1,000 to 768,000 Hz, got {rate}")


@contextmanager
def decoding(audio: Any, track: int | None, live: bool) -> Iterator[Iterator[Any]]:
    """Give PyAV's frames, and between them the seconds that the file's clock skips."""
    av, is_path = require("av", "speech"), isinstance(audio, str | os.PathLike)
    with ExitStack() as stack:
        try:
            # Opened here, a name is never taken for a URL, and a playlist reaches nothing else.
            file = stack.enter_context(open(audio, "rb")) if is_path else audio
            file, head = _readable(file, stack, live)
            options = {"protocol_whitelist": "none"} | (_LIVE if live else {})
            options |= {"max_size": "2048"} if live and head.startswith(b"RIFF") else {}
            size = 2048 if live else 32_768
            container = stack.enter_context(
                av.open(file, "r", container_options=options, buffer_size=size)
            )
        except (av.FFmpegError, OSError) as error:
            cause = error.strerror if is_path and not os.path.isfile(name_of(audio)) else None
            raise AudioError(f"{name_of(audio)}: {cause or 'it is empty, or not audio'}") from None
        tracks = container.streams.audio
        if not tracks:
            raise AudioError(f"{name_of(audio)}: it has no sound track")
        if (track or 0) >= len(tracks):
            raise AudioError(
                f"{name_of(audio)}: its sound tracks are 0 to {len(tracks) - 1}, got {track}"
            )
        stream = (container.streams.best("audio") or tracks[0]) if track is None else tracks[track]
        if head.startswith(b"RIFX"):  # FFmpeg would read its samples as little-endian.
            raise AudioError(f"{name_of(audio)}: it is a big-endian WAV. Save it as a usual one")
        start = (container.start_time or 0) / av.time_base
        yield _with_gaps(_frames(container, stream, audio), start)


def _readable(file: Any, stack: ExitStack, live: bool = False) -> tuple[Any, bytes]:
    """The file and its first bytes. An MP4's index may come last, so from a pipe it is copied."""
    if getattr(file, "seekable", bool)():
        head = file.read(12)
        file.seek(-len(head), os.SEEK_CUR)
        return file, head
    head = file.peek(12) if hasattr(file, "peek") else b""
    if live or (len(head) >= 8 and head[4:8] != b"ftyp"):
        return file, head
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return _readable(copy, stack)


def _frames(container: Any, stream: Any, audio: Audio) -> Iterator[Any]:
    """A cut-off file gives the frames that it has. One that loses more is refused."""
    av, damage, lost, seconds = require("av", "speech"), None, 0, 0.0
    try:
        for packet in container.demux(stream):
            try:
                frames = packet.decode()
            except av.FFmpegError as error:
                frames, damage, lost = [], error, lost + 1
                if lost > _MOST_LOST_PACKETS:
                    break
            for frame in frames:
                check_rate(frame.sample_rate, audio)
                if frame.layout.nb_channels > MAX_CHANNELS:
                    raise AudioError(f"{name_of(audio)}: it has more than {MAX_CHANNELS} channels")
                seconds += frame.samples / frame.sample_rate
                yield frame
    except (av.InvalidDataError, av.EOFError) as error:
        damage = error
    except (av.FFmpegError, OSError) as error:
        damage, lost = error, _MOST_LOST_PACKETS + 1
    if damage is not None and (lost > _MOST_LOST_PACKETS or not seconds):
        raise AudioError(
            f"{name_of(audio)}: its sound cannot be decoded after {seconds:.1f} s "
            f"({damage.strerror})"
        )


def _with_gaps(frames: Iterable[Any], start: float) -> Iterator[Any]:
    """A jump of the clock counts if the next frame agrees. A jump back, at a join, is no gap."""
    expected = start
    frame: Any
    for (frame, time), (_, following) in pairwise(
        chain(((f, f.time) for f in frames), [(None, None)])
    ):
        duration = frame.samples / frame.sample_rate
        if time is not None and following is not None:
            jump = time - expected
            if abs(jump) > _JITTER and abs(following - time - duration) < _JITTER:
                expected += jump
                if jump > 0:
                    yield float(jump)
        yield frame
        expected += duration
