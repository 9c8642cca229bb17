import pytest
import torch

from harken import Word
from harken.speech.alignment import align
from harken.speech.segments import Segment
from harken.speech.timing import fitted
from tests.speech.sounds import RATE, speak

# Within a segment that begins at 10 s.
TRUE = [(11.0, 11.3), (12.3, 12.6), (13.6, 13.9)]
GUESSES = {
    "right": TRUE,
    "with the pauses before": [(10.0, 11.3), (11.3, 12.6), (12.6, 13.9)],
    "with the pauses after": [(11.0, 12.3), (12.3, 13.6), (13.6, 14.9)],
    "with a part of a neighbour": [(10.0, 11.2), (11.2, 13.64), (13.64, 14.9)],
    "brief": [(11.08, 11.16), (12.3, 12.38), (13.8, 13.88)],
}


def fit(times, samples):
    segment = Segment(samples, 10 * RATE, 10 * RATE, 10 * RATE + len(samples))
    return [(w.start, w.end) for w in fitted([Word("a", *t) for t in times], segment, RATE)]


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("guess", GUESSES)
def test_words_take_their_sound_and_no_pause(guess, noise):
    samples = speak("one two three", pause=1)
    assert fit(GUESSES[guess], samples + noise * torch.randn_like(samples)) == TRUE


def test_words_in_unbroken_sound_do_not_overlap():
    times = fit(
        [(10.0, 10.1), (10.3, 10.3), (10.3, 10.4), (10.7, 10.8)], speak("one " * 3, pause=0)
    )
    edges = [edge for pair in times for edge in pair]
    assert edges == sorted(edges)
    assert 10 <= edges[0] < edges[-1] <= 10.9


@pytest.mark.parametrize("noise", [0, 0.03])
def test_a_word_in_a_pause_stays(noise):
    samples = speak("one", pause=1)
    assert fit([(10.4, 10.5)], samples + noise * torch.randn_like(samples)) == [(10.4, 10.5)]


def test_tokens_start_where_their_attention_does():
    owners = torch.arange(4).repeat_interleave(torch.tensor([10, 25, 8, 17]))
    weights = (owners == torch.arange(-1, 4)[:, None]) + 0.05 * torch.rand(2, 5, 60)
    assert align(weights, 1)[1:] == [10, 35, 43]
