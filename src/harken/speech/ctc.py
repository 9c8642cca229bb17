"""A CTC model that transcribes."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from torch import nn

from harken.core.checks import check_counts
from harken.core.context import Context
from harken.core.packed import pack
from harken.core.parts import apply, total_stride
from harken.models.ctc import CTCModel
from harken.speech.recognizer import Job, Limits, Recognizer
from harken.speech.segments import Segment
from harken.speech.timing import fitted
from harken.speech.transcripts import Word, words_from

_SEGMENT_SECONDS, _CONTEXT_SECONDS, _BATCH_FRAMES = 30, 2, 1500


class CTCRecognizer(CTCModel, Recognizer):
    """A `CTCModel` on samples, with its tokenizer and `transcribe`.

    Args:
        frontend, encoder, vocab_size: As for `CTCModel`. The front end takes samples.
        tokenizer: A ``tokenizers.Tokenizer`` whose indices are the model's.
        sample_rate: In hertz.
        blank: The blank's index.
    """

    def __init__(
        self,
        *,
        frontend: nn.Module,
        encoder: nn.Module,
        vocab_size: int,
        tokenizer: Any,
        sample_rate: int = 16_000,
        blank: int = 0,
    ) -> None:
        super().__init__(frontend=frontend, encoder=encoder, vocab_size=vocab_size)
        check_counts(sample_rate=sample_rate)
        check_counts(blank=blank, minimum=0)
        self.tokenizer, self.sample_rate, self.blank = tokenizer, sample_rate, blank

    def limits(self, beams: int) -> Limits:
        step = total_stride(self)
        context = _CONTEXT_SECONDS * self.sample_rate // step * step
        return Limits(
            _SEGMENT_SECONDS * self.sample_rate, context, step, _BATCH_FRAMES * step, step
        )

    def check_options(self, language: str | None, beams: int) -> None:
        if language is not None or beams != 1:
            raise ValueError("a CTC model takes neither a language nor beams. Those are Whisper's")

    def recognize(self, batch: Sequence[tuple[Job, Segment]], beams: int) -> list[list[Word]]:
        context = self._own_context(Context())
        # One by one: a front end's tensors are many times the size of the encoder's.
        inputs = (pack([self._to_weights(segment.samples, cast=True)]) for _, segment in batch)
        frames = pack([apply(self.frontend, x, context).values for x in inputs])
        best = (
            self.encoder(frames, context=context)
            .map(self.head)
            .map(lambda logits: logits.argmax(1))
        )
        return [
            self._words(path.tolist(), segment)
            for path, (_, segment) in zip(best.unbind(), batch, strict=True)
        ]

    def _words(self, path: list[int], segment: Segment) -> list[Word]:
        """A word belongs whole to the segment that holds its middle."""
        rate, step, tokens = self.sample_rate, total_stride(self), []
        time, end = segment.offset, segment.offset + len(segment.samples)
        for token, run in groupby(path):
            start, time = time, min(time + step * len(list(run)), end)
            if token != self.blank:
                tokens.append((token, start / rate, time / rate))
        words = words_from(self.tokenizer, tokens)
        return [
            timed
            for word, timed in zip(words, fitted(words, segment, rate), strict=True)
            if segment.start <= (word.start + word.end) / 2 * rate < segment.stop
        ]
