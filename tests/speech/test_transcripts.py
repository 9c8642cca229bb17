import re
from itertools import pairwise

import pytest
import srt
import webvtt

from harken import Transcript, Word
from harken.speech.transcripts import split_words, words_from
from tests.speech.sounds import bytewise

THAI = "วันนี้อากาศดีมากเราจึงไปเดินเล่นที่สวนสาธารณะใกล้บ้าน"


def read_srt(transcript):
    cues = srt.parse(transcript.srt())
    return [(c.start.total_seconds(), c.end.total_seconds(), c.content) for c in cues]


def read_vtt(transcript):
    def seconds(stamp):
        return sum(float(part) * 60**n for n, part in enumerate(reversed(stamp.split(":"))))

    cues = webvtt.from_string(transcript.vtt())
    return [(seconds(c.start), seconds(c.end), c.text) for c in cues]


@pytest.mark.parametrize("read", [read_srt, read_vtt])
def test_subtitles_read_back(read):
    starts = [3590 + 0.4 * n + 5 * (n >= 33) for n in range(60)]
    words = tuple(Word(f"word{n}", start, start + 0.3) for n, start in enumerate(starts))
    cues = read(transcript := Transcript(words, 3700))
    assert " ".join(text for _, _, text in cues) == transcript.text
    assert all(before[1] <= after[0] for before, after in pairwise(cues))
    for start, end, text in cues:
        first, last = (words[int(text.split()[n].removeprefix("word"))] for n in (0, -1))
        assert (start, end) == pytest.approx((first.start, last.end), abs=1e-3)
        assert len(text) <= 42
        assert end - start < 3


@pytest.mark.parametrize("read", [read_srt, read_vtt])
def test_no_words_give_no_cues_and_no_cue_is_instant(read):
    assert read(Transcript((), 1.0)) == []
    assert read(Transcript((Word("a", 1, 1),), 1.0)) == [(1, 1.001, "a")]


@pytest.mark.parametrize("text", ["<i>a</i>", "R&D &amp;", "a --> b", r"{\an8}a\Nb", "a\n\n2"])
def test_markup_stays_text(text):
    transcript, plain = Transcript((Word(text, 0, 1),), 1.0), " ".join(text.split())
    assert read_vtt(transcript) == [(0, 1, plain)]
    ((_, _, content),) = read_srt(transcript)
    assert content.replace("\N{WORD JOINER}", "") == plain
    assert not re.search(r"<[/\w]|&\w|-->|\{\\|\\N", content)


def test_characters_of_several_tokens_and_scripts_without_spaces():
    tokenizer = bytewise()
    tokens = [
        (token, n, n + 1, 1 / (n + 1))
        for n, token in enumerate(tokenizer.encode("où, a你好。").ids)
    ]
    words = words_from(tokenizer, tokens)
    assert words == [
        Word("où,", 0, 3),
        Word("a", 5, 6),
        Word("你", 6, 9, True),
        Word("好。", 9, 12, True),
    ]
    assert [word.confidence for word in words] == [0.333, 0.167, 0.111, 0.083]
    assert Transcript(tuple(words), 15).text == "où, a你好。"
    for text in ("He said 你好 to me", "你好 世界", "有3个", THAI):
        words = words_from(tokenizer, [(token, 0, 1, 1) for token in tokenizer.encode(text).ids])
        assert Transcript(tuple(words), 1).text == text


@pytest.mark.parametrize("words", [split_words(THAI), [Word(THAI, 0, 5)], [Word("x" * 99, 0, 5)]])
def test_cues_keep_their_limit_without_spaces_and_begin_with_a_letter(words):
    transcript = Transcript(tuple(words), 5)
    texts = [cue.content for cue in srt.parse(transcript.srt(max_characters=20))]
    assert "".join(texts) == transcript.text
    assert all(len(text) <= 20 and text[0].isalpha() for text in texts)


def test_cues_break_at_punctuation():
    text = "I met Mrs. Hale at the station. She was late, as she always is on a Monday."
    text += " Oh. Never mind."
    words = tuple(Word(word, n / 4, n / 4 + 0.2) for n, word in enumerate(text.split()))
    assert [text for _, _, text in read_srt(Transcript(words, 9))] == [
        "I met Mrs. Hale at the station.",
        "She was late, as she always is on a",
        "Monday. Oh. Never mind.",
    ]
    narrow = srt.parse(Transcript(words, 9).srt(max_characters=33))
    assert [cue.content for cue in narrow][1:3] == [
        "She was late,",
        "as she always is on a Monday.",
    ]
