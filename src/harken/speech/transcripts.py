"""What a recogniser heard, and the formats that it is written in."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harken.core.extras import require

_CUE_CHARACTERS, _CUE_SECONDS, _CUE_PAUSE = 42, 6.0, 0.8


@dataclass(frozen=True)
class Word:
    """A word with its punctuation, and its times in seconds.

    ``joined`` says that no space comes before it, as within Chinese and Japanese.
    """

    text: str
    start: float
    end: float
    joined: bool = False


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

    def srt(self) -> str:
        """SubRip has no escapes, so an invisible joiner breaks up what would be read as markup."""
        return "".join(
            f"{number}\n{_times(cue, ',')}\n{re.sub(_SRT_MARKUP, _JOINER, _join(cue))}\n\n"
            for number, cue in enumerate(self._cues(), 1)
        )

    def vtt(self) -> str:
        cues = (f"{_times(c, '.')}\n{html.escape(_join(c), quote=False)}\n\n" for c in self._cues())
        return "WEBVTT\n\n" + "".join(cues)

    def _cues(self) -> Iterator[list[Word]]:
        cue: list[Word] = []
        for word in self.words:
            if cue and (
                len(_join([*cue, word])) > _CUE_CHARACTERS
                or word.end - cue[0].start > _CUE_SECONDS
                or word.start - cue[-1].end > _CUE_PAUSE
            ):
                yield cue
                cue = []
            cue.append(word)
        if cue:
            yield cue


_SRT_MARKUP, _JOINER = r"(?<=[<{\\])|(?<=--)(?=>)|(?<=&)(?=\S)", "\N{WORD JOINER}"


def words_from(tokenizer: Any, tokens: Iterable[tuple[int, float, float]]) -> list[Word]:
    """Join tokens, each with its start and end, to words. Special tokens give no text."""
    decoder = require("tokenizers.decoders", "speech").DecodeStream(skip_special_tokens=True)
    words: list[Word] = []
    spaced, since = False, None
    for token, start, end in tokens:
        since = start if since is None else since
        # A character may take several tokens.
        if (piece := decoder.step(tokenizer, token)) is None:
            continue
        for character in piece:
            if character.isspace() or unicodedata.category(character) == "Cc":
                spaced = True
            elif spaced or not words or (_is_unspaced(character) and character.isalpha()):
                joined = not spaced and _is_unspaced(character)
                words.append(Word(character, round(since, 3), round(end, 3), joined))
                spaced = False
            else:
                # Punctuation takes no time, so the pause after a word is not a part of it.
                last = words.pop()
                stop = round(end, 3) if character.isalnum() else last.end
                words.append(replace(last, text=last.text + character, end=stop))
        since = None
    return words


def _is_unspaced(character: str) -> bool:
    """Chinese and Japanese have no spaces, so each of their characters counts as a word."""
    return unicodedata.name(character, "").startswith(("CJK", "HIRAGANA", "KATAKANA"))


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
