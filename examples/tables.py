"""Transcript tables: a row names an audio file and gives its text."""

import csv
import functools
import io
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import av

import harken
from examples import recipe

FILE = re.compile(r"(audio|wav)?[ _]?(file)?[ _]?(name|path)?|id", re.IGNORECASE)
TEXT = re.compile(r"text|sentence|transcript(ion)?|wrd|words", re.IGNORECASE)
TIME = re.compile(r"(start|begin|stop|end|offset)([ _]?(time|s|sec|ms))?|duration")
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
# In seconds. Tables round their times, and decoders differ at a file's end.
_SLACK = 0.1


class Row(NamedTuple):
    """``start`` and ``stop`` are seconds, where the row stands for a segment of its file."""

    place: str
    audio: Path
    text: str
    start: float = 0.0
    stop: float | None = None

    def samples(self, sample_rate):
        try:
            whole = _decoded(self.audio, sample_rate)
        except harken.AudioError as error:
            raise SystemExit(f"{self.place}: {error}") from None
        seconds = len(whole) / sample_rate
        stop = seconds if self.stop is None else self.stop
        if not 0 <= self.start < stop <= seconds + _SLACK:
            raise SystemExit(
                f"{self.place}: the segment from {self.start:g} to {stop:g} s is empty, or "
                f"does not lie within the {seconds:g} s of {self.audio}"
            )
        return whole[round(self.start * sample_rate) : round(stop * sample_rate)].clone()


# The segments of one recording usually follow each other.
_decoded = functools.lru_cache(maxsize=1)(harken.read_audio)


def read(table):
    """Return the rows of a table, or of NeMo's JSON lines."""
    lines = enumerate(recipe.read_text(table).split("\n"), 1)
    lines = [(f"{table}, line {number}", line) for number, line in lines if line.strip()]
    records = _json_records if table.suffix in (".json", ".jsonl") else _table_records
    rows = [_row(table.parent, place, record) for place, record in records(lines)]
    if not rows:
        raise SystemExit(f"{table} holds no rows")
    return rows


def _row(folder, place, record):
    # SpeechBrain's tables have a name for their folder, and Common Voice keeps its files in clips.
    file = re.sub(r"^\$data_root/", "", record["file"])
    paths = (
        folder / file,
        folder / f"{file}.flac",
        folder / f"{file}.wav",
        folder / "clips" / file,
    )
    if not (audio := next(filter(os.path.isfile, paths), None)):
        raise SystemExit(
            f"{place}: there is no file {folder / file}. "
            "If this is a header, name the columns path and text"
        )
    try:
        segment = _segment(audio, record)
    except (TypeError, ValueError) as error:
        raise SystemExit(f"{place}: cannot read its segment: {error}") from None
    return Row(place, audio, " ".join(record["text"].split()), *segment)


def _segment(audio, record):
    """SpeechBrain's start and stop count the file's samples. Other columns are seconds."""
    times = {
        key: str(v) for key, v in record.items() if TIME.fullmatch(key) and v not in (None, "")
    }
    if times.keys() <= {"duration"}:
        return ()
    if times.keys() <= {"offset", "duration"}:
        start = float(times["offset"])
        return start, start + float(times["duration"]) if "duration" in times else None
    times.pop("duration", None)
    if times.keys() not in ({"start", "stop"}, {"start", "end"}):
        raise ValueError(
            f"it has {' and '.join(times)}, and needs start and end, start and stop, or offset"
        )
    edges = times.pop("start"), *times.values()
    if "end" in times or not all(edge.isdigit() for edge in edges):
        return tuple(map(float, edges))
    with av.open(audio) as container:
        start, stop = (int(edge) / container.streams.audio[0].rate for edge in edges)
    if 0 < stop - start < _SLACK:
        raise ValueError("whole numbers count samples. For seconds, name the columns start and end")
    # To SpeechBrain, an empty segment means the rest of the file.
    return start, stop if stop != start else None


def _json_records(lines):
    for place, line in lines:
        try:
            record = json.loads(line)
            file, text = map(str.strip, (record["audio_filepath"], record["text"]))
            yield place, record | {"file": file, "text": text}
        except (KeyError, TypeError, ValueError) as error:
            raise SystemExit(
                f"{place}: expected a JSON object with audio_filepath and text ({error!r})"
            ) from None


def _table_records(lines):
    """A header may name the two columns among others."""
    lines = list(_cells(lines))
    names = [name.lower() for name in lines[0][1]] if lines else []
    files, texts = ([n for n in names if n and kind.fullmatch(n)] for kind in (FILE, TEXT))
    if files and texts:
        # These names serve only where no plainer one stands beside them.
        file, text = (min(own, key=("id", "name", "words").__contains__) for own in (files, texts))
        lines = lines[1:]
    else:
        file, text = names = ["file", "text"]
    for place, cells in lines:
        record = dict(zip(names, cells, strict=False))
        if len(cells) > len(names) or not (record.get(file) and record.get(text)):
            raise SystemExit(
                f"{place}: expected a file and its text, got {cells}. Quote a text that holds "
                "the separator, and name further columns in a header such as path,text,speaker"
            )
        yield place, record | {"file": record[file], "text": record[text]}


def _cells(lines):
    """Parse line by line, so that a stray quote cannot swallow the rows after it."""
    separator = None
    for place, line in lines:
        separator = separator or ("\t" if "\t" in line else re.search("[,;]|$", line)[0] or ",")
        quoting = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
        dialect = {"delimiter": separator, "quoting": quoting, "skipinitialspace": True}
        try:
            (cells,) = csv.reader([line.rstrip()], strict=True, **dialect)
        except csv.Error as error:
            raise SystemExit(
                f"{place}: {error}. A cell that opens with a quote must close with one on the "
                "same line, and double those inside"
            ) from None
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield place, cells


def write_digits(recordings, train, test):
    """Write both tables from names such as 7_theo_32.wav. Indices 0 to 4 are the test set."""
    texts = {train: io.StringIO(), test: io.StringIO()}
    for audio in sorted(recordings.resolve().glob("*.wav")):
        if name := re.fullmatch(r"(\d)_.+_(\d+)", audio.stem):
            writer = csv.writer(texts[test if int(name[2]) < 5 else train], lineterminator="\n")
            writer.writerow([audio, DIGITS[int(name[1])]])
    if not texts[train].getvalue():
        raise SystemExit(f"{recordings} holds no training files named like 7_theo_32.wav")
    for table, text in texts.items():
        if table.exists() and recipe.read_text(table) != text.getvalue():
            raise SystemExit(f"{table} holds another table. Move it, or choose another folder")
        table.parent.mkdir(parents=True, exist_ok=True)
        table.write_text(text.getvalue(), "utf-8")
