"""Published checkpoints. A family is a builder and a table of names, with no layers of its own."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import nn

from harken.core.errors import Unsupported
from harken.interop.checkpoints import parakeet, wav2vec2, whisper
from harken.interop.checkpoints.folder import Checkpoint

_FAMILIES: dict[object, Callable[[Checkpoint], nn.Module]] = {
    "nemotron_asr_streaming": partial(parakeet.load_transducer, streaming=True),
    "parakeet_ctc": parakeet.load_ctc,
    "parakeet_rnnt": parakeet.load_transducer,
    "parakeet_tdt": parakeet.load_transducer,
    "wav2vec2-conformer": wav2vec2.load,
    "whisper": whisper.load,
}


def check_family(config: dict[str, object], name: str) -> None:
    if config.get("model_type") not in _FAMILIES:
        known = ", ".join(map(str, _FAMILIES))
        raise Unsupported(f"{name} is a {config.get('model_type')!r} model. harken loads {known}")


def load_checkpoint(folder: Path, name: str) -> nn.Module:
    """Build the model of a Hugging Face folder, with its weights as they are stored."""
    checkpoint = Checkpoint(folder, name)
    check_family(checkpoint.config, name)
    return _FAMILIES[checkpoint.config["model_type"]](checkpoint)
