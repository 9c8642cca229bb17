"""Whisper's way to decode (Radford et al., 2022)."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harken.core.context import Context
from harken.core.devices import integers
from harken.core.packed import Packed, pack
from harken.core.recorder import Recording
from harken.models.seq2seq import SequenceToSequence
from harken.runtime.decoding import Decoding
from harken.runtime.scorers import Scorer
from harken.runtime.search import Hypothesis, Search
from harken.speech.alignment import align
from harken.speech.recognizer import Job, Limits, Recognizer, Settings, Task
from harken.speech.segments import Segment, quietest
from harken.speech.timing import fitted
from harken.speech.tokenizer import compiled
from harken.speech.transcripts import Word, words_from
from harken.speech.whisper_features import HOP, RATE

# Numbers in a batch's cached keys and values, and in one layer's keys: a tensor of over 32 MiB
# always lies on fresh pages, which take longer to fault in than to compute.
_BATCH_CACHE, _LAYER_CACHE = 80_000_000, 6_000_000
# Probabilities of no speech, above which it is doubtful and unlikely.
_NO_SPEECH, _SURELY_NO_SPEECH = 0.6, 0.75
# The probability and the seconds of sound that it takes to change the language.
_SURE_LANGUAGE, _LANGUAGE_SECONDS = 0.7, 2
_END_FRAMES = 200
_PHRASE_BEAMS = 2

# A language and its probability.
_Guess = tuple[str, float]


class WhisperRecognizer(SequenceToSequence, Recognizer):
    """A `SequenceToSequence` model on samples, with Whisper's prompts and `transcribe`.

    Args:
        tokenizer: A ``tokenizers.Tokenizer``.
        settings: The entries of the checkpoint's generation configuration.
    """

    sample_rate = RATE
    # Its tokens are less tied to the sound, so a whole bonus would make it recite the list.
    phrase_weight = 0.5
    encoder: Any

    def __init__(
        self,
        *,
        source: nn.Module,
        encoder: nn.Module,
        target: nn.Module,
        decoder: nn.Module,
        vocab_size: int,
        tokenizer: Any,
        settings: Mapping[str, Any],
    ) -> None:
        parts = {"source": source, "encoder": encoder, "target": target, "decoder": decoder}
        super().__init__(**parts, vocab_size=vocab_size, tie_embeddings=True)  # type: ignore[arg-type]
        self.tokenizer, self.settings = compiled(tokenizer), dict(settings)
        self.languages = {k.strip("<|>"): v for k, v in (settings.get("lang_to_id") or {}).items()}
        self.eos: int = settings["eos_token_id"]

    def prompt(self, language: str = "en", task: Task = "transcribe") -> list[int]:
        """The tokens that come before a transcript. In fine-tuning, ``eos`` follows it."""
        self.settings_for(language, task, 1, [])
        own = self.settings
        chosen = [self.languages[language], own["task_to_id"][task]] if self.languages else []
        return [own["decoder_start_token_id"], *chosen, own["no_timestamps_token_id"]]

    def settings_for(
        self, language: str | None, task: Task | None, beams: int | None, scorers: list[Scorer]
    ) -> Settings:
        own = self.settings
        language, task = language or own.get("language"), task or own.get("task") or "transcribe"
        if language not in (None, *(self.languages or ["en"])):
            raise ValueError(
                f"language must be one of {' '.join(self.languages) or 'en'}, got {language!r}"
            )
        if task not in (own["task_to_id"] if self.languages else ["transcribe"]):
            raise ValueError(f"this model does not have the task {task!r}")
        beams = beams or max(own.get("num_beams") or 1, _PHRASE_BEAMS if scorers else 1)
        return Settings(beams, scorers, language, task)

    def limits(self, beams: int) -> Limits:
        frames = self.encoder.positions.max_length
        keys = self.decoder.dim * (frames + 200 * beams)
        items = min(_BATCH_CACHE // (2 * len(self.decoder.blocks) * keys), _LAYER_CACHE // keys)
        size = 2 * frames * HOP
        return Limits(size, 0, 2 * HOP, max(items, 1) * size, size, joins=True)

    def recognize(
        self, batch: Sequence[tuple[Job, Segment]], settings: Settings
    ) -> list[list[Word]]:
        inputs = (pack([self._to_weights(segment.samples, cast=True)]) for _, segment in batch)
        memory = pack([self.encode(x).values for x in inputs])
        results = []
        heard = self._search(memory, batch, settings)
        for (_, segment), frames, (best, turn) in zip(batch, memory.unbind(), heard, strict=True):
            if turn.changes or (best and best.truncated and len(segment.samples) > 4 * RATE):
                # It holds two languages, or has run out of positions or into a loop.
                job = Job(turn.language, turn.before if turn.changes else turn.language)
                halves = self.recognize([(job, half) for half in _halves(segment)], settings)
                results.append(halves[0] + halves[1])
            elif best is not None:
                tokens = without_loop(best.tokens) if best.truncated else best.tokens
                results.append(
                    self._words(self.prompt(turn.language, settings.task), tokens, frames, segment)
                )
            else:
                results.append([])
        return results

    def _search(
        self, memory: Packed, batch: Sequence[tuple[Job, Segment]], settings: Settings
    ) -> list[tuple[Hypothesis | None, _Turn]]:
        """None is a segment without speech."""
        beams, own = settings.beams, self.settings
        decoding, device = _Suppressing(self.decode, memory, beams=beams), memory.values.device

        def feed(tokens: Sequence[int]) -> Tensor:
            return decoding.step(integers(tokens, device)[:, None].expand(-1, beams))

        first = feed([own["decoder_start_token_id"]] * len(batch))[:, 0].float()
        # The token for no speech comes just before the one for no timestamps.
        no_speech = first.softmax(1)[:, own["no_timestamps_token_id"] - 1].tolist()
        if settings.language or not self.languages:
            turns = [_Turn(settings.language or "en", None, False)] * len(batch)
            for job, _ in batch:
                job.language = turns[0].language
        else:
            guesses: Any = self._languages(first), self._languages_at_ends(memory, batch), no_speech
            turns = [_turn(*entry, *guess) for entry, *guess in zip(batch, *guesses, strict=True)]
        prompts = (self.prompt(turn.language, settings.task) for turn in turns)
        _, *rest, (last, *_) = zip(*prompts, strict=True)
        for tokens in rest:
            feed(tokens)
        decoding.suppress(
            self._hidden(first.shape[1]), own.get("begin_suppress_tokens") or [], device
        )
        most = min(
            self.decoder.positions.max_length - len(rest) - 3, own.get("max_new_tokens") or math.inf
        )
        limits = [
            1 if turn.changes else int(min(most, 16 + 30 * len(segment.samples) // RATE))
            for (_, segment), turn in zip(batch, turns, strict=True)
        ]
        penalty = 1.0 if own.get("length_penalty") is None else own["length_penalty"]
        search = Search(
            bos=last, eos=self.eos, beams=beams, length_penalty=penalty, scorers=settings.scorers
        )
        return [
            (None if is_invented(best, chance) else best, turn)
            for (best,), chance, turn in zip(
                search.run(decoding, limits), no_speech, turns, strict=True
            )
        ]

    def _languages(self, logits: Tensor) -> list[_Guess]:
        chances, likeliest = logits[:, list(self.languages.values())].float().softmax(1).max(1)
        names = list(self.languages)
        return [(names[n], p) for n, p in zip(likeliest.tolist(), chances.tolist(), strict=True)]

    def _languages_at_ends(
        self, memory: Packed, batch: Sequence[tuple[Job, Segment]]
    ) -> list[list[_Guess]]:
        """Whisper names one language for two, so ask it about the first and last frames alone."""
        ends: list[Tensor] = []
        for frames, (_, segment) in zip(memory.unbind(), batch, strict=True):
            own = frames[: len(segment.samples) // (2 * HOP)]
            ends += own[:_END_FRAMES], own[-_END_FRAMES:]
        starts = [[self.settings["decoder_start_token_id"]]] * len(ends)
        guesses = self._languages(self.decode(starts, memory=pack(ends)).values)
        return [guesses[n : n + 2] for n in range(0, len(guesses), 2)]

    def _hidden(self, vocab_size: int) -> list[int]:
        """What a transcript must not hold. Past ``eos``, that is all but added words."""
        pieces = ((t, self.tokenizer.id_to_token(t)) for t in range(self.eos + 1, vocab_size))
        marks = [token for token, piece in pieces if piece is None or piece.startswith("<|")]
        return [*(self.settings.get("suppress_tokens") or []), *marks]

    def _words(
        self, prompt: list[int], tokens: list[int], memory: Tensor, segment: Segment
    ) -> list[Word]:
        """Time the tokens by the cross-attention of the checkpoint's alignment heads."""
        if not tokens:
            return []
        blocks = self.decoder.blocks
        every = list(product(range(len(blocks)), range(blocks[0].cross_attention.num_heads)))
        # A model whose decoder was cut down may still name the heads of the whole one.
        heads = [tuple(head) for head in self.settings.get("alignment_heads") or ()]
        if not heads or not set(heads) <= set(every):
            heads = [head for head in every if head[0] >= len(blocks) // 2]
        layers = nn.ModuleDict({str(layer): blocks[layer].cross_attention for layer, _ in heads})
        context = Context(recordings=(recording := Recording(layers),))
        x = pack([integers(prompt + tokens, memory.device)])
        states = self.decoder(self.target(x), memory=pack([memory]), context=context).values
        logits = self.head(states[len(prompt) - 1 : -1]).float()  # type: ignore[misc]
        chances = logits.softmax(1).gather(1, x.values[len(prompt) :, None])[:, 0].tolist()
        frames = max(len(segment.samples) // (2 * HOP), 1)
        maps = [recording.attention[str(layer)][0, head, :, :frames] for layer, head in heads]
        starts = align(torch.stack(maps).float().cpu(), len(prompt) - 1)
        times = [(segment.offset + 2 * HOP * frame) / RATE for frame in starts]
        words = words_from(self.tokenizer, zip(tokens, times, times[1:], chances, strict=False))
        spoken = any(character.isalnum() for word in words for character in word.text)
        return fitted(words, segment, RATE) if spoken else []


class _Turn(NamedTuple):
    """A segment's language, the one before it, and whether the change may lie within it."""

    language: str
    before: str | None
    changes: bool


def _turn(
    job: Job, segment: Segment, guess: _Guess, at_ends: list[_Guess], no_speech: float
) -> _Turn:
    """A doubtful guess, or one on little sound, gives way to the language so far."""
    before, seconds = job.spoken, len(segment.samples) / RATE
    audible = no_speech <= _NO_SPEECH and seconds > _LANGUAGE_SECONDS
    language = guess[0] if before is None or (audible and guess[1] > _SURE_LANGUAGE) else before
    first, last = (name if audible and p > _SURE_LANGUAGE else language for name, p in at_ends)
    if no_speech <= _NO_SPEECH:
        job.language, job.spoken = job.language or first, last
    differs = before not in (None, language) or {first, last} != {language}
    return _Turn(language, before, differs and seconds > 2 * _LANGUAGE_SECONDS)


class _Suppressing(Decoding):
    """Once the prompt is in, it hides the tokens that a transcript must not hold or begin with."""

    _now: Tensor | None = None

    def suppress(self, always: list[int], at_first: list[int], device: torch.device) -> None:
        self._now, self._later = integers(always + at_first, device), integers(always, device)

    def step(self, x: Tensor) -> Tensor:
        logits = super().step(x)
        if self._now is not None:
            logits.index_fill_(2, self._now, -math.inf)
            self._now = self._later
        return logits


def is_invented(best: Hypothesis, no_speech: float) -> bool:
    """Given noise, Whisper falters, loops, or says a stock phrase with confidence."""
    if no_speech > _SURELY_NO_SPEECH and len(best.tokens) <= 8:
        return True
    return no_speech > _NO_SPEECH and (best.score < -1 or best.truncated)


def without_loop(tokens: list[int]) -> list[int]:
    """Keep the first turn of a phrase that the tokens end with three times or more."""
    for period in range(1, len(tokens) // 3 + 1):
        stop = len(tokens)
        while stop > period and tokens[stop - 1] == tokens[stop - 1 - period]:
            stop -= 1
        if len(tokens) - stop >= 2 * period:
            return tokens[:stop]
    return tokens


def _halves(segment: Segment) -> tuple[Segment, Segment]:
    samples, offset, _, stop, _ = segment
    quarter = len(samples) // 4
    cut = quarter + quietest(samples[quarter : 3 * quarter], RATE)
    middle = offset + cut
    first = Segment(samples[:cut], offset, offset, middle)
    return first, Segment(samples[cut:], middle, middle, stop)
