"""The ``harken`` command."""

import dataclasses
import itertools
import json
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch

from harken.core.extras import require
from harken.core.files import staging
from harken.runtime.freezing import freeze, quantize
from harken.speech.audio import AudioError
from harken.speech.transcripts import Transcript
from harken.store import load

DEFAULT_MODEL = "nvidia/parakeet-ctc-0.6b"
# Freezing holds the weights twice for a moment, and gains less the larger they are.
_MAX_FROZEN_BYTES = 1 << 29


class Format(StrEnum):
    txt = "txt"
    json = "json"
    srt = "srt"
    vtt = "vtt"


def main() -> None:
    try:
        command()()
    except (ModuleNotFoundError, OSError, ValueError) as error:
        _say(f"harken: {error}")
        sys.exit(2)


def command() -> Any:
    typer = require("typer", "speech")
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Speech recognition on harken's blocks.")(lambda: None)

    def option(text: str) -> Any:
        return typer.Option(help=text)

    def transcribe(
        files: Annotated[list[Path], typer.Argument(help="Audio or video files.", readable=False)],
        model: Annotated[str, option("A hub name or a folder.")] = DEFAULT_MODEL,
        int8: Annotated[bool, typer.Option("--int8", help="Quantize, for speed on a CPU.")] = False,
        device: Annotated[str, option("Such as cpu or cuda.")] = "cpu",
        format: Annotated[Format, option("json has the time of each word.")] = Format.txt,
        output: Annotated[Path | None, option("A folder, for one new file per input.")] = None,
        language: Annotated[str | None, option("Whisper's; by default it is detected.")] = None,
        beams: Annotated[int, typer.Option(help="Hypotheses in the search.", min=1)] = 1,
    ) -> None:
        """Write down what is said in each file."""
        if output is None and len(files) > 1 and format in (Format.srt, Format.vtt):
            raise ValueError(f"each input needs its own {format} file. Pass --output FOLDER")
        if output is not None:
            output.mkdir(parents=True, exist_ok=True)
        recognizer = load(model, device=_device(device))
        if not hasattr(recognizer, "transcribe"):
            raise ValueError(f"{model} is a {type(recognizer).__name__}, which does not transcribe")
        if int8:
            recognizer = quantize(recognizer)
        elif sum(weight.nbytes for weight in recognizer.parameters()) <= _MAX_FROZEN_BYTES:
            recognizer = freeze(recognizer)
        if not _run(recognizer, files, format, output, language=language, beams=beams):
            raise typer.Exit(1)

    app.command()(transcribe)
    return app


def _run(
    model: Any, files: list[Path], format: Format, output: Path | None, **options: Any
) -> bool:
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

        results = model.transcribe_each(files, progress=progress, **options)
        for file, result in zip(files, results, strict=True):
            bar.stop()
            if isinstance(result, AudioError):
                _say(f"harken: {result}")
                fine = False
            elif output is not None:
                print(_printable(str(_write(_render(result, file, format), file, format, output))))
            else:
                label = f"{_printable(str(file))}\t" if format == "txt" and len(files) > 1 else ""
                print(label + _render(result, file, format), end="", flush=True)
            bar.advance(task)
            bar.start()
    return fine


def _render(transcript: Transcript, file: Path, format: Format) -> str:
    if format == Format.json:
        entries = {"file": str(file), "text": transcript.text} | dataclasses.asdict(transcript)
        return json.dumps(entries) + "\n"
    return transcript.text + "\n" if format == Format.txt else getattr(transcript, format)()


def _write(text: str, file: Path, format: Format, folder: Path) -> Path:
    """The whole file or none. No file is overwritten: a name that is taken gets a number."""
    with staging(folder / ".harken-writing") as scratch:
        (scratch / "file").write_text(text, "utf-8")
        numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        paths = (folder / f"{file.stem}{number}.{format}" for number in numbers)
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
