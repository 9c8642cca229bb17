"""The files of a saved model, read as one whole even while another process saves."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import Any

from torch import Tensor

from harken.core.checks import describe
from harken.core.errors import Unsupported
from harken.interop.checkpoints.files import Settings, existing, read_json, read_weights

FORMAT, INDEX = 2, "harken.json"
STORED = re.compile(r"(weights-[0-9a-f]{12}\.safetensors|tokenizer-[0-9a-f]{12}\.json)")

_ENTRIES = {"shared": dict, "frozen": list, "unshared_windows": list}


@dataclass
class Saved:
    """A folder's contents. ``tokenizer`` is the text of that file, if there is one."""

    index: Settings
    weights: dict[str, Tensor]
    tokenizer: bytes | None


def digest(file: Any) -> str:
    """The part of a file's name that its contents give."""
    return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def read_folder(folder: Path, name: str, *, mapped: bool = False) -> Saved:
    """A save removes the earlier model's files. If it does so just now, read the new one."""
    while True:
        version = _version(existing(folder / INDEX, name))
        try:
            return _read(folder, name, mapped)
        except FileNotFoundError:
            if _version(existing(folder / INDEX, name)) == version:
                raise


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_ctime_ns


def _read(folder: Path, name: str, mapped: bool) -> Saved:
    index = read_json(folder / INDEX, name)
    _check_index(index, name)
    tokenizer = None
    if "tokenizer" in index:
        with _open(folder, index, "tokenizer", name) as file:
            _check_digest(index["tokenizer"], digest(file), name)
            file.seek(0)
            tokenizer = file.read()
    with _open(folder, index, "weights", name) as file, ThreadPoolExecutor(1) as pool:
        hashed = pool.submit(digest, file)
        weights = read_weights(folder / index["weights"], name, mapped=mapped)
        _check_digest(index["weights"], hashed.result(), name)
    return Saved(index, weights, tokenizer)


def _check_index(index: Settings, name: str) -> None:
    if index["format"] not in range(1, FORMAT + 1):
        raise Unsupported(
            f"{name} has format {index['format']}, and this harken reads 1 to {FORMAT}. "
            "Upgrade harken"
        )
    for entry, kind in _ENTRIES.items():
        if entry == "unshared_windows" and index["format"] == 1:
            continue
        value = index[entry]
        names = value.values() if isinstance(value, dict) else value
        if not isinstance(value, kind) or not all(isinstance(each, str) for each in names):
            raise ValueError(f"{entry!r} in {index.source} must hold names, got {describe(value)}")


def _open(folder: Path, index: Settings, entry: str, name: str) -> BufferedIOBase:
    if not STORED.fullmatch(str(index[entry])):
        raise ValueError(f"{index.source} names {index[entry]!r}, which save does not write")
    return existing(folder / index[entry], name).open("rb")


def _check_digest(file: str, found: str, name: str) -> None:
    if f"-{found}." not in file:
        raise ValueError(
            f"{file} of {name} is damaged: its SHA-256 begins with {found}, and not as its name "
            "says. Copy or download it again"
        )
