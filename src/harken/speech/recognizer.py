"""From recordings to transcripts, in batches of bounded size."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harken.core.checks import check_counts
from harken.runtime.modes import eval_view
from harken.speech.audio import Audio, AudioError, opened, read_blocks
from harken.speech.segments import Segment, is_silent, segments
from harken.speech.transcripts import Transcript, Word


@dataclass
class Job:
    """A recording on its way to a transcript."""

    language: str | None
    words: list[Word] = field(default_factory=list)
    duration: float = 0.0
    error: AudioError | None = None

    def result(self) -> Transcript | AudioError:
        return self.error or Transcript(tuple(self.words), self.duration, self.language)


class Limits(NamedTuple):
    """How a model takes its sound, in samples.

    Attributes:
        longest, context, step: As for `segments`.
        budget: The samples of one batch.
        least: What even the shortest segment costs of that.
    """

    longest: int
    context: int
    step: int
    budget: int
    least: int


class Recognizer(nn.Module):
    """A model with `transcribe`. It is an ordinary module too, on samples at ``sample_rate``.

    Attributes:
        tokenizer: A ``tokenizers.Tokenizer``.
    """

    sample_rate: int
    tokenizer: Any

    def transcribe(
        self,
        recordings: Audio | Iterable[Audio],
        *,
        sample_rate: int | None = None,
        language: str | None = None,
        beams: int = 1,
        batch_seconds: float | None = None,
    ) -> list[Transcript]:
        """Return a transcript for each recording, in order. Each gives the same alone or batched.

        Args:
            recordings: What `read_audio` takes, one or many. An unreadable path is refused
                before any work.
            sample_rate: The rate of tensors and arrays that come without one.
            language: Whisper's code for it, such as ``"de"``; by default it is detected.
            beams: Hypotheses in the search. One is greedy search.
            batch_seconds: The sound in one batch, which bounds the memory.
        """
        inputs = _as_list(recordings, sample_rate)
        for audio in inputs:
            if isinstance(audio, tuple) or (
                isinstance(audio, str | os.PathLike) and not _is_pipe(audio)
            ):
                with opened(audio, self.sample_rate):
                    pass
        results = []
        for result in self.transcribe_each(
            inputs, language=language, beams=beams, batch_seconds=batch_seconds
        ):
            if isinstance(result, AudioError):
                raise result
            results.append(result)
        return results

    def transcribe_each(
        self,
        recordings: Audio | Iterable[Audio],
        *,
        language: str | None = None,
        beams: int = 1,
        batch_seconds: float | None = None,
        progress: Callable[[float], object] | None = None,
    ) -> Iterator[Transcript | AudioError]:
        """As `transcribe`, but give each result when it is ready, and an error in its file's place.

        ``progress`` is told the seconds of sound in each batch that is done.
        """
        check_counts(beams=beams)
        self.check_options(language, beams)
        if batch_seconds is not None and not batch_seconds > 0:
            raise ValueError(f"batch_seconds must be positive, got {batch_seconds}")
        rate, limits = self.sample_rate, self.limits(beams)
        budget = limits.budget if batch_seconds is None else batch_seconds * rate
        jobs: deque[Job] = deque()
        waiting: list[tuple[Job, Segment]] = []

        def run() -> None:
            for batch in _batches(waiting, budget, limits.least):
                with torch.no_grad():
                    heard = eval_view(self).recognize(batch, beams)
                for (job, _), words in zip(batch, heard, strict=True):
                    job.words += words
                if progress is not None:
                    progress(sum(segment.stop - segment.start for _, segment in batch) / rate)
            waiting.clear()

        for audio in _each(recordings):
            jobs.append(job := Job(language))
            for segment in _segments_of(audio, job, rate, limits):
                if len(segment.samples) + sum(len(other.samples) for _, other in waiting) > budget:
                    run()
                    while jobs[0] is not job:
                        yield jobs.popleft().result()
                waiting.append((job, segment))
        run()
        yield from (job.result() for job in jobs)

    def limits(self, beams: int) -> Limits:
        raise NotImplementedError

    def check_options(self, language: str | None, beams: int) -> None:
        raise NotImplementedError

    def recognize(self, batch: Sequence[tuple[Job, Segment]], beams: int) -> list[list[Word]]:
        """Each segment's own words, timed within its recording."""
        raise NotImplementedError

    def _to_weights(self, x: Tensor, *, cast: bool) -> Tensor:
        weight = next(self.parameters())
        return x.to(weight.device, weight.dtype if cast else x.dtype)


def _batches(
    waiting: list[tuple[Job, Segment]], budget: float, least: int
) -> Iterator[list[tuple[Job, Segment]]]:
    """Like lengths go together, so that their searches end together.

    Only the first segments move, which keeps each recording's in order.
    """
    batch: list[tuple[Job, Segment]] = []
    spent = 0
    for entry in sorted(waiting, key=lambda entry: 0 if entry[1].start else -entry[1].stop):
        size = max(len(entry[1].samples), least)
        if batch and spent + size > budget:
            yield batch
            batch, spent = [], 0
        batch.append(entry)
        spent += size
    if batch:
        yield batch


def _segments_of(audio: Audio, job: Job, rate: int, limits: Limits) -> Iterator[Segment]:
    longest, context, step, *_ = limits
    blocks = read_blocks(audio, rate)
    try:
        for segment in segments(
            blocks, sample_rate=rate, longest=longest, context=context, step=step
        ):
            job.duration = segment.stop / rate
            if not is_silent(segment.samples, rate):
                yield segment
    except AudioError as error:
        job.error = error


def _is_pipe(path: Any) -> bool:
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _is_samples(audio: Any) -> bool:
    return hasattr(audio, "shape")


def _each(recordings: Any) -> Iterable[Any]:
    one = (
        isinstance(recordings, str | bytes | os.PathLike)
        or hasattr(recordings, "read")
        or _is_samples(recordings)
        or (
            isinstance(recordings, tuple)
            and len(recordings) == 2
            and isinstance(recordings[1], Real)
        )
    )
    return [recordings] if one else recordings


def _as_list(recordings: Any, sample_rate: int | None) -> list[Any]:
    inputs = list(_each(recordings))
    if sample_rate is None and any(map(_is_samples, inputs)):
        raise TypeError("samples need their rate: pass sample_rate=, or (samples, rate)")
    return [(audio, sample_rate) if _is_samples(audio) else audio for audio in inputs]
