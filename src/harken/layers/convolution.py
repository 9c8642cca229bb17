"""Convolutions over time that keep the number of frames."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

from harken import ops
from harken.core.checks import check_choice, check_counts
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.layers.basic import Activation, Linear, make_activation
from harken.layers.norms import BatchNorm

ConvolutionNorm = Literal["layer", "batch"]

_NORMS = {"layer": nn.LayerNorm, "batch": BatchNorm}


class DepthwiseConvolution(SequenceModule):
    """Convolve each channel over time. Taps past the window's right edge read zeros.

    Args:
        dim: Channels per frame.
        kernel_size: How many taps; odd, unless ``causal``.
        causal: Put every tap on the present and the past, instead of centring them.
        bias: Whether to add a bias.

    >>> DepthwiseConvolution(dim=8, kernel_size=31)(torch.randn(2, 5, 8), [5, 1]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self, *, dim: int, kernel_size: int, causal: bool = False, bias: bool = True
    ) -> None:
        super().__init__()
        check_counts(dim=dim, kernel_size=kernel_size)
        if kernel_size % 2 == 0 and not causal:
            raise ValueError(
                f"kernel_size must be odd to have a centre, got {kernel_size}. "
                f"Use {kernel_size + 1}, or a causal convolution"
            )
        self.input_dim, self.causal = dim, causal
        self.past = kernel_size - 1 if causal else kernel_size // 2
        bound = 1 / math.sqrt(kernel_size)
        self.weight = nn.Parameter(torch.empty(dim, 1, kernel_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(dim).uniform_(-bound, bound)) if bias else None

    def compute(self, x: Packed, context: Context) -> Packed:
        window = context.window
        if context.history is not None and self.past < self.weight.shape[2] - 1:
            window.check_streams("a centred convolution")
        # Whole chunks of history keep the chunks' edges where they are offline.
        frames = context.with_history(self, x, window.chunk_start(self.past + window.chunk - 1))
        y = ops.depthwise_convolve(frames, self.weight, self.bias, past=self.past, window=window)
        return context.without_history(y, x.layout)


class ConformerConvolution(SequenceModule):
    """Mix neighbouring frames with a gated depthwise convolution (Gulati et al., 2020).

    Args:
        dim: Features per frame.
        kernel_size: The taps of the depthwise convolution.
        causal: Put every tap on the present and the past.
        norm: ``"layer"``, or the paper's ``"batch"``, which couples items in training.
        activation: Follows the norm.
        bias: Whether the convolutions have biases.

    >>> ConformerConvolution(dim=8, kernel_size=3)(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        kernel_size: int = 31,
        causal: bool = False,
        norm: ConvolutionNorm = "layer",
        activation: Activation = "silu",
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_counts(dim=dim)
        check_choice("norm", norm, _NORMS)
        self.input_dim = dim
        self.expand = Linear(dim, 2 * dim, bias)
        self.depthwise = DepthwiseConvolution(
            dim=dim, kernel_size=kernel_size, causal=causal, bias=bias
        )
        self.norm = _NORMS[norm](dim)
        self.activation = make_activation(activation)
        self.project = Linear(dim, dim, bias)

    def compute(self, x: Packed, context: Context) -> Packed:
        x = self.depthwise(x.map(self.expand, F.glu), context=context)
        return x.map(self.norm, self.activation, self.project)
