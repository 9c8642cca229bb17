"""Convolutions over time that keep the number of frames."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from harken import ops
from harken.core.checks import check_choice, check_counts
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.core.parts import apply
from harken.core.window import FULL
from harken.layers.activations import Activation, make_activation
from harken.layers.basic import Linear
from harken.layers.fused import normalize
from harken.layers.norms import BatchNorm, FixedBatchNorm, ItemNorm

ConvolutionNorm = Literal["layer", "batch", "fixed_batch", "item"]
Padding = Literal["zeros", "reflect"]

_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "layer": nn.LayerNorm,
    "batch": BatchNorm,
    "fixed_batch": FixedBatchNorm,
    "item": lambda dim: ItemNorm(dim=dim),
}


class Convolution(SequenceModule):
    """Convolve over time. Taps past the window's right edge read zeros.

    Args:
        dim: Channels per frame.
        kernel_size: How many taps; odd, unless ``causal``.
        output_dim: Channels per output frame; by default ``dim``.
        groups, dilation: As for `torch.nn.Conv1d`.
        causal: Put every tap on the present and the past, instead of centring them.
        padding: What lies beyond an item: ``"zeros"``, or with ``"reflect"`` its reflection. That
            would show the future, so under a window with a right edge it is zeros too.
        bias: Whether to add a bias.

    >>> Convolution(dim=8, output_dim=4, kernel_size=3)(torch.randn(2, 5, 8), [5, 1]).shape
    torch.Size([2, 5, 4])
    """

    dilation = 1

    def __init__(
        self,
        *,
        dim: int,
        kernel_size: int,
        output_dim: int | None = None,
        groups: int = 1,
        dilation: int = 1,
        causal: bool = False,
        padding: Padding = "zeros",
        bias: bool = True,
    ) -> None:
        super().__init__()
        output_dim = dim if output_dim is None else output_dim
        check_counts(dim=dim, kernel_size=kernel_size, output_dim=output_dim, groups=groups)
        check_counts(dilation=dilation)
        check_choice("padding", padding, ("zeros",) if causal else ("zeros", "reflect"))
        if dim % groups or output_dim % groups:
            raise ValueError(f"groups={groups} must divide dim={dim} and output_dim={output_dim}")
        if kernel_size % 2 == 0 and not causal:
            raise ValueError(
                f"kernel_size must be odd to have a centre, got {kernel_size}. "
                f"Use {kernel_size + 1}, or a causal convolution"
            )
        self.input_dim, self.padding = dim, padding
        self.dim, self.dilation = output_dim, dilation
        self.past = kernel_size - 1 if causal else kernel_size // 2
        self.future = kernel_size - 1 - self.past
        weight = torch.empty(output_dim, dim // groups, kernel_size)
        bound = weight.shape[1:].numel() ** -0.5
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(output_dim).uniform_(-bound, bound)) if bias else None

    def compute(self, x: Packed, context: Context) -> Packed:
        window = context.window
        if self.future:
            context.require_steps("a centred convolution")
        # Whole chunks of history keep the chunks' edges where they are offline.
        reach = window.chunk_start(self.past * self.dilation + window.chunk - 1)
        frames = context.with_history(self, x, reach)
        reflect = self.padding == "reflect" and window.right is None
        if context.state is not None and not is_compiling() and x.layout.longest <= window.chunk:
            window = FULL  # The one new chunk ends where its item does.
        y = ops.convolve(
            frames,
            *self._kernel(x),
            past=self.past,
            dilation=self.dilation,
            window=window,
            reflect=reflect,
        )
        return context.without_history(y, x.layout)

    def _kernel(self, x: Packed) -> tuple[Tensor, Tensor | None]:
        return self.weight, self.bias


class DepthwiseConvolution(Convolution):
    """A `Convolution` of each channel alone.

    >>> DepthwiseConvolution(dim=8, kernel_size=31)(torch.randn(2, 5, 8), [5, 1]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        kernel_size: int,
        dilation: int = 1,
        causal: bool = False,
        padding: Padding = "zeros",
        bias: bool = True,
    ) -> None:
        super().__init__(
            dim=dim,
            kernel_size=kernel_size,
            groups=dim,
            dilation=dilation,
            causal=causal,
            padding=padding,
            bias=bias,
        )


class HeadConvolution(DepthwiseConvolution):
    """A `DepthwiseConvolution` whose channels share one kernel for each head."""

    def __init__(self, *, num_heads: int, kernel_size: int) -> None:
        super().__init__(dim=num_heads, kernel_size=kernel_size, bias=False)
        self.input_dim = None

    def _kernel(self, x: Packed) -> tuple[Tensor, Tensor | None]:
        return self.weight.repeat_interleave(x.values.shape[1] // len(self.weight), dim=0), None


class ConformerConvolution(SequenceModule):
    """Mix neighbouring frames with a gated depthwise convolution (Gulati et al., 2020).

    Args:
        dim: Features per frame.
        kernel_size: The taps of the depthwise convolution.
        causal: Put every tap on the present and the past.
        norm: ``"layer"``; the paper's ``"batch"``, which couples items in training;
            ``"fixed_batch"``, whose statistics never change; or ``"item"``, an `ItemNorm`.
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
        gated = ops.activate(self.expand(x.values), "sigmoid", gated=True)
        x, norm = self.depthwise(x.with_values(gated), context=context), self.norm
        if type(norm) is nn.LayerNorm:
            return x.with_values(self.project(normalize(x.values, norm, self.activation)))
        return apply(norm, x, context).map(self.activation, self.project)
