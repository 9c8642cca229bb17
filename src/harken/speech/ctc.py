"""A CTC model that transcribes."""

from typing import Any

from torch import nn

from harken.core.checks import check_counts
from harken.core.packed import Packed
from harken.models.ctc import CTCModel
from harken.runtime.ctc_search import follow_best_path, search_prefixes
from harken.runtime.search import Hypothesis
from harken.speech.framewise import MARGIN, FrameRecognizer
from harken.speech.recognizer import Settings
from harken.speech.tokenizer import compiled


class CTCRecognizer(CTCModel, FrameRecognizer):
    """A `CTCModel` on samples, with its tokenizer and `transcribe`.

    Args:
        frontend, encoder, vocab_size, dim: As for `CTCModel`. The front end takes samples.
        tokenizer: One of ``tokenizers`` or a ``SentencePieceProcessor``, with the model's indices.
        sample_rate: In hertz.
        blank: The blank's index.
        beams: Hypotheses in the search of `transcribe`.
    """

    _phrase_beams = 8

    def __init__(
        self,
        *,
        frontend: nn.Module,
        encoder: nn.Module,
        vocab_size: int,
        tokenizer: Any,
        sample_rate: int = 16_000,
        blank: int = 0,
        beams: int = 1,
        dim: int | None = None,
    ) -> None:
        super().__init__(frontend=frontend, encoder=encoder, vocab_size=vocab_size, dim=dim)
        check_counts(sample_rate=sample_rate, beams=beams)
        check_counts(blank=blank, minimum=0)
        self.tokenizer, self.sample_rate, self.blank = compiled(tokenizer), sample_rate, blank
        self.beams = beams

    def _hear(self, frames: Packed, settings: Settings) -> list[Hypothesis]:
        logits, beams, scorers = frames.map(self.head), settings.beams, settings.scorers
        if beams == 1 and not scorers:
            return follow_best_path(logits, self.blank)
        return [found[0] for found in search_prefixes(logits, beams, self.blank, scorers, MARGIN)]
