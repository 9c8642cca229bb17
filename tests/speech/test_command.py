import json
import sys
from pathlib import Path

import pytest
import srt
import webvtt

import harken
from harken import cli
from tests.speech.sounds import listener, speak, write


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """The status, the output and the lines of errors. The default model is the scripted one."""

    def load(name, **options):
        return listener() if name == cli.DEFAULT_MODEL else harken.load(name, **options)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["harken", "transcribe", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output, errors = capsys.readouterr()
        return stop.value.code, output, errors.splitlines()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "load", load)
    write("a.wav", speak("one two"))
    write("a.flac", speak("three <b>R&D</b>"), codec="flac")
    return run


@pytest.mark.parametrize("options", [[], ["--int8"]])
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
    assert first["words"][1] == {"text": "two", "start": 0.7, "end": 1.0, "joined": False}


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
