"""Read a model's files, and name the one that is missing or damaged."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from harken.core.errors import Unsupported
from harken.speech.tokenizer import from_json

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"}


class Settings(dict[str, Any]):
    """A JSON object that names its file in errors."""

    source: str

    def __missing__(self, key: str) -> Any:
        raise ValueError(f"{self.source} lacks {key!r}")

    def expect(self, **values: Any) -> None:
        """Refuse a variant that the builder does not make. A missing entry has its usual value."""
        for key, value in values.items():
            if self.get(key, value) != value:
                raise Unsupported(f"{self.source} has {key}={self[key]!r}; only {value!r} loads")

    def activation(self, key: str) -> str:
        if self[key] not in _ACTIVATIONS:
            raise Unsupported(f"{self.source} has {key}={self[key]!r}, which harken lacks")
        return _ACTIVATIONS[self[key]]


def read_json(path: Path, name: str) -> Settings:
    def settings(entries: dict[str, Any]) -> Settings:
        result = Settings(entries)
        result.source = f"{path.name} of {name}"
        return result

    try:
        result = json.loads(existing(path, name).read_bytes(), object_hook=settings)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path.name} of {name} is damaged: {error}") from None
    if not isinstance(result, Settings):
        raise ValueError(f"{path.name} of {name} is not a JSON object")
    return result


def read_weights(path: Path, name: str, *, mapped: bool = False) -> dict[str, Tensor]:
    """A ``mapped`` file loads sooner, but its model changes or crashes if it is overwritten."""
    try:
        return load_file(existing(path, name), backend="mmap" if mapped else "pread")
    except SafetensorError as error:
        raise ValueError(f"{path.name} of {name} is cut off or damaged: {error}") from None


def parse_tokenizer(text: bytes | None, file: str, name: str) -> Any:
    try:
        return from_json((text or b"").decode())
    except ValueError as error:
        raise ValueError(
            f"{file} of {name} is damaged, or needs a newer release of tokenizers: {error}"
        ) from None


def existing(path: Path, name: str) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{name} has no {path.name}")
    return path
