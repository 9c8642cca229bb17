"""The convolutional front end of speech encoders."""

import torch
from torch import nn

from harken import ops
from harken.core.checks import check_choice, check_counts
from harken.core.context import Context
from harken.core.module import ResizingModule
from harken.core.packed import Packed
from harken.layers.basic import Activation, Linear, make_activation


class ConvolutionalSubsampling(ResizingModule):
    """Shorten a spectrogram with 3 x 3 convolutions of stride 2 (Dong et al., 2018).

    An item of ``n`` frames gives ``ceil(n / factor)``. Each of them sees its own ``factor`` input
    frames and some before, but none after.

    Args:
        input_dim: Features per input frame.
        dim: Features per output frame.
        factor: 2, 4, 8 or 16.
        channels: Channels of the convolutions; by default ``dim``.
        activation: Follows each convolution.

    >>> subsampling = ConvolutionalSubsampling(input_dim=80, dim=8)
    >>> y, lengths = subsampling(torch.randn(2, 20, 80), [20, 9])
    >>> y.shape, lengths
    (torch.Size([2, 5, 8]), tensor([5, 3]))
    """

    def __init__(
        self,
        *,
        input_dim: int,
        dim: int,
        factor: int = 4,
        channels: int | None = None,
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        channels = dim if channels is None else channels
        check_counts(input_dim=input_dim, dim=dim, channels=channels, factor=factor)
        check_choice("factor", factor, (2, 4, 8, 16))
        self.input_dim, self.dim, self.factor = input_dim, dim, factor
        self.stages = nn.ModuleList(
            _Halve(channels if stage else 1, channels, activation)
            for stage in range(int(factor).bit_length() - 1)
        )
        self.project = Linear(-(-input_dim // factor) * channels, dim)

    def compute(self, x: Packed, context: Context) -> Packed:
        x = x.with_values(x.values[:, :, None])
        for stage in self.stages:
            x = stage(x, context=context)
        return x.map(lambda bands: bands.flatten(1), self.project)


class _Halve(ResizingModule):
    """Halve time and frequency, on frames of ``[bands, channels]``."""

    stride = 2

    def __init__(self, in_channels: int, out_channels: int, activation: Activation) -> None:
        super().__init__()
        bound = (9 * in_channels) ** -0.5
        weight = torch.empty(out_channels, in_channels, 3, 3)
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound))
        self.activation = make_activation(activation)

    def compute(self, x: Packed, context: Context) -> Packed:
        # Two frames of history, of which one is read, keep the stride in step.
        y = ops.convolve(context.with_history(self, x, 2), self.weight, self.bias, past=1, stride=2)
        if context.history is not None:
            y = context.without_history(y, x.layout.resized(lambda length: (length + 1) // 2))
        return y.map(self.activation)
