"""Times for the words of a known text, from those of the words that a model heard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from harken.core.checks import check_instance
from harken.core.extras import require
from harken.speech.transcripts import Word, plain_words, split_words

MAX_CHARACTERS = 1_000_000
# Unrelated texts of one language agree in about a quarter of their letters.
_LEAST_AGREEMENT = 0.5


def known_words(text: str) -> list[Word]:
    check_instance("text", text, str, "the words that are said, as one string")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"text may have {MAX_CHARACTERS:,} characters. Align it in parts")
    if not plain_words(text):
        raise ValueError("text holds no word")
    return split_words(text)


def timed(known: Sequence[Word], heard: Sequence[Word]) -> list[Word]:
    """Pair the letters of both by the fewest edits, in linear memory.

    A word's confidence is the share of its letters that were heard.
    """
    levenshtein = require("rapidfuzz.distance", "speech").Levenshtein
    (ours, owners), (theirs, sources) = _letters(known), _letters(heard)
    pairs: list[list[tuple[int, int, int]]] = [[] for _ in known]
    equal = [0] * len(known)
    for edit in levenshtein.opcodes(ours, theirs, score_hint=len(ours) // 8):
        places = range(edit.src_start, edit.src_end), range(edit.dest_start, edit.dest_end)
        for own, other in zip(*places, strict=False):
            if " " not in (ours[own], theirs[other]):
                pairs[owners[own][0]].append(sources[other])
                equal[owners[own][0]] += edit.tag == "equal"
    letters = [len(text.replace(" ", "")) for text in (ours, theirs)]
    if sum(equal) < _LEAST_AGREEMENT * max(letters):
        raise ValueError(
            f"text does not fit the sound: it has {letters[0]:,} letters, {letters[1]:,} were "
            f"heard, and {sum(equal):,} agree. Pass all that is said, and no more"
        )
    result, end = [], min((word.start for word in heard), default=0.0)
    for word, paired, count in zip(known, pairs, equal, strict=True):
        start, stop = _span(paired, heard) if paired else (end, end)
        start = max(round(start, 3), end)
        end, size = max(round(stop, 3), start), len("".join(plain_words(word.text)))
        result.append(
            replace(word, start=start, end=end, confidence=round(count / size, 3) if size else 1.0)
        )
    return result


def _letters(words: Sequence[Word]) -> tuple[str, list[tuple[int, int, int]]]:
    """The words' letters with spaces between, and for each its word, its place and their count."""
    texts = ["".join(plain_words(word.text)) for word in words]
    places = [
        (n, place, len(text))
        for n, text in enumerate(texts)
        if text
        for place in range(len(text) + 1)
    ]
    return "".join(f"{text} " for text in texts if text), places


def _span(letters: list[tuple[int, int, int]], heard: Sequence[Word]) -> tuple[float, float]:
    """A stray letter in a neighbouring word, which may lie across a pause, does not count."""
    counts = Counter(word for word, _, _ in letters)
    kept = [letter for letter in letters if 2 * counts[letter[0]] >= max(counts.values())]

    def time(word: int, place: int, size: int) -> float:
        return heard[word].start + (heard[word].end - heard[word].start) * place / size

    (word, place, size), first = kept[-1], kept[0]
    return time(*first), time(word, place + 1, size)
