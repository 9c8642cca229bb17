"""The ``harken`` command."""

import dataclasses
import gc
import io
import itertools
import json
import logging
import os
import sys
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch

from harken.core.errors import Unsupported
from harken.core.extras import require
from harken.core.files import staging
from harken.runtime.freezing import freeze
from harken.speech.audio import Selection, read_blocks
from harken.speech.captions import Captions
from harken.speech.containers import AudioError
from harken.speech.transcripts import Transcript
from harken.store import load
from harken.store.cache import load_quantized
from harken.store.hub import downloads

DEFAULT_MODEL = "nvidia/parakeet-tdt-0.6b-v3"
# In int8, their word error is within 0.2 of float32's.
_ACCURATE_IN_INT8 = (DEFAULT_MODEL, "nvidia/parakeet-ctc-0.6b")
# Freezing holds the weights twice for a moment, and gains less the larger they are.
_MAX_FROZEN_BYTES = 1 << 29
_STANDARD_INPUT = Path("-")


class Format(StrEnum):
    txt = "txt"
    json = "json"
    srt = "srt"
    vtt = "vtt"


class _Style(NamedTuple):
    format: Format
    max_characters: int


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    gc.freeze()  # Searching PyTorch's many objects for cycles would take a tenth of a short run.
    try:
        command()()
    except (ModuleNotFoundError, OSError, ValueError) as error:
        _say(f"harken: {error}")
        sys.exit(2)


def command() -> Any:
    typer = require("typer", "speech")
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    def option(text: str, *names: str, **limits: Any) -> Any:
        return typer.Option(*names, help=text, **limits)

    def show_version(wanted: bool) -> None:
        if wanted:
            print("harken", metadata.version("harken"))
            raise typer.Exit

    flag = option("Print the version.", "--version", callback=show_version, is_eager=True)
    name = option("A hub name or a folder.")
    commit = option("A branch, a tag or a commit on the hub.")
    quantized = option(
        "Quantize; by default Parakeet, on a CPU that is fast at it.", show_default=False
    )
    place, form = option("Such as cpu or cuda."), option("json has the time of each word.")
    spoken = option("Whisper's; by default it is detected.")
    detector = option("Give the model only the speech.")
    sound = option("One of the sound tracks, from 0; by default the main one.", min=0)
    side = option("One channel, from 0; by default their mix.", min=0)
    length = option("The longest subtitle.", min=1)

    def root(version: Annotated[bool, flag] = False) -> None:
        pass

    def transcribe(
        files: Annotated[
            list[Path],
            typer.Argument(
                help="Audio or video files, or - for standard input.",
                readable=False,
                allow_dash=True,
            ),
        ],
        model: Annotated[str, name] = DEFAULT_MODEL,
        revision: Annotated[str | None, commit] = None,
        int8: Annotated[bool | None, quantized] = None,
        device: Annotated[str, place] = "cpu",
        format: Annotated[Format, form] = Format.txt,
        max_characters: Annotated[int, length] = 42,
        output: Annotated[Path | None, option("A folder, for one new file per input.")] = None,
        phrases: Annotated[Path | None, option("A file of words to favour, one to a line.")] = None,
        language: Annotated[str | None, spoken] = None,
        translate: Annotated[bool, option("Whisper writes English.", "--translate")] = False,
        beams: Annotated[int | None, option("Hypotheses in the search.", min=1)] = None,
        vad: Annotated[bool | None, detector] = None,
        track: Annotated[int | None, sound] = None,
        channel: Annotated[int | None, side] = None,
        live: Annotated[bool, option("Print text as the sound arrives.", "--live")] = False,
    ) -> None:
        """Write down what is said in each file."""
        if output is None and len(files) > 1 and format in (Format.srt, Format.vtt):
            raise ValueError(f"each input needs its own {format} file. Pass --output FOLDER")
        others = output, phrases, language, beams, translate, format != Format.txt
        if live and (len(files) > 1 or any(others)):
            raise ValueError("--live prints the plain text of one input, and searches greedily")
        listed = [] if phrases is None else _text(phrases).splitlines()
        if output is not None:
            output.mkdir(parents=True, exist_ok=True)
        recognizer = _recognizer(model, revision, int8, _device(device))
        if live:
            return _caption(recognizer, _audio(files[0]), Selection(track, channel))
        options = {"phrases": listed, "language": language, "beams": beams, "vad": vad}
        options |= {"task": "translate" if translate else None, "track": track, "channel": channel}
        if not _run(recognizer, files, _Style(format, max_characters), output, **options):
            raise typer.Exit(1)
        return None

    def align(
        file: Annotated[
            Path,
            typer.Argument(
                help="Audio or video, or - for standard input.", readable=False, allow_dash=True
            ),
        ],
        text: Annotated[Path, typer.Argument(help="A file of all that is said.")],
        model: Annotated[str, name] = DEFAULT_MODEL,
        revision: Annotated[str | None, commit] = None,
        int8: Annotated[bool | None, quantized] = None,
        device: Annotated[str, place] = "cpu",
        format: Annotated[Format, form] = Format.srt,
        max_characters: Annotated[int, length] = 42,
        language: Annotated[str | None, spoken] = None,
        vad: Annotated[bool | None, detector] = None,
        track: Annotated[int | None, sound] = None,
        channel: Annotated[int | None, side] = None,
    ) -> None:
        """Time the words of a known text."""
        known, options = _text(text), {"vad": vad, "track": track, "channel": channel}
        recognizer = _recognizer(model, revision, int8, _device(device))
        transcript = recognizer.align(_audio(file), known, language=language, **options)
        print(_render(transcript, file, _Style(format, max_characters)), end="")

    app.callback(help="Speech recognition on harken's blocks.")(root)
    app.command()(transcribe)
    app.command()(align)
    return app


def _recognizer(name: str, revision: str | None, int8: bool | None, device: torch.device) -> Any:
    # The hub's own bars would show even if there is nothing to fetch.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(int(not sys.stderr.isatty())))
    downloads.setLevel(logging.INFO)
    downloads.handlers = [logging.StreamHandler()]
    if int8 is None:
        features = torch.cpu.get_capabilities()
        fast = device.type == "cpu" and (features.get("avx512_vnni") or features.get("avx_vnni"))
        int8 = bool(fast) and name in _ACCURATE_IN_INT8
    model = load_quantized(name, revision) if int8 else load(name, revision=revision)
    if not hasattr(model, "transcribe"):
        raise ValueError(f"{name} is a {type(model).__name__}, which does not transcribe")
    model = model if device.type == "cpu" else model.to(device)
    small = sum(weight.nbytes for weight in model.parameters()) <= _MAX_FROZEN_BYTES
    return freeze(model) if small and not int8 else model


def _audio(file: Path) -> Any:
    return sys.stdin.buffer if file == _STANDARD_INPUT else file


def _text(file: Path) -> str:
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8")
    return text


def _caption(model: Any, audio: Any, selection: Selection) -> None:
    try:
        captions = Captions(model)
    except Unsupported:
        raise ValueError("--live needs a model that streams, such as Nemotron's") from None
    weight = next(model.parameters())
    for block in read_blocks(audio, model.sample_rate, selection, live=True):
        print(_printable(captions.push(block.samples.to(weight))), end="", flush=True)
    print(_printable(captions.flush()))


def _run(model: Any, files: list[Path], style: _Style, output: Path | None, **options: Any) -> bool:
    """Say whether every file could be read."""
    rich, fine, heard = require("rich.progress", "speech"), True, 0.0
    console = require("rich.console", "speech").Console(stderr=True, markup=False)
    hidden = not sys.stderr.isatty()
    with rich.Progress(
        console=console, transient=True, disable=hidden, redirect_stdout=False
    ) as bar:
        task = bar.add_task("Transcribing", total=len(files) if len(files) > 1 else None)

        def progress(seconds: float) -> None:
            nonlocal heard
            heard += seconds
            bar.update(task, description=f"Transcribed {heard / 60:.1f} min")

        results = model.transcribe_each(map(_audio, files), progress=progress, **options)
        for file, result in zip(files, results, strict=True):
            bar.stop()
            if isinstance(result, AudioError):
                _say(f"harken: {result}")
                fine = False
            elif output is not None:
                print(
                    _printable(
                        str(_write(_render(result, file, style), file, style.format, output))
                    )
                )
            else:
                label = (
                    f"{_printable(str(file))}\t" if style.format == "txt" and len(files) > 1 else ""
                )
                print(label + _render(result, file, style), end="", flush=True)
            bar.advance(task)
            bar.start()
    return fine


def _render(transcript: Transcript, file: Path, style: _Style) -> str:
    if style.format == Format.json:
        entries = {"file": str(file), "text": transcript.text} | dataclasses.asdict(transcript)
        return json.dumps(entries) + "\n"
    if style.format == Format.txt:
        return transcript.text + "\n"
    return getattr(transcript, style.format)(max_characters=style.max_characters)


def _write(text: str, file: Path, format: Format, folder: Path) -> Path:
    """The whole file or none. No file is overwritten: a name that is taken gets a number."""
    stem = "stdin" if file == _STANDARD_INPUT else file.stem
    with staging(folder / ".harken-writing") as scratch:
        (scratch / "file").write_text(text, "utf-8")
        numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        paths = (folder / f"{stem}{number}.{format}" for number in numbers)
        return (scratch / "file").rename(next(path for path in paths if not os.path.lexists(path)))


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"--device {name}: {str(error).splitlines()[0]}") from None


def _say(message: str) -> None:
    print(_printable(message), file=sys.stderr)


def _printable(text: str) -> str:
    """One line, with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
