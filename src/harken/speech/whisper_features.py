"""Whisper's features (Radford et al., 2022)."""

import math

import torch
import torch.nn.functional as F

from harken.core.context import Context
from harken.core.errors import Unsupported
from harken.core.module import ResizingModule
from harken.core.packed import Packed, pack
from harken.ops.dispatch import at_least_float32
from harken.speech.features import LogMel

RATE, HOP = 16_000, 160


class WhisperFeatures(ResizingModule):
    """Log-mel features of exactly ``frames`` frames: the padding is a part of the model."""

    def __init__(self, *, num_mels: int = 80, frames: int = 3000) -> None:
        super().__init__()
        self.dim, self.frames = num_mels, frames
        self.mel = LogMel(num_mels=num_mels, fft_size=400, floor=1e-30, center=True)

    def compute(self, x: Packed, context: Context) -> Packed:
        context.require_offline("WhisperFeatures")
        size = self.frames * HOP
        if x.layout.longest > size:
            raise Unsupported(
                f"Whisper takes {size / RATE:g} seconds, got {x.layout.longest / RATE:g}. "
                "Cut the item, or use transcribe"
            )
        grid = x.padded(size)
        grid = F.pad(grid.to(at_least_float32(grid.dtype)), (2 * HOP, HOP), "reflect")
        levels = (self.mel(grid)[0][:, 2:-1] / math.log(10)).clamp(min=-10)
        levels = torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8)
        return pack(((levels + 4) / 4).to(x.values.dtype))
