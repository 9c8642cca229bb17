"""The convolutional front end of speech encoders."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

from harken import ops
from harken.core.checks import check_choice, check_counts
from harken.core.context import Context
from harken.core.module import ResizingModule
from harken.core.packed import Packed
from harken.layers.activations import Activation, make_activation
from harken.layers.basic import Linear
from harken.layers.fused import project_and_activate
from harken.layers.strided import StridedConvolution  # noqa: F401 (pickles of 0.1 look here)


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
        separable: Make all but the first depthwise-separable, which is much cheaper.
        padding: With ``"causal"``, each convolution has two frames and bands of zeros before and
            one after, and so turns ``n`` into ``n // 2 + 1``. ``"delayed"`` is the same for input
            that begins with one of those frames already, as that of ``LogMel(delay=True)`` does.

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
        separable: bool = False,
        padding: Literal["same", "causal", "delayed"] = "same",
    ) -> None:
        super().__init__()
        check_choice("padding", padding, ("same", "causal", "delayed"))
        channels = dim if channels is None else channels
        check_counts(input_dim=input_dim, dim=dim, channels=channels, factor=factor)
        check_choice("factor", factor, (2, 4, 8, 16))
        self.input_dim, self.dim, self.factor = input_dim, dim, factor
        self.stages = nn.ModuleList(
            _Halve(channels if stage else 1, channels, activation, separable and stage > 0)
            for stage in range(int(factor).bit_length() - 1)
        )
        bands = input_dim
        for index, stage in enumerate(self.stages):
            if padding != "same":
                vars(stage).update(pads_bands=True, has_tail=padding == "causal" or index > 0)
            bands = (bands + 1) // 2 if padding == "same" else bands // 2 + 1
        self.project = Linear(bands * channels, dim)

    def compute(self, x: Packed, context: Context) -> Packed:
        x = x.with_values(x.values[:, :, None])
        for stage in self.stages:
            x = stage(x, context=context)
        return x.map(lambda bands: bands.flatten(1), self.project)


class _Halve(ResizingModule):
    """Halve time and frequency, on frames of ``[bands, channels]``."""

    stride = 2
    pads_bands = has_tail = False

    def __init__(
        self, in_channels: int, out_channels: int, activation: Activation, separable: bool
    ) -> None:
        super().__init__()
        in_channels = 1 if separable else in_channels
        bound = (9 * in_channels) ** -0.5
        weight = torch.empty(out_channels, in_channels, 3, 3)
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound))
        self.pointwise = Linear(out_channels, out_channels) if separable else None
        self.activation = make_activation(activation)

    def compute(self, x: Packed, context: Context) -> Packed:
        x = x.map(lambda bands: F.pad(bands, (0, 0, 1, 0))) if self.pads_bands else x
        x = context.with_tail(self, x) if self.has_tail else x
        # Two frames of history keep the stride in step.
        frames, past = context.with_history(self, x, 2), 2 if self.has_tail else 1
        y = ops.convolve(frames, self.weight, self.bias, past=past, stride=2)
        if context.state is not None:
            y = context.without_history(y, x.layout.resized(lambda length: (length + 1) // 2))
        if self.pointwise is None:
            return y.map(self.activation)
        cells = project_and_activate(y.values.flatten(0, 1), self.pointwise, self.activation)
        return y.with_values(cells.view_as(y.values))
