"""A transducer that transcribes."""

from typing import Any

from harken.core.checks import check_counts
from harken.core.packed import Packed
from harken.models.transducer import Transducer
from harken.runtime.search import Hypothesis
from harken.speech.framewise import MARGIN, FrameRecognizer
from harken.speech.recognizer import Settings
from harken.speech.tokenizer import compiled


class TransducerRecognizer(Transducer, FrameRecognizer):
    """A `Transducer` on samples, with its tokenizer and `transcribe`.

    Args:
        tokenizer: One of ``tokenizers`` or a ``SentencePieceProcessor``, with the model's indices.
        sample_rate: In hertz.
        options: Those of `Transducer`. The front end takes samples.
    """

    _phrase_beams = 4

    def __init__(self, *, tokenizer: Any, sample_rate: int = 16_000, **options: Any) -> None:
        super().__init__(**options)
        check_counts(sample_rate=sample_rate)
        self.tokenizer, self.sample_rate = compiled(tokenizer), sample_rate

    def _hear(self, frames: Packed, settings: Settings) -> list[Hypothesis]:
        results = self._search(
            frames.map(self.project), settings.beams, settings.scorers, margin=MARGIN
        )
        return [found[0] for found in results]
