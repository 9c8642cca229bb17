"""The command from start to exit, beside a script with the pipeline of transformers.

    python -m benchmarks.command FOLDER nvidia/parakeet-ctc-0.6b

FOLDER holds FLAC files at 16 kHz. The model must have been fetched before.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import soundfile

from benchmarks.harness import machine
from benchmarks.memory import megabytes

PIPELINE = """
import sys, soundfile, transformers
recognize = transformers.pipeline("automatic-speech-recognition", sys.argv[1], dtype="float32")
for file in sys.argv[2:]:
    print(recognize(soundfile.read(file, dtype="float32")[0])["text"])
"""


def run(command: list[str | Path]) -> str:
    start, environment = time.perf_counter(), os.environ | {"HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return f"{time.perf_counter() - start:.1f} s, {megabytes(usage):,.0f} MB"


def join(files: list[Path], path: Path, seconds: int) -> None:
    with soundfile.SoundFile(path, "w", 16_000, 1) as joined:
        for file in itertools.cycle(files):
            if joined.frames >= 16_000 * seconds:
                return
            joined.write(soundfile.read(file, dtype="int16")[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name")
    options = parser.parse_args()
    files = sorted(options.folder.glob("*.flac"))
    ours = [Path(sys.executable).with_name("harken"), "transcribe", "--model", options.name]
    commands = (
        [*ours, "--no-int8"],
        [*ours, "--int8"],
        [sys.executable, "-c", PIPELINE, options.name],
    )
    print(machine(), end="\n\n")
    print(
        f"| {options.name} | `--no-int8` | `--int8` | transformers |\n| --- | ---: | ---: | ---: |"
    )
    for command in commands:  # Brings the libraries and the weights into the page cache.
        run([*command, files[0]])
    for inputs in (files[:1], files[:20]):
        seconds = sum(soundfile.info(file).duration for file in inputs)
        cells = " | ".join(run([*command, *inputs]) for command in commands)
        print(f"| {len(inputs)} of the files, {seconds:.0f} s | {cells} |", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        join(files, hour := Path(scratch, "hour.flac"), 3600)
        print(f"| One file of an hour | | {run([*commands[1], hour])} | |")


if __name__ == "__main__":
    main()
