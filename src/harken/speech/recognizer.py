"""From recordings to transcripts, in batches of bounded size."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, get_args

import torch
from torch import Tensor, nn

from harken.core.checks import check_choice, check_counts
from harken.runtime.modes import eval_view
from harken.runtime.scorers import Scorer
from harken.speech.audio import Block, Selection, opened, read_blocks
from harken.speech.containers import Audio, AudioError
from harken.speech.known_text import known_words, timed
from harken.speech.phrases import PhraseScorer
from harken.speech.segments import Segment, joined, segments
from harken.speech.timing import on_recordings_clock
from harken.speech.transcripts import Transcript, Word
from harken.speech.voice import prepared, speech

Task = Literal["transcribe", "translate"]
# Shorter sound holds no word.
_SHORTEST_SECONDS = 0.1


class Options(TypedDict, total=False):
    """The keywords of `Recognizer.transcribe_each`."""

    phrases: Iterable[str] | PhraseScorer
    vad: bool | None
    language: str | None
    task: Task | None
    beams: int | None
    track: int | None
    channel: int | None
    batch_seconds: float | None
    progress: Callable[[float], object] | None


class Settings(NamedTuple):
    """How one call searches."""

    beams: int
    scorers: list[Scorer]
    language: str | None = None
    task: Task = "transcribe"


@dataclass
class Job:
    """A recording on its way to a transcript, with its first ``language`` and its latest."""

    language: str | None
    spoken: str | None = None
    words: list[Word] = field(default_factory=list)
    duration: float = 0.0
    error: AudioError | None = None

    def result(self, phrases: PhraseScorer | None) -> Transcript | AudioError:
        words = self.words if phrases is None else phrases.respell(self.words)
        return self.error or Transcript(tuple(words), self.duration, self.language)


class Limits(NamedTuple):
    """How a model takes its sound, in samples.

    Attributes:
        longest, context, step: As for `segments`.
        budget: The samples of one batch.
        least: What even the shortest segment costs of that.
        joins: Whether to join short stretches of speech into one segment.
    """

    longest: int
    context: int
    step: int
    budget: int
    least: int
    joins: bool = False


class Recognizer(nn.Module):
    """A model with `transcribe`. It is an ordinary module too, on samples at ``sample_rate``.

    Attributes:
        tokenizer: One of ``tokenizers``, which encodes and decodes.
        phrase_weight: That of the `PhraseScorer` for a call's ``phrases``.
        vad: Whether a call that does not say gives the model only the speech.
    """

    sample_rate: int
    tokenizer: Any
    phrase_weight = 1.0
    vad = True

    def transcribe(
        self,
        recordings: Audio | Iterable[Audio],
        *,
        sample_rate: int | None = None,
        **options: Unpack[Options],
    ) -> list[Transcript]:
        """Return a transcript for each recording, in order. Each gives the same alone or batched.

        Args:
            recordings: What `read_audio` takes, one or many. An unreadable path is refused
                before any work.
            sample_rate: The rate of tensors and arrays that come without one.
            options: Those of `transcribe_each`.
        """
        inputs = _as_list(recordings, sample_rate)
        for audio in inputs:
            if isinstance(audio, tuple) or (
                isinstance(audio, str | os.PathLike) and not _is_pipe(audio)
            ):
                with opened(audio, self.sample_rate, Selection(options.get("track"))):
                    pass
        results = []
        for result in self.transcribe_each(inputs, **options):
            if isinstance(result, AudioError):
                raise result
            results.append(result)
        return results

    def transcribe_each(
        self,
        recordings: Audio | Iterable[Audio],
        *,
        phrases: Iterable[str] | PhraseScorer = (),
        vad: bool | None = None,
        language: str | None = None,
        task: Task | None = None,
        beams: int | None = None,
        track: int | None = None,
        channel: int | None = None,
        batch_seconds: float | None = None,
        progress: Callable[[float], object] | None = None,
    ) -> Iterator[Transcript | AudioError]:
        """As `transcribe`, but give each result when it is ready, and an error in its file's place.

        Args:
            recordings: What `read_audio` takes, one or many.
            phrases: Words and phrases to favour, which come out in this spelling.
            vad: Give the model only the speech, at a usual level. With False it hears all as it
                is. By default the model's ``vad``.
            language: Whisper's code for it, such as ``"de"``; by default each part's is detected.
            task: With ``"translate"``, Whisper writes English.
            beams: Hypotheses in the search; by default the model's, and with phrases a few.
            track, channel: As for `read_audio`.
            batch_seconds: The sound in one batch, which bounds the memory.
            progress: Is told the seconds of speech in each batch that is done.
        """
        if not isinstance(phrases, PhraseScorer):
            phrases = PhraseScorer(self.tokenizer, phrases, weight=self.phrase_weight)
        scorer = phrases if len(phrases) else None
        check_counts(beams=1 if beams is None else beams)
        check_choice("task", task, (None, *get_args(Task)))
        settings = self.settings_for(language, task, beams, [scorer] if scorer is not None else [])
        if batch_seconds is not None and not batch_seconds > 0:
            raise ValueError(f"batch_seconds must be positive, got {batch_seconds}")
        vad = self.vad if vad is None else vad
        rate, limits = self.sample_rate, self.limits(settings.beams)
        budget = limits.budget if batch_seconds is None else batch_seconds * rate
        jobs: deque[Job] = deque()
        waiting: list[tuple[Job, Segment]] = []

        def run() -> None:
            for batch in _batches(waiting, budget, limits.least):
                with torch.no_grad():
                    heard = eval_view(self).recognize(batch, settings)
                for (job, segment), words in zip(batch, heard, strict=True):
                    job.words += on_recordings_clock(words, segment, rate)
                if progress is not None:
                    progress(sum(segment.stop - segment.start for _, segment in batch) / rate)
            waiting.clear()

        for audio in _each(recordings):
            jobs.append(job := Job(settings.language))
            for segment in _segments_of(audio, Selection(track, channel), job, rate, limits, vad):
                if len(segment.samples) + sum(len(other.samples) for _, other in waiting) > budget:
                    run()
                    while jobs[0] is not job:
                        yield jobs.popleft().result(scorer)
                waiting.append((job, segment))
        run()
        yield from (job.result(scorer) for job in jobs)

    def align(
        self,
        recording: Audio,
        text: str,
        *,
        sample_rate: int | None = None,
        **options: Unpack[Options],
    ) -> Transcript:
        """Time the words of a known text, which is all that the recording says.

        The recording is transcribed, with the ``options`` of `transcribe_each`, and both texts are
        matched letter by letter. If under half of the letters agree, the text is refused.
        """
        known = known_words(text)
        if len(inputs := _as_list(recording, sample_rate)) != 1:
            raise ValueError(f"align takes one recording, got {len(inputs)}")
        (heard,) = self.transcribe(inputs, **options)
        return replace(heard, words=tuple(timed(known, heard.words)))

    def limits(self, beams: int) -> Limits:
        raise NotImplementedError

    def settings_for(
        self, language: str | None, task: Task | None, beams: int | None, scorers: list[Scorer]
    ) -> Settings:
        """Check a call's options, and fill in the model's defaults."""
        raise NotImplementedError

    def recognize(
        self, batch: Sequence[tuple[Job, Segment]], settings: Settings
    ) -> list[list[Word]]:
        """Each segment's own words, timed from its offset."""
        raise NotImplementedError

    def _to_weights(self, x: Tensor, *, cast: bool) -> Tensor:
        weight = next(self.parameters())
        return x.to(weight.device, weight.dtype if cast else x.dtype)


def _batches(
    waiting: list[tuple[Job, Segment]], budget: float, least: int
) -> Iterator[list[tuple[Job, Segment]]]:
    """Like lengths go together, so that their searches end together.

    Only each recording's first segment moves, which keeps its segments in order.
    """
    batch: list[tuple[Job, Segment]] = []
    spent, firsts = 0, {id(job): segment for job, segment in reversed(waiting)}
    for entry in sorted(waiting, key=lambda e: -len(e[1].samples) * (firsts[id(e[0])] is e[1])):
        size = max(len(entry[1].samples), least)
        if batch and spent + size > budget:
            yield batch
            batch, spent = [], 0
        batch.append(entry)
        spent += size
    if batch:
        yield batch


def _segments_of(
    audio: Audio, selection: Selection, job: Job, rate: int, limits: Limits, vad: bool
) -> Iterator[Segment]:
    def blocks() -> Iterator[Block]:
        for block in read_blocks(audio, rate, selection):
            job.duration = (block.offset + len(block.samples)) / rate
            yield block

    longest, context, step = limits.longest, limits.context, limits.step
    heard = speech(blocks(), rate) if vad else blocks()
    parts = segments(heard, sample_rate=rate, longest=longest, context=context, step=step)
    parts = (prepared(part, rate) if vad else part for part in parts)
    parts = (part for part in parts if len(part.samples) >= _SHORTEST_SECONDS * rate)
    try:
        yield from joined(parts, longest) if limits.joins else parts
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
