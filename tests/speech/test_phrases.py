import pytest
import torch

import harken
from harken import Word
from harken.speech.phrases import MAX_PHRASES
from tests.speech.sounds import RATE, bytewise, listener, speak

PHRASES = ["New York", "New York Times", "Yorkshire", "Zoë", "O'Neil", "東京", "anon", "up"]


@pytest.mark.parametrize(
    ("text", "earned"),
    [
        ("new york", 4.5 + 6),
        ("In NEW-YORK, then", 4.5 + 6),
        ("new york times", 4.5 + 6 + 7.5),
        ("new york tim", 4.5 + 6),
        ("new new york up", 4.5 + 6 + 3),
        ("new yorkshire", 10),
        ("new", 0),
        ("canon anonymous", 0),
        ("zoe\N{COMBINING DIAERESIS} zoë.", 4.5),
        ("o\N{RIGHT SINGLE QUOTATION MARK}neil", 9),
        ("在東京的", 3),
    ],
)
def test_a_text_keeps_the_bonus_of_its_whole_phrases_only(text, earned):
    tokenizer = bytewise()
    scoring = harken.PhraseScorer(tokenizer, PHRASES).start(harken.pack(torch.ones(1, 1, 1)), 1)
    tokens, total = tokenizer.encode(text).ids, 0.0
    for last, token in zip([0, *tokens], [*tokens, None], strict=True):
        gains = scoring.step(torch.tensor([[last]]), torch.tensor([[[0, token or 0]]]))
        total += gains[0, 0, int(token is not None)].item()
    assert total == earned


def test_matches_are_spelled_as_the_user_did():
    scorer = harken.PhraseScorer(bytewise(), [*PHRASES, "Coca-Cola", "C++"])
    heard = '"new york, yorkshire." coca cola! new york times c newer'.split()  # noqa: SIM905
    words = scorer.respell([Word(text, n, n + 1) for n, text in enumerate(heard)])
    assert (
        harken.Transcript(words, 9).text
        == '"New York, Yorkshire." Coca-Cola! New York Times C newer'
    )
    assert (words[3].start, words[3].end) == (3, 5)


@pytest.mark.parametrize(
    ("phrase", "text"),
    [
        ("Silly!", "so Silly."),
        ("C++", "vitamin C and C#."),
        ("Acme Inc.", "at Acme Inc., we"),
        ("3.5", "rooms 3, 5"),
        ("e-mail", "Plan E. Mail it."),
        ("St. Louis", "in St. Louis."),
    ],
)
def test_spelling_keeps_the_models_punctuation(phrase, text):
    words = [Word(part, 0, 1) for part in text.split()]
    assert harken.PhraseScorer(bytewise(), [phrase]).respell(words) == words


def test_a_phrase_decides_between_words_that_sound_alike():
    # The second word lasts one frame, which leaves no room for two.
    model, samples = listener(), torch.cat([speak("one"), speak("two")[3200:3520]])
    model.head.weight.data[3] = 0.99 * model.head.weight.data[2]
    assert model.transcribe((samples, RATE))[0].text == "one two"
    assert model.transcribe((samples, RATE), phrases=["One Three"])[0].text == "One Three"
    assert model.transcribe((samples, RATE), phrases=["one five"])[0].text == "one two"


@pytest.mark.parametrize(
    ("phrases", "message"),
    [
        ("New York", "list of texts"),
        ([3], "must be a text"),
        (["a" * 201], "200 characters"),
        (["a"] * (MAX_PHRASES + 1), "at most"),
    ],
    ids=range(4),
)
def test_bad_phrases_are_named(phrases, message):
    with pytest.raises((TypeError, ValueError), match=message):
        listener().transcribe([], phrases=phrases)
