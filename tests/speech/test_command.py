import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import srt
import torch
import webvtt

import harken
from harken import cli
from harken.store import cache
from tests.speech.sounds import listener, speak, write


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The status, the output and the lines of errors. The default model is the scripted one."""

    def load(name, **options):
        return listener() if name == cli.DEFAULT_MODEL else harken.load(name, **options)

    def run(*arguments, command="transcribe"):
        monkeypatch.setattr(sys, "argv", ["harken", command, *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output, errors = capsys.readouterr()
        return stop.value.code, output, errors.splitlines()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "load", load)
    monkeypatch.setattr(cli, "load_quantized", lambda name, _: harken.quantize(load(name)))
    write("a.wav", speak("one two"))
    write("a.flac", speak("three <b>R&D</b>"), codec="flac")
    return run


@pytest.mark.parametrize("options", [[], ["--int8"], ["--no-int8", "--no-vad", "--beams", "2"]])
def test_one_file_gives_its_text_alone(run, options):
    assert run("a.flac", *options) == (0, "three <b>R&D</b>\n", [])


def test_a_bad_file_gets_one_line_and_the_others_are_done(run):
    Path("text.wav").write_text("Dear reader,\n" * 50)
    Path("empty.wav").touch()
    status, output, errors = run("text.wav", "a.wav", "empty.wav", "a.flac", "absent\n.wav")
    assert (status, output) == (1, "a.wav\tone two\na.flac\tthree <b>R&D</b>\n")
    assert [line.split(": ")[1] for line in errors] == ["text.wav", "empty.wav", r"absent\n.wav"]


def test_json_is_a_line_for_each_file(run):
    first, second = map(json.loads, run("a.wav", "a.flac", "--format", "json")[1].splitlines())
    assert (first["file"], first["duration"], second["text"]) == ("a.wav", 1.2, "three <b>R&D</b>")
    assert first["words"][1] == pytest.approx(
        {"text": "two", "start": 0.7, "end": 1.0, "joined": False, "confidence": 1}, abs=0.03
    )


def test_subtitles_read_back(run):
    assert [cue.content for cue in srt.parse(run("a.wav", "--format", "srt")[1])] == ["one two"]
    assert run("a.wav", "--format", "vtt", "--output", "new/folder")[0] == 0
    assert [cue.text for cue in webvtt.read("new/folder/a.vtt")] == ["one two"]


def test_no_output_is_overwritten(run):
    Path("a.txt").write_text("mine")
    assert run("a.wav", "a.flac", "--output", ".") == (0, "a-2.txt\na-3.txt\n", [])
    texts = [Path(name).read_text() for name in ("a.txt", "a-2.txt", "a-3.txt")]
    assert texts == ["mine", "one two\n", "three <b>R&D</b>\n"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.flac --format srt", "--output"),
        ("--output a.flac", "a.flac"),
        ("--device abacus", "--device abacus"),
        ("--language de", "language"),
        ("--phrases a.wav", "not UTF-8"),
        ("--phrases absent", "absent"),
        ("--live --format srt", "--live prints"),
        ("--model layer --revision main", "is a folder"),
        ("--model ./absent", "no folder"),
        ("--model other", "'bert' model"),
        ("--model layer", "does not transcribe"),
    ],
)
def test_a_bad_option_gets_one_line(run, arguments, message):
    harken.save(harken.FeedForward(dim=4), "layer")
    Path("other").mkdir()
    Path("other/config.json").write_text('{"model_type": "bert"}')
    status, output, (error,) = run("a.wav", *arguments.split())
    assert (status, output) == (2, "")
    assert message in error


def test_a_write_that_fails_leaves_no_file(run):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        status, _, (error,) = run("a.flac", "--format", "srt", "--output", "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, list(Path("out").iterdir())) == (2, [])
    assert "too large" in error


def test_standard_input_phrases_and_text_in_utf_8_under_any_locale(run, monkeypatch):
    Path("names.txt").write_text("\n ONE\N{EM DASH}Two \r\n", "utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("a.wav").read_bytes())))
    with monkeypatch.context() as patch:
        patch.setattr(
            sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
        )
        assert run("-", "--phrases", "names.txt")[0] == 0
    assert output.buffer.getvalue().decode().strip() == "ONE\N{EM DASH}Two"


def test_align_writes_subtitles_of_the_given_text(run):
    Path("text.txt").write_text("One, two!")
    (cue,) = srt.parse(run("a.wav", "text.txt", command="align")[1])
    assert (cue.content, cue.start.total_seconds()) == ("One, two!", pytest.approx(0.2, abs=0.03))


def test_the_version(run):
    assert run(command="--version")[1].startswith("harken 0.")


def small_recognizer(window=None):
    frontend = torch.nn.Sequential(harken.LogMel(), harken.Linear(80, 64))
    encoder = harken.TransformerEncoder(dim=64, num_layers=1, num_heads=2, window=window)
    parts = {"frontend": frontend, "encoder": encoder, "tokenizer": listener().tokenizer}
    return harken.CTCRecognizer(**parts, vocab_size=7).eval()


def test_live_captions_equal_the_offline_text_or_need_a_model_that_streams(run):
    harken.save(small_recognizer(harken.Window.chunked(4, 2)), "streams")
    harken.save(small_recognizer(), "offline")
    status, output, _ = run("a.wav", "--model", "streams", "--live")
    assert (status, output) == run("a.wav", "--model", "streams", "--no-vad")[:2]
    assert output.strip()
    assert "needs a model that streams" in run("a.wav", "--model", "offline", "--live")[2][0]


def test_the_quantized_copy_is_kept_and_made_again_if_damaged_or_outdated(tmp_path, monkeypatch):
    made, folder, x = [], tmp_path / "model", torch.randn(1, 800)
    monkeypatch.setenv("HARKEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "quantize", lambda model: made.append(1) or harken.quantize(model))

    def runs_of_quantize(threads=1):
        made.clear()
        with ThreadPoolExecutor(threads) as pool:
            for loaded in pool.map(cache.load_quantized, [str(folder)] * threads):
                assert loaded(x)[0].equal(harken.quantize(model)(x)[0])
        return len(made)

    harken.save(model := small_recognizer(), folder)
    assert runs_of_quantize(threads=4) >= 1
    assert runs_of_quantize() == 0
    for pattern in ("weights-*", "harken.json"):
        (file,) = (tmp_path / "cache").rglob(pattern)
        file.write_bytes(file.read_bytes()[:-9] + bytes(9))
        assert (runs_of_quantize(), runs_of_quantize()) == (1, 0)
    harken.save(model := small_recognizer(), folder)
    assert runs_of_quantize() == 1
    assert len(list((tmp_path / "cache").rglob("weights-*"))) == 1
    monkeypatch.setenv("HARKEN_CACHE", str(folder / "harken.json"))
    assert runs_of_quantize() == 1
