"""A transducer that transcribes."""

from typing import Any

from torch import nn

from harken.core.checks import check_counts
from harken.core.packed import Packed
from harken.models.transducer import Transducer
from harken.runtime.best_first import Pruning, search_best_first
from harken.runtime.language_scorer import LanguageModelScorer
from harken.runtime.scorers import check_weight
from harken.runtime.search import Hypothesis
from harken.speech.framewise import MARGIN, FrameRecognizer
from harken.speech.recognizer import Settings
from harken.speech.tokenizer import compiled


class TransducerRecognizer(Transducer, FrameRecognizer):
    """A `Transducer` on samples, with its tokenizer and `transcribe`.

    Args:
        tokenizer: One of ``tokenizers`` or a ``SentencePieceProcessor``, with the model's indices.
        sample_rate: In hertz.
        beams: Hypotheses in the search of `transcribe`.
        language_model: A `LanguageModel` for that search, if it has several beams.
        language_weight: Multiplies its scores.
        best_first: Search as Graves (2012) does, with the state and expand margins of Jain et al.
            (2019), such as ``(2.3, 2.3)``. With phrases the search is that of `generate`.
        options: Those of `Transducer`. The front end takes samples.
    """

    _phrase_beams = 4

    def __init__(
        self,
        *,
        tokenizer: Any,
        sample_rate: int = 16_000,
        beams: int = 1,
        language_model: nn.Module | None = None,
        language_weight: float = 0.5,
        best_first: tuple[float, float] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_counts(sample_rate=sample_rate, beams=beams)
        check_weight(language_weight)
        if best_first is not None and self.durations:
            raise ValueError("best_first takes no durations. Leave it out")
        self.tokenizer, self.sample_rate, self.beams = compiled(tokenizer), sample_rate, beams
        self.language_model, self.language_weight = language_model, language_weight
        self.best_first = best_first

    def _hear(self, frames: Packed, settings: Settings) -> list[Hypothesis]:
        frames, beams, scorers = frames.map(self.project), settings.beams, settings.scorers
        model, weight = self.language_model, self.language_weight
        if beams > 1 and self.best_first is not None and not scorers:
            return search_best_first(self, frames, beams, Pruning(*self.best_first), model, weight)
        if beams > 1 and model is not None:
            scorers = [*scorers, LanguageModelScorer(model, weight=weight)]
        return [found[0] for found in self._search(frames, beams, scorers, margin=MARGIN)]
