"""Log-mel features."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harken import ops
from harken.core.checks import check_counts, check_limit, describe
from harken.core.context import Context
from harken.core.errors import Unsupported
from harken.core.groups import length_groups, map_groups
from harken.core.module import ResizingModule
from harken.core.packed import Packed
from harken.ops.dispatch import at_least_float32, no_autocast, rounds_products, table_like
from harken.speech.augmentation import SpecAugment  # noqa: F401 (pickles of 0.1 look here)

# The Fourier basis has about as many numbers as the square of this.
_MAX_FFT_SIZE, _MAX_MELS = 8192, 2048


class Framing(NamedTuple):
    """The samples that a frame has before its own hop, and the frames of so many samples."""

    before: int
    count: Callable[[Any], Any]


class LogMel(ResizingModule):
    """From samples, ``[batch, time]`` in -1 to 1, to the log of their power in Slaney's mel bands.

    A frame ends with its own ``hop`` samples, so ``n`` samples give ``ceil(n / hop)`` frames.

    Args:
        sample_rate: In hertz.
        num_mels: Features per frame.
        frame_length: Samples under the Hann window; by default 25 ms.
        hop: Samples per frame; by default 10 ms.
        fft_size: By default the next power of two; at most 8,192.
        floor: Added to the power before the logarithm.
        periodic: The window's form, as for `torch.hann_window`.
        center: Centre frame ``t`` on sample ``t * hop`` instead. That gives ``n // hop`` frames,
            and cannot stream.
        delay: With ``center``, put one frame of zeros first. Then no frame reads past its own hop,
            so it streams.
        preemphasis: Take this much of the previous sample from each.

    >>> features, lengths = LogMel()(torch.randn(2, 16_000), [16_000, 4_001])
    >>> features.shape, lengths
    (torch.Size([2, 100, 80]), tensor([100,  26]))
    """

    delay = False

    def __init__(
        self,
        *,
        sample_rate: int = 16_000,
        num_mels: int = 80,
        frame_length: int | None = None,
        hop: int | None = None,
        fft_size: int | None = None,
        floor: float = 1e-6,
        periodic: bool = True,
        center: bool = False,
        delay: bool = False,
        preemphasis: float = 0.0,
    ) -> None:
        super().__init__()
        check_counts(sample_rate=sample_rate, num_mels=num_mels)
        length = sample_rate // 40 if frame_length is None else frame_length
        self.stride = sample_rate // 100 if hop is None else hop
        check_counts(hop=self.stride)
        check_counts(frame_length=length, minimum=self.stride)
        fft_size = 1 << (length - 1).bit_length() if fft_size is None else fft_size
        check_counts(fft_size=fft_size, minimum=length)
        check_limit(_MAX_FFT_SIZE, frame_length=length, fft_size=fft_size)
        check_limit(_MAX_MELS, num_mels=num_mels)
        if delay and not (center and length <= 4 * self.stride):
            raise ValueError("delay needs center=True, and a frame_length of at most four hops")
        self.delay = self.has_tail = delay
        self.sample_rate, self.dim, self.frame_length = sample_rate, num_mels, length
        self.floor, self.center, self.preemphasis = floor, center, preemphasis
        # Not buffers, which half() would round.
        with torch.device("cpu"):
            window = torch.hann_window(length, periodic, dtype=torch.float64)
            self._basis = fourier_basis(window, fft_size)
            self._filters = _mel_filters(sample_rate, fft_size, num_mels).float()

    def example_input(self, length: int) -> Tensor:
        return torch.zeros(length)

    def compute(self, x: Packed, context: Context) -> Packed:
        if x.values.dim() != 1 or not x.values.is_floating_point():
            raise TypeError(
                f"samples must be floats, [batch, time], but each is {describe(x.values[:1])}. "
                "Mix the channels, and divide 16-bit integers by 32768"
            )
        framing = self._framing(context)
        # Whole hops of history keep the frames where they are offline.
        reach = framing.before + self.stride if self.delay else self.frame_length
        samples = context.with_history(self, x, reach // self.stride * self.stride)
        if self.delay:
            samples = context.with_tail(self, self._emphasized(samples))
            x = x if context.state is None else context.with_tail(self, x)
        groups = length_groups(samples.layout, overhead=512 * self.stride)
        if groups is None:
            frames, rows = (y := self._frames(framing, samples)[0]).values, y.layout
        else:
            (frames,) = map_groups(partial(self._frames, framing), groups, samples)
            rows = samples.layout.resized(framing.count)
        # TF32 would put errors of up to 0.6 into the logarithms of faint bands.
        frames = frames.double() if rounds_products(frames.device.type) else frames
        with no_autocast(frames.device):
            power = ops.linear(self._spectrum(frames), table_like(self._filters, frames))
        y = Packed(power, rows)
        if context.state is not None:
            y = context.without_history(y, x.layout.resized(framing.count))
        y = y.with_values(self._levels(y, context).to(x.values.dtype))
        return y.map(lambda v: v.masked_fill(y.layout.times[:, None] == 0, 0)) if self.delay else y

    def _framing(self, context: Context) -> Framing:
        hop, length = self.stride, self.frame_length
        if self.delay or not self.center:
            before = length // 2 + hop if self.delay else length - hop
            return Framing(before, lambda n: (n + hop - 1) // hop)
        context.require_offline("LogMel(center=True)")
        if context.window.right == 0:
            raise Unsupported(
                f"LogMel(center=True) reads samples after each frame, which {context.window} "
                "hides. Use the default framing"
            )
        return Framing(length // 2, lambda n: n // hop)

    def _spectrum(self, frames: Tensor) -> Tensor:
        """The power at each frequency."""
        real, imaginary = ops.linear(frames, table_like(self._basis, frames)).square().chunk(2, 1)
        return real + imaginary

    def _levels(self, power: Packed, context: Context) -> Tensor:
        return (power.values + self.floor).log()

    def _emphasized(self, x: Packed) -> Packed:
        samples = x.values.to(at_least_float32(x.values.dtype))
        before = F.pad(samples, (1, 0))[:-1].masked_fill(x.layout.positions == 0, 0)
        return x.with_values(samples - self.preemphasis * before)

    def _frames(self, framing: Framing, samples: Packed) -> list[Packed]:
        """The samples under each window."""
        hop, length, layout = self.stride, self.frame_length, samples.layout
        grid = layout.pad(samples.values.to(at_least_float32(samples.values.dtype)))
        if self.preemphasis and not self.delay:
            grid = (grid - self.preemphasis * F.pad(grid, (1, 0))[:, :-1]) * layout.real
        grid = F.pad(grid, (framing.before, length + 2 * hop))
        rows, frames = layout.resized(framing.count), grid.unfold(1, length, hop)
        return [
            Packed(rows.unpad(frames) if rows.uniform else frames[rows.items, rows.positions], rows)
        ]


def fourier_basis(window: Tensor, fft_size: int) -> Tensor:
    """An FFT would be faster, but a product exports, and rounds there as it does here."""
    bins, times = (torch.arange(n, dtype=torch.float64) for n in (fft_size // 2 + 1, len(window)))
    angles = bins[:, None] * times * (2 * math.pi / fft_size)
    return (torch.cat([angles.cos(), angles.sin()]) * window).float()


def _mel_filters(sample_rate: int, fft_size: int, count: int) -> Tensor:
    """Triangles of equal area, on a scale that is linear to 1 kHz and logarithmic above."""
    nyquist, step = sample_rate / 2, math.log(6.4) / 27
    top = 15 + math.log(nyquist / 1000) / step if nyquist > 1000 else nyquist * 0.015
    mels = torch.linspace(0, top, count + 2, dtype=torch.float64)[:, None]
    edges = torch.where(mels < 15, mels / 0.015, 1000 * ((mels - 15) * step).exp())
    hertz = torch.arange(fft_size // 2 + 1, dtype=torch.float64) * (sample_rate / fft_size)
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    slopes = torch.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    return slopes.clamp(min=0) * 2 / (high - low)
