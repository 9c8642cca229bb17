"""What recognisers share that mark tokens on an encoder's frames."""

from collections.abc import Sequence
from typing import Any

from harken.core.context import Context
from harken.core.packed import Packed, pack
from harken.core.parts import apply, total_stride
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
    """A CTC model or a transducer that transcribes."""

    frontend: Any
    encoder: Any
    _phrase_beams: int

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
        return Settings(beams or (self._phrase_beams if scorers else 1), scorers)

    def recognize(
        self, batch: Sequence[tuple[Job, Segment]], settings: Settings
    ) -> list[list[Word]]:
        context = self._own_context(Context())  # type: ignore[operator]
        # One by one: a front end's tensors are many times the size of the encoder's.
        inputs = (pack([self._to_weights(segment.samples, cast=True)]) for _, segment in batch)
        frames = pack([apply(self.frontend, x, context).values for x in inputs])
        found = self._hear(self.encoder(frames, context=context), settings)
        return [self._words(best, segment) for best, (_, segment) in zip(found, batch, strict=True)]

    def _hear(self, frames: Packed, settings: Settings) -> list[Hypothesis]:
        """Each item's best hypothesis, from the encoder's output."""
        raise NotImplementedError

    def _words(self, best: Hypothesis, segment: Segment) -> list[Word]:
        """A word belongs whole to the segment that holds its middle."""
        rate, step = self.sample_rate, total_stride(self)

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
