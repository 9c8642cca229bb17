"""Floor 7: other libraries' modules and checkpoints. No peer is ever imported."""

from harken.interop import pytorch, slp, speechbrain, speechbrain_layers, torchaudio  # noqa: F401
from harken.interop.accelerate import accelerate
from harken.interop.conversion import convert

__all__ = ["accelerate", "convert"]
