"""What recognisers share that mark tokens on an encoder's frames."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harken.core.checks import Lengths, check_counts
from harken.core.context import Context
from harken.core.packed import Packed, as_packed, pack
from harken.core.parts import apply, total_stride
from harken.runtime.modes import eval_view
from harken.runtime.scorers import Scorer
from harken.runtime.search import Hypothesis
from harken.speech.recognizer import Job, Limits, Recognizer, Settings, Task
from harken.speech.segments import Segment
from harken.speech.timing import fitted
from harken.speech.transcripts import Word, words_from

# Hypotheses that fall this far behind the best are dropped, which saves most of their time.
MARGIN = 12.0
_SEGMENT_SECONDS, _CONTEXT_SECONDS, _BATCH_FRAMES = 30, 2, 1500


class FrameRecognizer(Recognizer):
    """A model that transcribes from an encoder's frames, with ``beams`` hypotheses by default."""

    frontend: Any
    encoder: Any
    beams = 1
    _phrase_beams: int

    def search(
        self, x: Tensor | Packed, lengths: Lengths | None = None, *, beams: int | None = None
    ) -> list[Hypothesis]:
        """Each item's best hypothesis, from samples, by the search that `transcribe` runs."""
        check_counts(beams=1 if beams is None else beams)
        with torch.no_grad():
            settings = self.settings_for(None, None, beams, [])
            return eval_view(self)._search_samples(as_packed(x, lengths).unbind(), settings)

    def limits(self, beams: int) -> Limits:
        step = total_stride(self)
        context = _CONTEXT_SECONDS * self.sample_rate // step * step
        return Limits(
            _SEGMENT_SECONDS * self.sample_rate, context, step, _BATCH_FRAMES * step, step
        )

    def settings_for(
        self, language: str | None, task: Task | None, beams: int | None, scorers: list[Scorer]
    ) -> Settings:
        if language is not None or task == "translate":
            raise ValueError("only Whisper takes a language, or the task to translate")
        return Settings(beams or max(self.beams, self._phrase_beams if scorers else 1), scorers)

    def recognize(
        self, batch: Sequence[tuple[Job, Segment]], settings: Settings
    ) -> list[list[Word]]:
        segments, step = [segment for _, segment in batch], total_stride(self)
        found = self._search_samples([segment.samples for segment in segments], settings)
        return [self._words(*pair, step) for pair in zip(found, segments, strict=True)]

    def _search_samples(self, items: Sequence[Tensor], settings: Settings) -> list[Hypothesis]:
        if not items:
            return []
        context = self._own_context(Context())  # type: ignore[operator]
        # One by one: a front end's tensors are many times the size of the encoder's.
        inputs = (pack([self._to_weights(samples, cast=True)]) for samples in items)
        frames = pack([apply(self.frontend, x, context).values for x in inputs])
        return self._hear(self.encoder(frames, context=context), settings)

    def _hear(self, frames: Packed, settings: Settings) -> list[Hypothesis]:
        """Each item's best hypothesis, from the encoder's output."""
        raise NotImplementedError

    def _words(self, best: Hypothesis, segment: Segment, step: int) -> list[Word]:
        """A word belongs whole to the segment that holds its middle."""
        rate = self.sample_rate

        def time(frame: int) -> float:
            return (segment.offset + min(frame * step, len(segment.samples))) / rate

        spans = zip(best.tokens, best.spans, best.confidences, strict=True)
        words = words_from(self.tokenizer, ((t, time(a), time(b), p) for t, (a, b), p in spans))
        # The last frames may lie at the very end.
        last = segment.offset + len(segment.samples) - 1
        return [
            timed
            for word, timed in zip(words, fitted(words, segment, rate), strict=True)
            if segment.start <= min((word.start + word.end) / 2 * rate, last) < segment.stop
        ]
