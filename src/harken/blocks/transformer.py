"""The Transformer encoder (Vaswani et al., 2017)."""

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
from harken.layers.feed_forward import FeedForward
from harken.layers.positions import PositionsName


class TransformerBlock(SequenceModule):
    """Self-attention, then a feed-forward layer, each with a residual connection.

    Args:
        dim: Features per frame.
        attention: Any module that mixes frames.
        feed_forward: Any module that is called like a `FeedForward`.
        dropout: Applied to the output of each of the two.
        norm_first: Normalise each one's input (Xiong et al., 2020), and not each sum.
        norm: Builds a norm from ``dim``.

    >>> block = TransformerBlock(
    ...     dim=8,
    ...     attention=harken.MultiHeadAttention(dim=8, num_heads=2),
    ...     feed_forward=harken.FeedForward(dim=8),
    ... )
    >>> block(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    _window_source = "attention"

    def __init__(
        self,
        *,
        dim: int,
        attention: nn.Module,
        feed_forward: nn.Module,
        dropout: float = 0.0,
        norm_first: bool = True,
        norm: Norm = nn.LayerNorm,
    ) -> None:
        super().__init__()
        check_norm(norm, dim, norm_first)
        self.input_dim, self.norm_first = dim, norm_first
        self.attention_norm = norm(dim)
        self.attention = attention
        self.feed_forward_norm = norm(dim)
        self.feed_forward = feed_forward
        self.dropout = Dropout(dropout)

    def compute(self, x: Packed, context: Context) -> Packed:
        residual = Residual(x, context, self.norm_first)
        residual.add(self.attention, self.attention_norm, self.dropout)
        residual.add(self.feed_forward, self.feed_forward_norm, self.dropout)
        return residual.result()


class TransformerEncoder(Stack):
    """A stack of Transformer blocks. With ``norm_first`` it ends with a norm.

    Args:
        dim: Features per frame.
        num_layers: How many blocks.
        num_heads: Heads per attention.
        ffn_dim: The width inside the feed-forward layers; by default ``4 * dim``.
        dropout: Applied to attention weights, inside feed-forward layers and before each sum.
        positions: ``"sinusoidal"`` or ``"learned"``, added to the input; ``"relative"``,
            ``"rotary"`` or ``"alibi"``, in each attention; or None.
        max_length: The limit of learned positions; by default 2,048.
        window: What each frame sees, unless a call says otherwise; by default everything.
        activation: ``"relu"``, ``"gelu"``, ``"silu"`` or a module's class.
        norm_first: Pre-norm, or with False the original post-norm.
        norm: Builds a norm from ``dim``.
        layer_drop: The probability of skipping each block in training.
        attention: Builds each block's attention. It is given those of ``dim``, ``num_heads``,
            ``dropout`` and ``positions`` that it takes.
        feed_forward: Likewise, with ``dim``, ``ffn_dim``, ``activation`` and ``dropout``.

    >>> encoder = TransformerEncoder(dim=8, num_layers=2, num_heads=2)
    >>> encoder(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        num_layers: int,
        num_heads: int,
        ffn_dim: int | None = None,
        dropout: float = 0.1,
        positions: PositionsName = "sinusoidal",
        max_length: int | None = None,
        window: Window | None = None,
        activation: Activation = "relu",
        norm_first: bool = True,
        norm: Norm = nn.LayerNorm,
        layer_drop: float = 0.0,
        attention: Factory = MultiHeadAttention,
        feed_forward: Factory = FeedForward,
    ) -> None:
        absolute, inner = split_positions(
            positions, dim=dim, num_layers=num_layers, num_heads=num_heads, max_length=max_length
        )
        bind = partial(builder, given=self.arguments, dim=dim, dropout=dropout)
        attention = bind("attention", attention, num_heads=num_heads, positions=inner)
        feed_forward = bind("feed_forward", feed_forward, ffn_dim=ffn_dim, activation=activation)
        blocks = [
            TransformerBlock(
                dim=dim,
                attention=attention(),
                feed_forward=feed_forward(),
                dropout=dropout,
                norm_first=norm_first,
                norm=norm,
            )
            for _ in range(num_layers)
        ]
        final = norm(dim) if norm_first else None
        super().__init__(
            blocks, positions=absolute, norm=final, window=window, layer_drop=layer_drop
        )
