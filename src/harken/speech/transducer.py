"""A transducer that transcribes."""

from typing import Any

from harken.core.checks import check_counts
from harken.core.packed import Packed
from harken.models.transducer import Transducer
from harken.runtime.search import Hypothesis
from harken.speech.framewise import FrameRecognizer


class TransducerRecognizer(Transducer, FrameRecognizer):
    """A `Transducer` on samples, with its tokenizer and `transcribe`.

    Args:
        tokenizer: A ``tokenizers.Tokenizer`` whose indices are the model's.
        sample_rate: In hertz.
        options: Those of `Transducer`. The front end takes samples.
    """

    def __init__(self, *, tokenizer: Any, sample_rate: int = 16_000, **options: Any) -> None:
        super().__init__(**options)
        check_counts(sample_rate=sample_rate)
        self.tokenizer, self.sample_rate = tokenizer, sample_rate

    def _hear(self, frames: Packed, beams: int) -> list[Hypothesis]:
        return [found[0] for found in self._search(frames.map(self.project), beams, ())]
