import io
import itertools
import struct
import subprocess
import sys

import av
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


def timed_file(path, pieces, video=False, tracks=1):
    """Each piece is samples with their time. Later tracks hold them backwards."""
    with av.open(str(path), "w") as file:
        picture = file.add_stream("mpeg4", 10, width=16, height=16) if video else None
        sounds = [file.add_stream("pcm_s16le", RATE, layout="mono") for _ in range(tracks)]
        if picture is not None:
            file.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode(None)])
        for (time, samples), (track, sound) in itertools.product(pieces, enumerate(sounds)):
            for index, piece in enumerate((samples.flip(0) if track else samples).split(800)):
                frame = av.AudioFrame.from_ndarray(piece[None].contiguous().numpy(), "flt", "mono")
                frame.sample_rate, frame.pts = RATE, round(time * RATE) + 800 * index
                file.mux(sound.encode(frame))
    return path


@pytest.mark.parametrize(("video", "start"), [(True, 5.1), (False, 0.2)])
def test_times_count_from_the_containers_own_start(video, start, tmp_path):
    result = heard(timed_file(tmp_path / "a.mkv", [(4.9, speak("one two"))], video))
    assert result.words[0].start == pytest.approx(start, abs=0.03)


@pytest.mark.parametrize("later", [11.2, 3e6])
def test_words_after_lost_packets_keep_their_times(later, tmp_path):
    path = timed_file(tmp_path / "a.mkv", [(0, speak("one two")), (later, speak("three"))])
    assert [word.start for word in heard(path).words] == pytest.approx(
        [0.2, 0.7, later + 0.2], abs=0.03
    )
    assert len(harken.read_audio(path)) == round(1.9 * RATE)


def test_a_track_and_a_channel_can_be_chosen(tmp_path):
    path = timed_file(tmp_path / "a.mkv", [(0, speak("one two"))], tracks=2)
    assert [listener().transcribe(path, track=n)[0].text for n in (0, 1)] == ["one two", "two one"]
    for rate in (RATE, 8000):
        stereo = torch.stack([speak("one", rate), speak("two", rate)])
        for audio in write(tmp_path / "a.wav", stereo, rate), (stereo, rate):
            assert listener().transcribe(audio, channel=1)[0].text == "two"
    for options in {"track": 2}, {"channel": 1}:
        with pytest.raises(harken.AudioError, match=r"a\.mkv: its .* are 0 to"):
            harken.read_audio(path, **options)


@pytest.mark.parametrize("codec", ["flac", "libopus"])
def test_joined_ogg_files_give_all_of_their_sound_or_are_refused(codec, tmp_path):
    first = write(tmp_path / "a.ogg", speak(TEXT, 48_000), 48_000, codec)
    second = write(tmp_path / "b.ogg", speak(TEXT).expand(2, -1), RATE, codec)
    (tmp_path / "both.ogg").write_bytes(first.read_bytes() + second.read_bytes())
    (result,) = listener().transcribe_each(tmp_path / "both.ogg")
    assert (
        "both.ogg: " in str(result)
        if isinstance(result, harken.AudioError)
        else result.text == f"{TEXT} {TEXT}"
    )


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.wav", "pcm_s16le")])
def test_a_pipe_gives_the_files_samples(name, codec, tmp_path):
    path = write(tmp_path / name, speak(" ".join([TEXT] * 8)), RATE, codec)
    script = "import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read())"
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as process:
        assert harken.read_audio(process.stdout).equal(harken.read_audio(path))


@pytest.mark.parametrize(
    ("order", "channels", "cause"), [(">", 1, "big-endian"), ("<", 65, "64 channels")]
)
def test_a_wav_that_cannot_be_read_right_is_named(order, channels, cause, tmp_path):
    form = struct.pack(
        f"{order}IHHIIHH", 16, 1, channels, RATE, 2 * channels * RATE, 2 * channels, 16
    )
    body = b"WAVEfmt " + form + b"data" + struct.pack(f"{order}I", 13_000) + bytes(13_000)
    head = b"RIFX" if order == ">" else b"RIFF"
    (tmp_path / "a.wav").write_bytes(head + struct.pack(f"{order}I", len(body)) + body)
    with pytest.raises(harken.AudioError, match=f"a.wav: .*{cause}"):
        harken.read_audio(tmp_path / "a.wav")
