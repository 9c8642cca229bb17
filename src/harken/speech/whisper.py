"""Whisper's features and its way to decode (Radford et al., 2022)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken.core.context import Context
from harken.core.devices import integers
from harken.core.errors import Unsupported
from harken.core.module import ResizingModule
from harken.core.packed import Packed, pack
from harken.core.recorder import Recording
from harken.models.seq2seq import SequenceToSequence
from harken.ops.dispatch import at_least_float32
from harken.runtime.decoding import Decoding
from harken.runtime.search import Hypothesis, Search
from harken.speech.alignment import align
from harken.speech.features import LogMel
from harken.speech.recognizer import Job, Limits, Recognizer
from harken.speech.segments import Segment, quietest
from harken.speech.timing import fitted
from harken.speech.transcripts import Word, words_from

_RATE, _HOP = 16_000, 160
# Numbers in a batch's cached keys and values, and in one layer's keys: a tensor of over 32 MiB
# always lies on fresh pages, which take longer to fault in than to compute.
_BATCH_CACHE, _LAYER_CACHE = 80_000_000, 6_000_000
# Probabilities of no speech, above which it is doubtful and unlikely.
_NO_SPEECH, _SURELY_NO_SPEECH = 0.6, 0.75


class WhisperFeatures(ResizingModule):
    """Log-mel features of exactly ``frames`` frames: the padding is a part of the model."""

    def __init__(self, *, num_mels: int = 80, frames: int = 3000) -> None:
        super().__init__()
        self.dim, self.frames = num_mels, frames
        self.mel = LogMel(num_mels=num_mels, fft_size=400, floor=1e-30, center=True)

    def compute(self, x: Packed, context: Context) -> Packed:
        context.require_offline("WhisperFeatures")
        size = self.frames * _HOP
        if x.layout.longest > size:
            raise Unsupported(
                f"Whisper takes {size / _RATE:g} seconds, got {x.layout.longest / _RATE:g}. "
                "Cut the item, or use transcribe"
            )
        grid = x.padded(size)
        grid = F.pad(grid.to(at_least_float32(grid.dtype)), (2 * _HOP, _HOP), "reflect")
        levels = (self.mel(grid)[0][:, 2:-1] / math.log(10)).clamp(min=-10)
        levels = torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8)
        return pack(((levels + 4) / 4).to(x.values.dtype))


class WhisperRecognizer(SequenceToSequence, Recognizer):
    """A `SequenceToSequence` model on samples, with Whisper's prompts and `transcribe`.

    Args:
        tokenizer: A ``tokenizers.Tokenizer``.
        settings: The entries of the checkpoint's generation configuration.
    """

    sample_rate = _RATE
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
        self.tokenizer, self.settings = tokenizer, dict(settings)
        self.languages = {k.strip("<|>"): v for k, v in (settings.get("lang_to_id") or {}).items()}
        self.eos: int = settings["eos_token_id"]

    def prompt(self, language: str = "en") -> list[int]:
        """The tokens that come before a transcript. In fine-tuning, ``eos`` follows it."""
        self.check_options(language, 1)
        task = (
            [self.languages[language], self.settings["task_to_id"]["transcribe"]]
            if self.languages
            else []
        )
        return [
            self.settings["decoder_start_token_id"],
            *task,
            self.settings["no_timestamps_token_id"],
        ]

    def check_options(self, language: str | None, beams: int) -> None:
        if language not in (None, *(self.languages or ["en"])):
            raise ValueError(
                f"language must be one of {' '.join(self.languages) or 'en'}, got {language!r}"
            )

    def limits(self, beams: int) -> Limits:
        frames = self.encoder.positions.max_length
        keys = self.decoder.dim * (frames + 200 * beams)
        items = min(_BATCH_CACHE // (2 * len(self.decoder.blocks) * keys), _LAYER_CACHE // keys)
        size = 2 * frames * _HOP
        return Limits(size, 0, 2 * _HOP, max(items, 1) * size, size)

    def recognize(self, batch: Sequence[tuple[Job, Segment]], beams: int) -> list[list[Word]]:
        inputs = (pack([self._to_weights(segment.samples, cast=True)]) for _, segment in batch)
        memory = pack([self.encode(x).values for x in inputs])
        results = []
        heard = self._search(memory, batch, beams)
        for (job, segment), frames, best in zip(batch, memory.unbind(), heard, strict=True):
            if best is not None and best.truncated and len(segment.samples) > 4 * _RATE:
                # It has run out of positions or into a loop, and a half rarely does either.
                halves = self.recognize([(job, half) for half in _halves(segment)], beams)
                results.append(halves[0] + halves[1])
            elif best is not None:
                tokens = without_loop(best.tokens) if best.truncated else best.tokens
                results.append(self._words(tokens, frames, job, segment))
            else:
                results.append([])
        return results

    def _search(
        self, memory: Packed, batch: Sequence[tuple[Job, Segment]], beams: int
    ) -> list[Hypothesis | None]:
        """None is a segment without speech."""
        decoding, device = _Suppressing(self.decode, memory, beams=beams), memory.values.device

        def feed(tokens: Sequence[int]) -> Tensor:
            return decoding.step(integers(tokens, device)[:, None].expand(-1, beams))

        first = feed([self.settings["decoder_start_token_id"]] * len(batch))[:, 0].float()
        # The token for no speech comes just before the one for no timestamps.
        no_speech = first.softmax(1)[:, self.settings["no_timestamps_token_id"] - 1].tolist()
        names = list(self.languages) or ["en"]
        likeliest = first[:, list(self.languages.values()) or [0]].argmax(1).tolist()
        spoken = []
        for (job, _), index, chance in zip(batch, likeliest, no_speech, strict=True):
            spoken.append(job.language or names[index])
            job.language = job.language if chance > _NO_SPEECH else spoken[-1]
        _, *rest, (last, *_) = zip(*map(self.prompt, spoken), strict=True)
        for tokens in rest:
            feed(tokens)
        decoding.suppress(self.settings, device)
        most = self.decoder.positions.max_length - len(rest) - 3
        limits = [min(most, 16 + 30 * len(segment.samples) // _RATE) for _, segment in batch]
        found = Search(bos=last, eos=self.eos, beams=beams).run(decoding, limits)
        return [
            None if is_invented(best, chance) else best
            for (best,), chance in zip(found, no_speech, strict=True)
        ]

    def _words(self, tokens: list[int], memory: Tensor, job: Job, segment: Segment) -> list[Word]:
        """Time the tokens by the cross-attention of the checkpoint's alignment heads."""
        if not tokens:
            return []
        prompt, blocks = self.prompt(job.language or "en"), self.decoder.blocks
        every = range(blocks[0].cross_attention.num_heads)
        upper = [(layer, head) for layer in range(len(blocks) // 2, len(blocks)) for head in every]
        heads = self.settings.get("alignment_heads") or upper
        layers = nn.ModuleDict({str(layer): blocks[layer].cross_attention for layer, _ in heads})
        context = Context(recordings=(recording := Recording(layers),))
        x = pack([torch.tensor(prompt + tokens, device=memory.device)])
        self.decoder(self.target(x), memory=pack([memory]), context=context)
        frames = max(len(segment.samples) // (2 * _HOP), 1)
        maps = [recording.attention[str(layer)][0, head] for layer, head in heads]
        starts = align(torch.stack(maps)[:, :, :frames].float().cpu(), len(prompt) - 1)
        times = [(segment.offset + 2 * _HOP * frame) / _RATE for frame in starts]
        words = words_from(self.tokenizer, zip(tokens, times, times[1:], strict=False))
        spoken = any(character.isalnum() for word in words for character in word.text)
        return fitted(words, segment, _RATE) if spoken else []


class _Suppressing(Decoding):
    """Once the prompt is in, it hides the tokens that a transcript must not hold or begin with."""

    _now: Tensor | None = None

    def suppress(self, settings: Mapping[str, Any], device: torch.device) -> None:
        later, first = (settings.get(f"{when}suppress_tokens") or [] for when in ("", "begin_"))
        self._eos = settings["eos_token_id"]
        self._now, self._later = (
            torch.tensor(tokens, dtype=torch.long, device=device)
            for tokens in (later + first, later)
        )

    def step(self, x: Tensor) -> Tensor:
        logits = super().step(x)
        if self._now is not None:
            logits.index_fill_(2, self._now, -math.inf)[..., self._eos + 1 :] = -math.inf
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
    samples, offset, _, stop = segment
    quarter = len(samples) // 4
    cut = quarter + quietest(samples[quarter : 3 * quarter], _RATE)
    middle = offset + cut
    first = Segment(samples[:cut], offset, offset, middle)
    return first, Segment(samples[cut:], middle, middle, stop)
