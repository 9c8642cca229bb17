"""Keep a quantized model in the user's cache folder, where it loads much sooner than it is made."""

import hashlib
import os
import shutil
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from harken.core.extras import require
from harken.core.files import locked
from harken.runtime.freezing import quantize
from harken.store.folder import FORMAT, read_folder
from harken.store.hub import locate
from harken.store.loading import load, restored
from harken.store.saving import save


def load_quantized(name: str, revision: str | None = None) -> Any:
    """As ``quantize(load(name))``. A copy that is damaged or outdated is made again."""
    source = locate(name, revision).resolve()
    files = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in sorted(source.iterdir())
        if path.is_file()
    ]
    root = os.environ.get("HARKEN_CACHE") or require("platformdirs", "speech").user_cache_dir(
        "harken"
    )
    shelf = Path(root, _digest(source if os.path.isdir(name) else (name, revision)))
    folder = shelf / _digest((source, files, version("harken"), FORMAT))
    with suppress(OSError, ValueError):
        # Only `save` writes here, and it replaces files instead of overwriting them.
        return restored(read_folder(folder, name, mapped=True), name)
    model = quantize(load(source))
    with suppress(OSError):  # Without room or rights, each run quantizes.
        shelf.mkdir(parents=True, exist_ok=True)
        with locked(shelf / ".lock"):
            for other in shelf.glob("[0-9a-f]*"):
                if other != folder:
                    shutil.rmtree(other)
            save(model, folder)
    return model


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
