"""Other libraries' modules and checkpoints. No peer is ever imported."""

from harken.interop import (  # noqa: F401
    pytorch,
    recurrent,
    slp,
    speechbrain,
    speechbrain_frontend,
    speechbrain_layers,
    speechbrain_recognizers,
    torchaudio,
)
from harken.interop.accelerate import accelerate
from harken.interop.conversion import convert

__all__ = ["accelerate", "convert"]
