"""Find a model's folder, on the disk or on the Hugging Face hub."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from harken.core.errors import Unsupported
from harken.core.extras import require
from harken.interop.checkpoints import check_family
from harken.interop.checkpoints.files import read_json
from harken.store.folder import INDEX

_FILES = [
    "*.json",
    "merges.txt",
    "model.safetensors",
    "model-*.safetensors",
    "weights-*.safetensors",
]
_LARGE_BYTES = 100_000_000

downloads = logging.getLogger("harken.downloads")


def locate(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """If the hub cannot be reached, what was fetched before will do."""
    if os.path.isdir(name):
        if revision is not None:
            raise ValueError(f"revision applies to a hub name, and {os.fspath(name)} is a folder")
        return Path(name)
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise FileNotFoundError(
            f"{os.fspath(name)} is no folder, and no hub name such as 'openai/whisper-tiny'"
        )
    hub = require("huggingface_hub", "speech")
    try:
        return _fetched(hub, name, revision)
    except Unsupported:
        raise
    except Exception as error:  # The errors of its HTTP library share no base with Python's.
        if (folder := _cached(hub, name, revision)) and any(folder.glob("*.safetensors")):
            return folder
        cause = " ".join(str(error).split())
        raise FileNotFoundError(
            f"{name} is no folder, and the hub did not give it: {cause}"
        ) from None


def _fetched(hub: Any, name: str, revision: str | None) -> Path:
    info = hub.model_info(name, revision=revision, files_metadata=True)
    wanted = hub.utils.filter_repo_objects(
        info.siblings, allow_patterns=_FILES, key=lambda file: file.rfilename
    )
    missing = [
        file.size or 0
        for file in wanted
        if not isinstance(hub.try_to_load_from_cache(name, file.rfilename, revision=info.sha), str)
    ]
    if not missing and (known := _cached(hub, name, revision)) and known.name == info.sha:
        return known
    # The description comes first, so that no weights are fetched only to be refused.
    folder = Path(
        hub.snapshot_download(name, revision=revision, allow_patterns=[INDEX, "config.json"])
    )
    if not (folder / INDEX).exists():
        check_family(read_json(folder / "config.json", name), name)
    if sum(missing) > _LARGE_BYTES:
        downloads.info("Downloading %s: %.1f GB", name, sum(missing) / 1e9)
    return Path(hub.snapshot_download(name, revision=revision, allow_patterns=_FILES))


def _cached(hub: Any, name: str, revision: str | None) -> Path | None:
    paths = (
        hub.try_to_load_from_cache(name, file, revision=revision) for file in (INDEX, "config.json")
    )
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)
