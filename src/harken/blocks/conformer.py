"""The Conformer encoder (Gulati et al., 2020)."""

from functools import partial

from torch import nn

from harken.blocks.factories import Factory, Norm, builder, check_norm, split_positions
from harken.blocks.residual import Residual
from harken.blocks.stack import Stack
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.core.window import Window
from harken.layers.activations import Activation
from harken.layers.attention import MultiHeadAttention
from harken.layers.basic import Dropout
from harken.layers.convolution import ConformerConvolution
from harken.layers.feed_forward import FeedForward
from harken.layers.positions import PositionsName


class ConformerBlock(SequenceModule):
    """Attention and a convolution between two half-step feed-forward layers, then a norm.

    Args:
        dim: Features per frame.
        first_feed_forward: Any module that is called like a `FeedForward`.
        attention: Any module that mixes frames.
        convolution: Any module that is called like a `ConformerConvolution`.
        last_feed_forward: As the first.
        dropout: Applied to the output of each of the four.
        norm: Builds a norm from ``dim``.
        convolution_first: Run the convolution before the attention.

    >>> block = ConformerBlock(
    ...     dim=8,
    ...     first_feed_forward=harken.FeedForward(dim=8),
    ...     attention=harken.MultiHeadAttention(dim=8, num_heads=2),
    ...     convolution=harken.ConformerConvolution(dim=8),
    ...     last_feed_forward=harken.FeedForward(dim=8),
    ... )
    >>> block(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    _window_source = "attention"

    def __init__(
        self,
        *,
        dim: int,
        first_feed_forward: nn.Module,
        attention: nn.Module,
        convolution: nn.Module,
        last_feed_forward: nn.Module,
        dropout: float = 0.0,
        norm: Norm = nn.LayerNorm,
        convolution_first: bool = False,
    ) -> None:
        super().__init__()
        check_norm(norm, dim)
        self.input_dim, self.convolution_first = dim, convolution_first
        self.first_norm = norm(dim)
        self.first_feed_forward = first_feed_forward
        self.attention_norm = norm(dim)
        self.attention = attention
        self.attention_dropout = Dropout(dropout)
        self.convolution_norm = norm(dim)
        self.convolution = convolution
        self.last_norm = norm(dim)
        self.last_feed_forward = last_feed_forward
        self.norm = norm(dim)
        self.dropout = Dropout(dropout)

    def compute(self, x: Packed, context: Context) -> Packed:
        residual = Residual(x, context)
        residual.add(self.first_feed_forward, self.first_norm, self.dropout, weight=0.5)
        if self.convolution_first:
            residual.add(self.convolution, self.convolution_norm, self.dropout)
        residual.add(self.attention, self.attention_norm, self.attention_dropout)
        if not self.convolution_first:
            residual.add(self.convolution, self.convolution_norm, self.dropout)
        residual.add(self.last_feed_forward, self.last_norm, self.dropout, weight=0.5)
        return residual.result(self.norm)


class ConformerEncoder(Stack):
    """A stack of Conformer blocks.

    Args:
        dim: Features per frame.
        num_layers: How many blocks.
        num_heads: Heads per attention.
        ffn_dim: The width inside the feed-forward layers; by default ``4 * dim``.
        kernel_size: The taps of the depthwise convolutions.
        dropout: Applied to attention weights, inside feed-forward layers and before each sum.
        positions: ``"relative"``, ``"rotary"`` or ``"alibi"``, in each attention;
            ``"sinusoidal"`` or ``"learned"``, added to the input; or None.
        max_length: The limit of learned positions; by default 2,048.
        window: What each frame sees, unless a call says otherwise; by default everything.
        activation: ``"silu"``, ``"relu"``, ``"gelu"`` or a module's class.
        norm: Builds each block's norms from ``dim``. The convolution has its own.
        layer_drop: The probability of skipping each block in training.
        attention: Builds each block's attention. It is given those of ``dim``, ``num_heads``,
            ``dropout`` and ``positions`` that it takes.
        convolution: Likewise, with ``dim``, ``dropout``, ``kernel_size`` and ``activation``. For
            BatchNorm pass ``functools.partial(harken.ConformerConvolution, norm="batch")``.
        feed_forward: Likewise, with ``dim``, ``ffn_dim``, ``activation`` and ``dropout``.

    >>> encoder = ConformerEncoder(dim=8, num_layers=2, num_heads=2)
    >>> encoder(torch.randn(2, 5, 8), [5, 3], window=harken.Window.causal()).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        num_layers: int,
        num_heads: int,
        ffn_dim: int | None = None,
        kernel_size: int = 31,
        dropout: float = 0.1,
        positions: PositionsName = "relative",
        max_length: int | None = None,
        window: Window | None = None,
        activation: Activation = "silu",
        norm: Norm = nn.LayerNorm,
        layer_drop: float = 0.0,
        attention: Factory = MultiHeadAttention,
        convolution: Factory = ConformerConvolution,
        feed_forward: Factory = FeedForward,
    ) -> None:
        absolute, inner = split_positions(
            positions, dim=dim, num_layers=num_layers, num_heads=num_heads, max_length=max_length
        )
        bind = partial(builder, given=self.arguments, dim=dim, dropout=dropout)
        attention = bind("attention", attention, num_heads=num_heads, positions=inner)
        convolution = bind(
            "convolution", convolution, kernel_size=kernel_size, activation=activation
        )
        feed_forward = bind("feed_forward", feed_forward, ffn_dim=ffn_dim, activation=activation)
        blocks = (
            ConformerBlock(
                dim=dim,
                first_feed_forward=feed_forward(),
                attention=attention(),
                convolution=convolution(),
                last_feed_forward=feed_forward(),
                dropout=dropout,
                norm=norm,
            )
            for _ in range(num_layers)
        )
        super().__init__(blocks, positions=absolute, window=window, layer_drop=layer_drop)
