"""Feed-forward layers."""

import math
from collections.abc import Sequence
from functools import partial

from harken.core.checks import check_counts
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.layers.activations import Activation, make_activation
from harken.layers.basic import Dropout, Linear
from harken.layers.convolution import Convolution, Padding
from harken.layers.fused import gate, project_and_activate


class FeedForward(SequenceModule):
    """Two projections around an activation, on each frame alone (Vaswani et al., 2017).

    Args:
        dim: Features per frame.
        ffn_dim: Features between the projections; by default ``4 * dim``.
        activation: ``"relu"``, ``"gelu"``, ``"silu"`` or a module's class.
        dropout: Applied after the activation.
        bias: Whether the projections have biases.

    >>> FeedForward(dim=8)(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        ffn_dim: int | None = None,
        activation: Activation = "relu",
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        ffn_dim = _hidden_width(dim, ffn_dim)
        self.input_dim = dim
        self.expand = Linear(dim, ffn_dim, bias)
        self.activation = make_activation(activation)
        self.dropout = Dropout(dropout)
        self.project = Linear(ffn_dim, dim, bias)

    def compute(self, x: Packed, context: Context) -> Packed:
        hidden = project_and_activate(x.values, self.expand, self.activation, self.dropout)
        return x.with_values(self.project(hidden))


class GatedFeedForward(SequenceModule):
    """A `FeedForward` whose activation gates a second projection (Shazeer, 2020).

    With ``"silu"`` it is SwiGLU, with ``"gelu"`` GEGLU, and with ``"relu"`` ReGLU.

    Args:
        dim: Features per frame.
        ffn_dim: Features behind the gate. By default ``8 * dim / 3``, rounded up to a multiple of
            16, which gives about as many weights as a `FeedForward` has.
        activation, dropout, bias: As for `FeedForward`.

    >>> GatedFeedForward(dim=8)(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        ffn_dim: int | None = None,
        activation: Activation = "silu",
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_counts(dim=dim)
        ffn_dim = 16 * math.ceil(dim / 6) if ffn_dim is None else _hidden_width(dim, ffn_dim)
        self.input_dim = dim
        self.expand = Linear(dim, 2 * ffn_dim, bias)
        self.activation = make_activation(activation)
        self.dropout = Dropout(dropout)
        self.project = Linear(ffn_dim, dim, bias)

    def compute(self, x: Packed, context: Context) -> Packed:
        hidden = gate(self.expand(x.values), self.activation, self.dropout)
        return x.with_values(self.project(hidden))


class TwoLayer(SequenceModule):
    """A `FeedForward` with an ``output_dim``, dropout after each projection, and a ``residual``.

    >>> TwoLayer(dim=8, output_dim=3, activation="tanh")(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 3])
    """

    def __init__(
        self,
        *,
        dim: int,
        ffn_dim: int | None = None,
        output_dim: int | None = None,
        activation: Activation = "relu",
        dropout: float = 0.0,
        bias: bool = True,
        residual: bool = False,
    ) -> None:
        super().__init__()
        ffn_dim, output_dim = _hidden_width(dim, ffn_dim), dim if output_dim is None else output_dim
        check_counts(output_dim=output_dim)
        if residual and output_dim != dim:
            raise ValueError(f"a residual needs output_dim to equal dim={dim}, got {output_dim}")
        self.input_dim, self.dim, self.residual = dim, output_dim, residual
        self.expand = Linear(dim, ffn_dim, bias)
        self.activation = make_activation(activation)
        self.project = Linear(ffn_dim, output_dim, bias)
        self.dropout = Dropout(dropout)

    def compute(self, x: Packed, context: Context) -> Packed:
        y = x.map(self.expand, self.dropout, self.activation, self.project, self.dropout)
        return x + y if self.residual else y


class ConvolutionalFeedForward(SequenceModule):
    """A `FeedForward` with convolutions for its two projections (Ren et al., 2019).

    ``kernel_sizes`` gives their taps; ``causal`` and ``padding`` are as for `Convolution`.

    >>> ConvolutionalFeedForward(dim=8, kernel_sizes=(9, 1))(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        ffn_dim: int | None = None,
        kernel_sizes: tuple[int, int] = (3, 3),
        activation: Activation = "relu",
        dropout: float = 0.0,
        causal: bool = False,
        padding: Padding = "zeros",
    ) -> None:
        super().__init__()
        ffn_dim = _hidden_width(dim, ffn_dim)
        if not isinstance(kernel_sizes, Sequence) or len(kernel_sizes) != 2:
            raise TypeError(f"kernel_sizes must be a pair such as (3, 3), got {kernel_sizes!r}")
        self.input_dim = dim
        convolution = partial(Convolution, causal=causal, padding=padding)
        self.expand = convolution(dim=dim, output_dim=ffn_dim, kernel_size=kernel_sizes[0])
        self.activation = make_activation(activation)
        self.dropout = Dropout(dropout)
        self.project = convolution(dim=ffn_dim, output_dim=dim, kernel_size=kernel_sizes[1])

    def compute(self, x: Packed, context: Context) -> Packed:
        x = self.expand(x, context=context).map(self.activation, self.dropout)
        return self.project(x, context=context)


def _hidden_width(dim: int, ffn_dim: int | None) -> int:
    check_counts(dim=dim)
    ffn_dim = 4 * dim if ffn_dim is None else ffn_dim
    check_counts(ffn_dim=ffn_dim)
    return ffn_dim
