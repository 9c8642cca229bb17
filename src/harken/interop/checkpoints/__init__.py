"""Published checkpoints. A family is a builder and a table of names, with no layers of its own."""

from pathlib import Path

from torch import nn

from harken.core.errors import Unsupported
from harken.interop.checkpoints import parakeet, wav2vec2, whisper
from harken.interop.checkpoints.folder import Checkpoint

_FAMILIES = {
    "parakeet_ctc": parakeet.load,
    "wav2vec2-conformer": wav2vec2.load,
    "whisper": whisper.load,
}


def check_family(config: dict[str, object], name: str) -> None:
    if config.get("model_type") not in _FAMILIES:
        raise Unsupported(
            f"{name} is a {config.get('model_type')!r} model. harken loads {', '.join(_FAMILIES)}"
        )


def load_checkpoint(folder: Path, name: str) -> nn.Module:
    """Build the model of a Hugging Face folder, with its weights as they are stored."""
    checkpoint = Checkpoint(folder, name)
    check_family(checkpoint.config, name)
    return _FAMILIES[checkpoint.config["model_type"]](checkpoint)
