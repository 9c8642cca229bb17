"""SpeechBrain's filter-bank features."""

import math

import torch
from torch import Tensor

from harken import ops
from harken.core.context import Context
from harken.core.packed import Packed
from harken.ops.dispatch import table_like
from harken.speech.features import Framing, LogMel, fourier_basis

# Under a window, the loudest band is sought in this many frames.
_PEAK_FRAMES = 400


class Fbank(LogMel):
    """Decibels in HTK's mel bands, from centred frames under a Hamming window.

    No band lies more than ``range_db`` below the item's loudest. Both that and the centring read
    ahead. So under a window that hides the future, each frame ends with its own hop, which delays
    the sound by a few milliseconds, and the loudest band is that of the last 400 frames.

    Args:
        sample_rate, num_mels, frame_length, hop, fft_size: As for `LogMel`.
        lowest, highest: The edges of the bands, in hertz.
        floor: The least power.
        range_db: The decibels from the loudest band to the faintest.
    """

    def __init__(
        self,
        *,
        sample_rate: int,
        num_mels: int,
        frame_length: int,
        hop: int,
        fft_size: int,
        lowest: float,
        highest: float,
        floor: float = 1e-10,
        range_db: float = 80.0,
    ) -> None:
        super().__init__(
            sample_rate=sample_rate,
            num_mels=num_mels,
            frame_length=frame_length,
            hop=hop,
            fft_size=fft_size,
            floor=floor,
        )
        self.fft_size, self.range_db = fft_size, range_db
        with torch.device("cpu"):
            window = torch.hamming_window(frame_length, dtype=torch.float64)
            self._basis, self._window = fourier_basis(window, fft_size), window.float()
            self._filters = _filters(sample_rate, fft_size, num_mels, lowest, highest)

    def _framing(self, context: Context) -> Framing:
        context.require_steps("Fbank")
        if context.window.right == 0:
            return super()._framing(context)
        hop, size = self.stride, self.fft_size
        before = size // 2 - (size - self.frame_length) // 2
        if size % 2:
            return Framing(before, lambda n: (n + hop - 1) // hop)
        # One more frame, unless the item is empty: the second term is min(n, 1), for tensors too.
        return Framing(before, lambda n: n // hop + (n + 1 - abs(n - 1)) // 2)

    def _spectrum(self, frames: Tensor) -> Tensor:
        # An FFT is faster, but an exported graph needs the product.
        if torch.compiler.is_compiling() or not len(frames):
            return super()._spectrum(frames)
        spectrum = torch.fft.rfft(frames * table_like(self._window, frames), self.fft_size)
        return spectrum.real.square() + spectrum.imag.square()

    def _levels(self, power: Packed, context: Context) -> Tensor:
        peaks = power.map(lambda bands: bands.amax(1, keepdim=True))
        if context.window.right == 0:
            loudest = self._recent_maximum(peaks, context)
        else:
            loudest = ops.pool(peaks, "max")[power.layout.items]
        least = (loudest * 10 ** (-self.range_db / 10)).clamp(min=self.floor)
        return 10 * torch.maximum(power.values, least).log10()

    def _recent_maximum(self, peaks: Packed, context: Context) -> Tensor:
        known = context.with_history(self, peaks, _PEAK_FRAMES)
        layout = known.layout
        firsts = layout.offsets[layout.items]
        bounds = known.with_values(torch.stack([firsts, firsts + layout.positions], dim=1))
        first, last = context.without_history(bounds, peaks.layout).values.chunk(2, 1)
        rows = torch.maximum(last - torch.arange(_PEAK_FRAMES, device=layout.device), first)
        return known.values[rows].amax(1)


def _filters(sample_rate: int, fft_size: int, count: int, lowest: float, highest: float) -> Tensor:
    """Symmetric triangles of height one, each of which begins at the centre of the one below."""
    low, high = (math.log1p(hertz / 700) for hertz in (lowest, highest))
    centres = 700 * torch.linspace(low, high, count + 2, dtype=torch.float64).expm1()[:-1, None]
    hertz = torch.linspace(0, sample_rate // 2, fft_size // 2 + 1, dtype=torch.float64)
    return (1 - (hertz - centres[1:]).abs() / centres.diff(dim=0)).clamp(min=0).float()
