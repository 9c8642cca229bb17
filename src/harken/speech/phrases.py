"""Favour a user's own words and phrases in a search, and spell them as the user does."""

import functools
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from harken.core.checks import describe
from harken.core.devices import to_device
from harken.core.packed import Packed
from harken.runtime.scorers import Scorer, Scoring, check_weight
from harken.speech.tokenizer import compiled
from harken.speech.transcripts import Word, plain_form, plain_words

MAX_PHRASES, MAX_CHARACTERS = 100_000, 200
# What a word earns for each letter, and at most.
_PER_LETTER, _PER_WORD = 1.5, 10.0

# The start of a phrase that a text ends with, or None within another word; and the latest tokens,
# if they are only a part of a character.
_Place = tuple[str | None, tuple[int, ...]]
_START: _Place = "", ()


class PhraseScorer(Scorer):
    """A text earns a bonus for each letter of a phrase, and loses it if it leaves the phrase.

    It matches letters and not tokens, so every way to split a word counts. Case and punctuation
    do not.

    Args:
        tokenizer: The model's ``tokenizers.Tokenizer``.
        phrases: Up to 100,000, of up to 200 characters each.
        weight: More finds more of them, and hears more of them where they are not.
    """

    def __init__(self, tokenizer: Any, phrases: Iterable[str], *, weight: float = 1.0) -> None:
        if isinstance(phrases, str | bytes) or not isinstance(phrases, Iterable):
            raise TypeError(f"phrases must be a list of texts, got {describe(phrases)}")
        if len(phrases := list(islice(phrases, MAX_PHRASES + 1))) > MAX_PHRASES:
            raise ValueError(f"phrases may hold at most {MAX_PHRASES:,}. Keep the likeliest")
        check_weight(weight)
        self.weight, self._tokenizer = weight, compiled(tokenizer)
        self._spellings: dict[str, str] = {}
        for phrase in phrases:
            if not isinstance(phrase, str):
                raise TypeError(f"each of phrases must be a text, got {describe(phrase)}")
            if len(phrase) > MAX_CHARACTERS:
                raise ValueError(
                    f"a phrase may have {MAX_CHARACTERS} characters, got {phrase[:40]!r}..."
                )
            if words := plain_words(phrase):
                self._spellings.setdefault(" ".join(words) + " ", " ".join(phrase.split()))
        self._sorted = sorted(self._spellings)
        self._texts: dict[tuple[int, ...], str | None] = {}

    def __len__(self) -> int:
        return len(self._sorted)

    @functools.cached_property
    def _anchor(self) -> int:
        """A tokenizer drops the space before a first token, so each is decoded after this one."""
        tokens = range(self._tokenizer.get_vocab_size())
        return next((t for t in tokens if self._tokenizer.decode([t]).isalpha()), 0)

    def start(self, memory: Packed, beams: int) -> Scoring:
        return _Matching(self, len(memory), beams)

    def advance(self, place: _Place, token: int | None) -> tuple[_Place, float]:
        """Where a token leads, and what it earns. None ends the text."""
        matched, tokens = place[0], (*place[1], token or 0)
        if (text := " \0" if token is None else self._text(tokens)) is None:
            return (matched, tokens), 0.0
        matched, earned = self._read(matched, text)
        return (matched, ()), earned

    def respell(self, words: Sequence[Word]) -> list[Word]:
        """Give each run of words that is a phrase the user's spelling. The longest wins."""
        plain = ["".join(f"{part} " for part in plain_words(word.text)) for word in words]
        result, first = [], 0
        while first < len(words):
            text, stop = "", None
            for last in range(first, len(words)):
                if not (plain[last] and self._begins(text := text + plain[last])):
                    break
                if text in self._spellings and _runs_on(words[first:last], self._spellings[text]):
                    stop = last + 1
            if stop is None:
                result.append(words[first])
            else:
                result += _spelled(words[first:stop], self._spellings["".join(plain[first:stop])])
            first = stop or first + 1
        return result

    def _text(self, tokens: tuple[int, ...]) -> str | None:
        if tokens not in self._texts:
            before, both = (self._tokenizer.decode([self._anchor, *more]) for more in ((), tokens))
            unfinished = both.endswith("\N{REPLACEMENT CHARACTER}") and len(tokens) < 4
            self._texts[tokens] = None if unfinished else plain_form(both[len(before) :])
        return self._texts[tokens]

    def _begins(self, text: str) -> bool:
        place = bisect_left(self._sorted, text)
        return place < len(self._sorted) and self._sorted[place].startswith(text)

    def _read(self, matched: str | None, text: str) -> tuple[str | None, float]:
        earned = 0.0
        for character in text:
            if matched is None:
                matched = "" if character == " " else None
            elif character in " '" and matched[-1:] in ("", " "):
                continue
            elif self._begins(longer := matched + character):
                earned, matched = earned + _worth(longer) - _worth(matched), longer
            else:
                # Keep a whole phrase that it began with, and try again from the word after.
                ends = [space.end() for space in re.finditer(" ", longer)]
                whole = max((n for n in ends if longer[:n] in self._spellings), default=0)
                earned += _worth(longer[:whole]) - _worth(matched)
                matched, more = self._read("", longer[whole or ends[0] :]) if ends else (None, 0.0)
                earned += more
        return matched, earned


def _worth(text: str) -> float:
    return sum(min(_PER_LETTER * len(word), _PER_WORD) for word in text.split())


def _runs_on(words: Sequence[Word], phrase: str) -> bool:
    """Whether no punctuation after these words ends the phrase, other than its own."""
    marks = (_edges(word.text)[2] for word in words)
    return all(not mark or f"{mark} " in phrase for mark in marks)


def _edges(text: str) -> tuple[str, str, str]:
    """What comes before the first letter, from there to the last one, and after that."""
    letters = [n for n, character in enumerate(text) if plain_words(character)]
    first, stop = (letters[0], letters[-1] + 1) if letters else (0, 0)
    return text[:first], text[first:stop], text[stop:]


def _spelled(words: Sequence[Word], phrase: str) -> list[Word]:
    """The punctuation around it stays the model's. With other breaks, it becomes one word."""
    texts = (_edges(words[0].text)[0] + _edges(phrase)[1] + _edges(words[-1].text)[2]).split()
    if len(texts) == len(words):
        return [replace(word, text=text) for word, text in zip(words, texts, strict=True)]
    least = min((word.confidence for word in words if word.confidence is not None), default=None)
    return [replace(words[0], text=" ".join(texts), end=words[-1].end, confidence=least)]


class _Matching:
    def __init__(self, scorer: PhraseScorer, items: int, beams: int) -> None:
        self._advance = functools.lru_cache(maxsize=1 << 16)(scorer.advance)
        self._places, self._started = [[_START] * beams for _ in range(items)], False

    def step(self, tokens: Tensor, candidates: Tensor, grown: Tensor | None = None) -> Tensor:
        advance = self._advance
        if self._started:
            moves = torch.ones_like(tokens) if grown is None else grown
            self._places = [
                [
                    advance(place, token)[0] if new else place
                    for place, token, new in zip(*row, strict=True)
                ]
                for row in zip(self._places, tokens.tolist(), moves.tolist(), strict=True)
            ]
        self._started = True
        gains = [
            advance(place, token)[1]
            for row in zip(self._places, candidates.tolist(), strict=True)
            for place, (_, *others) in zip(*row, strict=True)
            for token in (None, *others)
        ]
        return to_device(torch.tensor(gains, device="cpu").view(candidates.shape), tokens.device)

    def select(self, parents: Tensor, items: Sequence[int] | None = None) -> None:
        rows = zip(range(len(parents)) if items is None else items, parents.tolist(), strict=True)
        self._places = [[self._places[item][parent] for parent in row] for item, row in rows]
