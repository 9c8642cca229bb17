"""What a recogniser heard, and the formats that it is written in."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from harken.core.checks import check_counts
from harken.speech.tokenizer import incremental_decoder

_CUE_PAUSE = 0.8
_SENTENCE_END = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u061f\u0964]\W*$")
# Scripts without spaces between words. In the first ones a character is a unit by itself.
_BY_CHARACTER = ("CJK", "HIRAGANA", "KATAKANA")
_UNSPACED = (*_BY_CHARACTER, "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "JAVANESE", "BALINESE")


@dataclass(frozen=True)
class Word:
    """A word with its punctuation, and its times in seconds.

    ``joined`` says that no space comes before it, as within Chinese and Thai. ``confidence`` is the
    model's probability of its least likely token.
    """

    text: str
    start: float
    end: float
    joined: bool = False
    confidence: float | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Transcript:
    """The words of one recording, its length in seconds, and its language if the model says.

    >>> transcript = Transcript((Word("R&D", 0.5, 0.9), Word("works", 1.0, 1.4)), 2.0)
    >>> print(transcript.vtt().strip())
    WEBVTT
    <BLANKLINE>
    00:00:00.500 --> 00:00:01.400
    R&amp;D works
    """

    words: tuple[Word, ...]
    duration: float
    language: str | None = None

    @property
    def text(self) -> str:
        return _join(self.words)

    def srt(self, *, max_characters: int = 42, max_seconds: float = 6.0) -> str:
        """SubRip subtitles, in cues within these limits.

        It has no escapes, so an invisible joiner breaks up what would be read as markup.
        """
        return "".join(
            f"{number}\n{_times(cue, ',')}\n{re.sub(_SRT_MARKUP, _JOINER, _join(cue))}\n\n"
            for number, cue in enumerate(_cues(self.words, max_characters, max_seconds), 1)
        )

    def vtt(self, *, max_characters: int = 42, max_seconds: float = 6.0) -> str:
        """WebVTT subtitles, in cues within these limits."""
        return "WEBVTT\n\n" + "".join(
            f"{_times(cue, '.')}\n{html.escape(_join(cue), quote=False)}\n\n"
            for cue in _cues(self.words, max_characters, max_seconds)
        )


def _cues(words: Sequence[Word], characters: int, seconds: float) -> Iterator[list[Word]]:
    """End a cue at a pause or after a sentence, and one that is full at its last punctuation."""
    check_counts(max_characters=characters)
    if not seconds > 0:
        raise ValueError(f"max_seconds must be positive, got {seconds}")

    def overflows(cue: list[Word]) -> bool:
        return len(cue) > 1 and (
            len(_join(cue)) > characters or cue[-1].end - cue[0].start > seconds
        )

    def is_long_enough(cue: list[Word]) -> bool:
        return len(_join(cue)) >= characters / 3

    cue: list[Word] = []
    for word in (part for whole in words for part in _fitting(whole, characters)):
        ended = cue and _ends_sentence(cue[-1]) and is_long_enough(cue)
        if ended or (cue and word.start - cue[-1].end > _CUE_PAUSE):
            yield cue
            cue = []
        cue.append(word)
        while overflows(cue):
            marks = [
                n
                for n in range(1, len(cue))
                if _ends_clause(cue[n - 1]) and is_long_enough(cue[:n])
            ]
            cut = max(marks, default=len(cue) - 1)
            yield cue[:cut]
            cue = cue[cut:]
    if cue:
        yield cue


def _is_title(word: Word) -> bool:
    """A capital and up to two letters before a period, such as Mrs., rarely end a sentence."""
    return len(word.text) <= 4 and word.text.istitle() and word.text.endswith(".")


def _ends_sentence(word: Word) -> bool:
    return bool(_SENTENCE_END.search(word.text)) and not _is_title(word)


def _ends_clause(word: Word) -> bool:
    return (
        bool(word.text)
        and not _is_title(word)
        and unicodedata.category(word.text[-1]).startswith("P")
    )


def _fitting(word: Word, characters: int) -> Iterator[Word]:
    """Cut a word that no cue could hold, before a letter, and share its time out."""
    text, start = word.text, 0
    while len(text) - start > characters:
        cuts = (n for n in range(start + characters, start, -1) if _may_begin(text[n], text[n - 1]))
        yield _part(word, start, stop := next(cuts, start + characters))
        start = stop
    yield _part(word, start, len(text)) if start else word


def _part(word: Word, start: int, stop: int) -> Word:
    first, last = (word.start + (word.end - word.start) * n / len(word.text) for n in (start, stop))
    return Word(word.text[start:stop], first, last, word.joined or start > 0)


_SRT_MARKUP, _JOINER = r"(?<=[<{\\])|(?<=--)(?=>)|(?<=&)(?=\S)", "\N{WORD JOINER}"


def words_from(tokenizer: Any, tokens: Iterable[tuple[int, float, float, float]]) -> list[Word]:
    """Join tokens, each with its times and its probability, to words. Special ones give none."""
    decode = incremental_decoder(tokenizer)
    words: list[Word] = []
    spaced, since, least = False, None, 1.0
    for token, start, end, chance in tokens:
        since, least = start if since is None else since, min(least, round(chance, 3))
        # A character may take several tokens.
        if (piece := decode(token)) is None:
            continue
        for place, character in enumerate(piece):
            if character.isspace() or unicodedata.category(character) == "Cc":
                spaced = True
            elif spaced or not words or _splits(character, words[-1].text[-1], place == 0):
                joined = not spaced and is_unspaced(character)
                words.append(Word(character, round(since, 3), round(end, 3), joined, least))
                spaced = False
            elif unicodedata.category(character)[0] in "LMN":
                last = words.pop()
                lowest = min(least, last.confidence or 0.0)
                words.append(
                    replace(last, text=last.text + character, end=round(end, 3), confidence=lowest)
                )
            else:
                # Punctuation takes no time, so the pause after a word is not a part of it.
                words[-1] = replace(words[-1], text=words[-1].text + character)
        since, least = None, 1.0
    return words


def split_words(text: str) -> list[Word]:
    """A text's words, without times. In a script without spaces, each syllable or character."""
    words = []
    for part in text.split():
        cuts = [n for n in range(1, len(part)) if _splits(part[n], part[n - 1], True)]
        words += [Word(part[a:b], 0.0, 0.0, a > 0) for a, b in pairwise([0, *cuts, len(part)])]
    return words


def is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED)


def _splits(character: str, before: str, begins_token: bool) -> bool:
    """Without spaces, a Chinese or Japanese character counts as a word, and elsewhere a token."""
    alone = unicodedata.name(character, "").startswith(_BY_CHARACTER)
    return is_unspaced(character) and (alone or begins_token) and _may_begin(character, before)


def _may_begin(character: str, before: str) -> bool:
    """Whether it can begin a syllable. Some Thai and Lao vowels are letters within one."""
    trailing, leading = (
        "\u0e30\u0e32\u0e33\u0eb0\u0eb2\u0eb3",
        "\u0e40\u0e41\u0e42\u0e43\u0e44\u0ec0\u0ec1\u0ec2\u0ec3\u0ec4",
    )
    stacks = unicodedata.combining(before) == 9
    return (
        character.isalpha() and character not in trailing and before not in leading and not stacks
    )


def plain_form(text: str) -> str:
    """For comparing: lower case, and a space for what parts words and around unspaced letters."""

    def plain(character: str) -> str:
        if character in "'\u2019":
            return "'"
        if unicodedata.category(character)[0] not in "LMN":
            return " "
        return f" {character} " if is_unspaced(character) else character

    return "".join(map(plain, unicodedata.normalize("NFKC", text).casefold()))


def plain_words(text: str) -> list[str]:
    return [word for part in plain_form(text).split() if (word := part.strip("'"))]


def _join(words: Sequence[Word]) -> str:
    text = "".join(("" if word.joined else " ") + word.text for word in words)
    return " ".join(text.split())


def _times(cue: Sequence[Word], mark: str) -> str:
    def stamp(time: int) -> str:
        seconds = time // 1000
        return (
            f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{mark}{time % 1000:03}"
        )

    start = round(cue[0].start * 1000)
    return f"{stamp(start)} --> {stamp(max(round(cue[-1].end * 1000), start + 1))}"
