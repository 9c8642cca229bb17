import random
from itertools import pairwise

import pytest
import torch

import harken
from harken.speech.audio import Block
from harken.speech.segments import Segment, joined, segments
from harken.speech.timing import on_recordings_clock
from harken.speech.whisper import is_invented, without_loop
from tests.speech.sounds import RATE, WORDS, listener, silence, speak


def noise(seconds, slope=0.0):
    """White with a slope of 0, pink with 0.5, and a rumble with 1."""
    spectrum = torch.fft.rfft(torch.randn(round(seconds * RATE)))
    hertz = (torch.arange(len(spectrum)) / seconds).clamp(min=20)
    samples = torch.fft.irfft(spectrum / hertz**slope)
    return 0.01 * samples / samples.std()


def story(count):
    return " ".join(random.Random(count).choices(WORDS, k=count))


def test_the_shortest_clips_leave_the_batch_whole():
    clips = [speak("two")[3_200:][:length] for length in (0, 1, 399, 1_920)]
    results = listener().transcribe([*clips, speak("one five")], sample_rate=RATE)
    assert [result.text for result in results] == ["", "", "", "two", "one five"]
    assert [round(result.duration * RATE) for result in results[:4]] == [0, 1, 399, 1_920]


@pytest.mark.parametrize(
    ("count", "score", "truncated", "no_speech", "expected"),
    [
        (3, -0.5, False, 0.83, True),
        (99, -0.1, True, 0.65, True),
        (20, -1.5, False, 0.65, True),
        (20, -0.5, False, 0.9, False),
        (2, -0.9, False, 0.65, False),
        (2, -1.5, False, 0.1, False),
    ],
)
def test_whisper_is_doubted_only_where_it_doubts_the_speech(
    count, score, truncated, no_speech, expected
):
    assert is_invented(harken.Hypothesis([1] * count, score, truncated), no_speech) == expected


@pytest.mark.parametrize("pause", [0.045, 0.2, 1.3])
def test_a_long_recording_has_every_word_once_and_on_time(pause):
    text = story(round(150 / (0.3 + pause)))
    (result,) = listener().transcribe((speak(text, pause=pause), RATE))
    assert result.text == text
    starts = [pause + index * (0.3 + pause) for index in range(len(result.words))]
    assert [word.start for word in result.words] == pytest.approx(starts, abs=0.03)
    assert [word.end - 0.3 for word in result.words] == pytest.approx(starts, abs=0.03)


def test_an_hour_is_cut_as_it_is_read():
    read, stops = 0, [0]

    def blocks():
        nonlocal read
        for second in range(3600):
            read += 1000
            yield Block(1000 * second, torch.randn(1000))

    for part in segments(blocks(), sample_rate=1000, longest=30_000, context=2000, step=80):
        assert part.start == stops[-1]
        assert len(part.samples) <= 34_000
        assert read - part.offset <= 35_000
        stops.append(part.stop)
    assert stops[-1] == 3_600_000


def test_cuts_fall_in_pauses():
    samples = torch.cat([torch.cat([noise(6.6), silence(0.4)]) for _ in range(15)])
    options = {"sample_rate": RATE, "longest": 30 * RATE, "context": 0, "step": 320}
    parts = list(segments([Block(0, samples)], **options))
    assert len(parts) > 3
    assert all(a.stop == b.start and a.stop / RATE % 7 > 6.6 for a, b in pairwise(parts))


@pytest.mark.parametrize("batch_seconds", [None, 0.1, 8])
def test_results_keep_the_order_and_batches_the_budget(batch_seconds):
    texts, model, sizes = [story(count) for count in (9, 0, 1, 90, 3, 0, 5)], listener(), []
    model.encoder.register_forward_pre_hook(lambda _, args: sizes.append(args[0].lengths))
    results = model.transcribe(map(speak, texts), sample_rate=RATE, batch_seconds=batch_seconds)
    assert [result.text for result in results] == texts
    assert all(len(n) == 1 or n.sum() <= 50 * (batch_seconds or 30) for n in sizes)


def test_an_error_takes_its_files_place_or_comes_before_any_work(tmp_path):
    model, inputs = listener(), [(speak("one"), RATE), tmp_path / "a.wav", (speak("two"), RATE)]
    first, error, last = model.transcribe_each(inputs)
    assert (first.text, type(error), last.text) == ("one", harken.AudioError, "two")
    model.encoder.register_forward_pre_hook(lambda *_: pytest.fail("it began"))
    with pytest.raises(harken.AudioError, match=r"a\.wav"):
        model.transcribe(inputs, batch_seconds=0.1)


def test_one_name_is_one_recording(tmp_path):
    assert len(list(listener().transcribe_each(str(tmp_path / "a.wav")))) == 1


def test_a_model_in_training_stays_so():
    model = listener().train()
    assert model.transcribe((speak("one"), RATE))[0].text == "one"
    assert all(part.training for part in model.modules())


@pytest.mark.parametrize(
    "options", [{"language": "en"}, {"task": "translate"}, {"beams": 0}, {"batch_seconds": 0}]
)
def test_options_that_do_not_apply_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        listener().transcribe([], **options)


@pytest.mark.parametrize(
    ("tokens", "kept"),
    [([1, 2, 7, 7, 7, 7], 3), ([1, 2, 3, 2, 3, 2, 3, 2], 3), ([1, 2, 3, 2, 3], 5), ([], 0)],
)
def test_a_loop_is_cut_after_its_first_turn(tokens, kept):
    assert without_loop(tokens) == tokens[:kept]


@pytest.mark.parametrize("beams", [1, 4])
def test_the_model_hears_speech_alone_and_times_stay_the_recordings(beams):
    model, sizes = listener(), []
    model.encoder.register_forward_pre_hook(lambda _, args: sizes.extend(args[0].layout.sizes))
    samples = torch.cat(
        [silence(40), speak("one two"), silence(33), speak("three") / 300, silence(9)]
    )
    (result,) = model.transcribe((samples, RATE), beams=beams)
    assert (result.text, result.duration) == ("one two three", len(samples) / RATE)
    assert [word.start for word in result.words] == pytest.approx([40.2, 40.7, 74.4], abs=0.03)
    assert all(0 < word.confidence <= 1 for word in result.words)
    assert sum(sizes) < 50 * 4


def test_a_faint_speaker_after_a_loud_one_is_raised():
    samples = torch.cat([speak(story(8)), speak(story(9)) / 100])
    assert listener().transcribe((samples, RATE))[0].text == f"{story(8)} {story(9)}"
    assert listener().transcribe((samples, RATE), vad=False)[0].text == story(8)


def test_joined_stretches_give_their_pauses_back():
    parts = [Segment(silence(2), n * RATE, n * RATE, (n + 2) * RATE) for n in (5, 20, 50)]
    first, second = joined(parts, 5 * RATE)
    words = [harken.Word("a", 5.5, 7.1), harken.Word("b", 7.5, 8)]
    timed = on_recordings_clock(words, first, RATE)
    assert [(word.start, word.end) for word in timed] == [(5.5, 7), (20.5, 21)]
    assert (len(first.samples), second.offset) == (4 * RATE, 50 * RATE)


def test_a_known_text_gets_the_times_of_its_words():
    samples = torch.cat([speak("one two three"), silence(50), speak("four five one two")])
    text = "One, too — three!\nFour five (well) one two."
    result = listener().align((samples, RATE), text)
    assert result.text == " ".join(text.split())
    starts = {word.text: word.start for word in result.words}
    expected = {"One,": 0.2, "too": 0.7, "three!": 1.2, "Four": 51.9, "five": 52.4, "two.": 53.4}
    assert {text: starts[text] for text in expected} == pytest.approx(expected, abs=0.03)
    assert all(a.start <= a.end <= b.start for a, b in pairwise(result.words))
    assert [word.confidence for word in result.words[:2]] == [1, 0.667]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A quite different story about much else", "does not fit"),
        ("one two three " * 50, "does not fit"),
        ("one", "does not fit"),
        (" ... ", "no word"),
        ("a " * 600_000, "in parts"),
    ],
    ids=range(5),
)
def test_a_text_that_cannot_fit_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        listener().align((speak("one two three four"), RATE), text)


def test_a_greedy_search_refuses_nan_instead_of_hearing_nothing():
    with pytest.raises(ValueError, match="NaN"):
        listener().search(torch.full((1, 3200), torch.nan))
