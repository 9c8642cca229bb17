"""An encoder and an attention decoder that transcribe."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from harken.blocks.stack import ResizingStack
from harken.core.checks import check_counts
from harken.core.context import Context
from harken.core.packed import Packed
from harken.core.recorder import Recording
from harken.models.seq2seq import SequenceToSequence
from harken.runtime.decoding import Decoding
from harken.runtime.language_scorer import LanguageModelScorer
from harken.runtime.scorers import CTCPrefixScorer, Scorer
from harken.runtime.search import Hypothesis, Search, log_probabilities
from harken.speech.alignment import best_starts
from harken.speech.framewise import FrameRecognizer
from harken.speech.recognizer import Limits, Settings
from harken.speech.tokenizer import compiled

# A batch's hypotheses have at most about this many scores at each step.
_MOST_SCORES = 1 << 21


class AttentionRecognizer(SequenceToSequence, FrameRecognizer):
    """A `SequenceToSequence` on samples, with its tokenizer, its search and `transcribe`.

    Words are timed by the CTC head or, without one, by the decoder's last attention.

    Args:
        tokenizer: One of ``tokenizers`` or a ``SentencePieceProcessor``, with the model's indices.
        bos, eos, beams, length_penalty, temperature: As for `generate`.
        sample_rate: In hertz.
        length_ratios: The fewest and the most steps of the search, per frame of the encoder.
        eos_threshold: A hypothesis may end only if the end token's log-probability is above this
            many times the likeliest token's.
        early_stopping: Stop once ``beams`` hypotheses have ended, each of which takes a beam from
            its step. By default the search goes on while an open one is better.
        ctc_head, ctc_weight, blank: Those of a `CTCPrefixScorer`.
        language_model, language_weight, language_temperature: Those of a `LanguageModelScorer`.
        options: Those of `SequenceToSequence`. The source takes samples.
    """

    _phrase_beams = 4

    def __init__(
        self,
        *,
        tokenizer: Any,
        bos: int,
        eos: int,
        sample_rate: int = 16_000,
        beams: int = 1,
        length_penalty: float = 1.0,
        temperature: float = 1.0,
        length_ratios: tuple[float, float] = (0.0, 1.0),
        eos_threshold: float | None = None,
        early_stopping: bool = False,
        ctc_head: nn.Module | None = None,
        ctc_weight: float = 0.3,
        blank: int = 0,
        language_model: nn.Module | None = None,
        language_weight: float = 0.5,
        language_temperature: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_counts(sample_rate=sample_rate, beams=beams, vocab_size=options["vocab_size"])
        self.tokenizer, self.sample_rate = compiled(tokenizer), sample_rate
        self.vocab_size, self.bos, self.eos, self.beams = options["vocab_size"], bos, eos, beams
        self.length_penalty, self.temperature = length_penalty, temperature
        self.length_ratios, self.eos_threshold = length_ratios, eos_threshold
        self.early_stopping = early_stopping
        self.ctc_head, self.ctc_weight, self.blank = ctc_head, ctc_weight, blank
        self.language_model, self.language_weight = language_model, language_weight
        self.language_temperature = language_temperature
        self._search_for(Settings(beams, []))  # It checks the settings.

    @property
    def frontend(self) -> nn.Module | None:
        return self.source

    def exported_parts(self) -> dict[str, nn.Module]:
        """What `export` writes: the encoder, with its features."""
        encoder = ResizingStack(filter(None, (self.source, self.encoder)), window=self.window)
        return {"encoder": encoder}

    def limits(self, beams: int) -> Limits:
        limits = super().limits(beams)
        return limits._replace(least=limits.budget * beams * self.vocab_size // _MOST_SCORES)

    def _search_for(self, settings: Settings) -> Search:
        scorers: list[Scorer] = []
        if self.ctc_head is not None:
            scorers += [CTCPrefixScorer(self.ctc_head, weight=self.ctc_weight, blank=self.blank)]
        if self.language_model is not None:
            weight, temperature = self.language_weight, self.language_temperature
            scorers += [
                LanguageModelScorer(self.language_model, weight=weight, temperature=temperature)
            ]
        return Search(
            bos=self.bos,
            eos=self.eos,
            beams=settings.beams,
            length_penalty=self.length_penalty,
            temperature=self.temperature,
            scorers=scorers + settings.scorers,
            eos_threshold=self.eos_threshold,
            early_stopping=self.early_stopping,
            score_all_tokens=not settings.scorers,  # Phrases are matched one token at a time.
        )

    def _hear(self, frames: Packed, settings: Settings) -> list[Hypothesis]:
        fewest, most = ([int(n * r) for n in frames.layout.sizes] for r in self.length_ratios)
        # With early stopping, the last step is the end token's.
        most = [
            int(min(max(steps - self.early_stopping, 0), self._most_tokens())) for steps in most
        ]
        decoding = Decoding(self.decode, frames, beams=settings.beams)
        results = self._search_for(settings).run(decoding, most, fewest)
        return self._with_times([(best or [Hypothesis([], 0.0)])[0] for best in results], frames)

    def _with_times(self, found: list[Hypothesis], frames: Packed) -> list[Hypothesis]:
        recording = Recording(self.decoder, attention=self.ctc_head is None)
        targets = [[self.bos, *best.tokens] for best in found]
        logits = self.decode(targets, memory=frames, context=Context(recordings=(recording,)))
        chances = logits.map(log_probabilities, Tensor.exp)
        if self.ctc_head is not None:
            marks = frames.map(self.ctc_head, log_probabilities, Tensor.exp).unbind()
            affinities = [x[:, best.tokens].T for x, best in zip(marks, found, strict=True)]
        else:
            *_, weights = recording.attention.values()
            sizes = zip(weights.mean(1), found, frames.layout.sizes, strict=True)
            affinities = [x[: len(best.tokens), :length] for x, best, length in sizes]
        return [
            replace(
                best,
                spans=_peaks(affinity.cpu()),
                confidences=chance[range(len(best.tokens)), best.tokens].tolist(),
            )
            for best, affinity, chance in zip(found, affinities, chances, strict=True)
        ]


def _peaks(affinity: Tensor) -> list[tuple[int, int]]:
    """For ``[tokens, frames]``, each token's strongest frame within its share of them."""
    if not len(affinity):
        return []
    frames = affinity.shape[1]
    shares = pairwise([*best_starts(affinity), frames])
    peaks = (
        start + int(row[start:stop].argmax()) if stop > start else min(start, frames - 1)
        for row, (start, stop) in zip(affinity, shares, strict=True)
    )
    return [(peak, peak + 1) for peak in peaks]
