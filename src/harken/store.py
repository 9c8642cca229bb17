"""Load published checkpoints."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from harken.core.extras import require
from harken.interop.checkpoints import check_family, load_checkpoint
from harken.interop.checkpoints.folder import read_json


def load(
    name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
) -> Any:
    """Load a folder, or a name on the Hugging Face hub, as a trainable module in eval mode.

    It takes checkpoints of Parakeet CTC, Wav2Vec2-Conformer and Whisper, as safetensors. No code
    from the folder is run.
    """
    folder = Path(name) if os.path.isdir(name) else _download(name)
    return load_checkpoint(folder, os.fspath(name)).to(device, dtype).eval()


def _download(name: str | os.PathLike[str]) -> Path:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise FileNotFoundError(
            f"{os.fspath(name)} is no folder, and no hub name such as 'openai/whisper-tiny'"
        )
    hub = require("huggingface_hub", "speech")
    try:
        # The configuration comes first, so that no weights are fetched only to be refused.
        check_family(read_json(Path(hub.hf_hub_download(name, "config.json")), name), name)
        files = ["*.json", "model.safetensors", "model-*.safetensors"]
        return Path(hub.snapshot_download(name, allow_patterns=files))
    except (OSError, hub.errors.EntryNotFoundError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name} is no folder, and the hub did not give it: {cause}"
        ) from None
