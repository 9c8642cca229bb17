import io
import struct

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import harken
from tests.speech.sounds import FORMS, RATE, cut_off, listener, speak, write

TEXT = "one two three four five one"


def heard(audio):
    return listener().transcribe(audio)[0]


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("name", "rate", "codec"), FORMS)
def test_every_form_gives_the_words_of_the_clean_file(name, rate, codec, channels, tmp_path):
    samples = speak(TEXT, rate).expand(channels, -1)
    result = heard(write(tmp_path / name, samples, rate, codec, video="video" in name))
    assert result.text == TEXT
    assert result.duration == pytest.approx(3.2, abs=0.05)
    assert result.words[-1].start == pytest.approx(2.7, abs=0.05)


@pytest.mark.parametrize("rate", [8000, 44_100, 48_000])
def test_resampling_keeps_a_tone(rate):
    def tone(rate):
        return (2 * torch.pi * 440 * torch.arange(2 * rate).double() / rate).sin().float()

    actual = harken.read_audio((tone(rate), rate))
    assert_close(actual[100:-100], tone(RATE)[100:-100], atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.flac", "flac")]
)
def test_a_cut_off_file_gives_what_it_holds(name, codec, tmp_path):
    text = heard(cut_off(write(tmp_path / name, speak(f"{TEXT} {TEXT}"), RATE, codec), 0.7)).text
    assert text.startswith("one two three")
    assert f"{TEXT} {TEXT}".startswith(f"{text} ")


def test_channels_that_cancel_give_the_speech(tmp_path):
    stereo = torch.stack([speak(TEXT), -speak(TEXT)])
    assert heard(write(tmp_path / "a.wav", stereo)).text == TEXT
    assert heard((stereo, RATE)).text == TEXT


def test_speakers_on_their_own_channels_are_both_heard():
    left, right = speak("one"), speak("two")
    assert heard((torch.block_diag(left[None], right[None]), RATE)).text == "one two"


def test_files_tensors_and_arrays_agree(tmp_path):
    samples = speak(TEXT)
    path, integers = write(tmp_path / "a.wav", samples), (samples * 32_768).short().numpy()
    arrays = [samples.double(), integers, np.stack([integers, integers], 1)]
    for audio in [path, str(path), io.BytesIO(path.read_bytes()), *((x, RATE) for x in arrays)]:
        assert_close(harken.read_audio(audio), samples, atol=1e-4, rtol=0)


def test_an_unreadable_file_is_named_with_the_cause(tmp_path):
    (tmp_path / "text.wav").write_text("Dear reader,\n" * 50)
    (tmp_path / "empty.wav").touch()
    (tmp_path / "folder.wav").mkdir()
    write(tmp_path / "mute.mp4", None, video=True)
    causes = {
        "text.wav": "not audio",
        "empty.wav": "empty",
        "absent.wav": "No such file",
        "folder.wav": "directory",
        "mute.mp4": "no sound track",
    }
    for name, cause in causes.items():
        with pytest.raises(harken.AudioError, match=f"{name}: .*{cause}"):
            harken.read_audio(tmp_path / name)


@pytest.mark.parametrize(
    ("audio", "error", "message"),
    [
        (torch.zeros(9), TypeError, "need their rate"),
        ((torch.zeros(9), 16), harken.AudioError, "rate must be"),
        ((torch.zeros(9), 16e3), TypeError, "sample_rate"),
        ((torch.full((9,), torch.nan), RATE), harken.AudioError, "NaN"),
        ((torch.zeros(2, 2, 9), RATE), ValueError, "samples must be"),
        ((torch.zeros(9).long(), RATE), TypeError, "int16"),
        (b"RIFF", TypeError, "a binary file"),
    ],
)
def test_bad_samples_are_refused(audio, error, message):
    with pytest.raises(error, match=message):
        heard(audio)


def test_rates_may_be_numpy_integers():
    samples = torch.randn(4800)
    expected = harken.read_audio((samples, 48_000), 8000)
    assert harken.read_audio((samples, np.int64(48_000)), np.int64(8000)).equal(expected)


def test_a_title_in_latin_1_does_not_matter(tmp_path):
    title = b"LIST" + struct.pack("<I4s4sI", 18, b"INFO", b"INAM", 6) + b"Caf\xe9s\0"
    form = b"fmt " + struct.pack("<IHHIIHH", 16, 1, 1, 16_000, 32_000, 2, 16)
    body = b"WAVE" + form + title + b"data" + struct.pack("<I2h", 4, 16_384, -8192)
    (tmp_path / "a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert harken.read_audio(tmp_path / "a.wav").tolist() == [0.5, -0.25]
