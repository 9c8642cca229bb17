"""Transcript tables: a row names an audio file and gives its text."""

import csv
import io
import os
import re
from pathlib import Path
from typing import NamedTuple

import harken
from examples import recipe

FILE = re.compile(r"(audio|wav)?[ _]?(file)?[ _]?(name|path)?|id", re.IGNORECASE)
TEXT = re.compile(r"text|sentence|transcript(ion)?", re.IGNORECASE)
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


class Row(NamedTuple):
    place: str
    audio: Path
    text: str

    def samples(self, sample_rate):
        try:
            return harken.read_audio(self.audio, sample_rate)
        except harken.AudioError as error:
            raise SystemExit(f"{self.place}: {error}") from None


def read(table):
    """Return the rows. A header may name the two columns among others."""
    lines = list(_lines(table))
    names = lines[0][1] if lines else []
    columns = [
        [index for index, name in enumerate(names) if name and kind.fullmatch(name)]
        for kind in (FILE, TEXT)
    ]
    if all(columns):
        # Beside a column of paths, an "id" is not the file.
        file = min(columns[0], key=lambda index: names[index].lower() == "id")
        text, width, lines = columns[1][0], len(names), lines[1:]
    else:
        file, text, width = 0, 1, 2
    rows = []
    for place, cells in lines:
        if len(cells) > width or len(cells) <= max(file, text) or not (cells[file] and cells[text]):
            raise SystemExit(
                f"{place}: expected a file and its text, got {cells}. Quote a text that holds "
                "the separator, and name further columns in a header such as path,text,speaker"
            )
        paths = (table.parent / (cells[file] + ending) for ending in ("", ".flac", ".wav"))
        if not (audio := next(filter(os.path.isfile, paths), None)):
            raise SystemExit(
                f"{place}: there is no file {table.parent / cells[file]}. "
                "If this is a header, name the columns path and text"
            )
        rows.append(Row(place, audio, " ".join(cells[text].split())))
    if not rows:
        raise SystemExit(f"{table} holds no rows")
    return rows


def _lines(table):
    """Parse line by line, so that a stray quote cannot swallow the rows after it."""
    separator = None
    for number, line in enumerate(recipe.read_text(table).split("\n"), 1):
        if not line.strip():
            continue
        place = f"{table}, line {number}"
        separator = separator or ("\t" if "\t" in line else re.search("[,;]|$", line)[0] or ",")
        try:
            (cells,) = csv.reader(
                [line.rstrip()], delimiter=separator, skipinitialspace=True, strict=True
            )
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
