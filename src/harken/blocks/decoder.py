"""The Transformer decoder (Vaswani et al., 2017)."""

from functools import partial

from torch import nn

from harken.blocks.factories import Factory, Norm, builder, check_norm, split_positions
from harken.blocks.residual import Residual
from harken.blocks.stack import CrossStack
from harken.core.context import Context
from harken.core.cross import CrossModule
from harken.core.packed import Packed
from harken.core.window import CAUSAL, Window
from harken.layers.activations import Activation
from harken.layers.attention import MultiHeadAttention
from harken.layers.basic import Dropout
from harken.layers.feed_forward import FeedForward
from harken.layers.positions import PositionsName


class DecoderBlock(CrossModule):
    """A causal `TransformerBlock`, with ``cross_attention`` to the memory between its two parts.

    >>> block = DecoderBlock(
    ...     dim=8,
    ...     attention=harken.MultiHeadAttention(dim=8, num_heads=2),
    ...     cross_attention=harken.MultiHeadAttention(dim=8, num_heads=2),
    ...     feed_forward=harken.FeedForward(dim=8),
    ... )
    >>> block(torch.randn(2, 5, 8), [5, 3], memory=torch.randn(2, 9, 8)).shape
    torch.Size([2, 5, 8])
    """

    window = CAUSAL

    def __init__(
        self,
        *,
        dim: int,
        attention: nn.Module,
        cross_attention: nn.Module | None,
        feed_forward: nn.Module,
        dropout: float = 0.0,
        norm_first: bool = True,
        norm: Norm = nn.LayerNorm,
    ) -> None:
        super().__init__()
        check_norm(norm, dim, norm_first)
        self.input_dim, self.norm_first = dim, norm_first
        self.memory_dim = getattr(cross_attention, "memory_dim", None)
        self.attention_norm = norm(dim)
        self.attention = attention
        self.attends_to_itself = cross_attention is None
        self.cross_attention_norm = None if cross_attention is None else norm(dim)
        self.cross_attention = cross_attention
        self.feed_forward_norm = norm(dim)
        self.feed_forward = feed_forward
        self.dropout = Dropout(dropout)

    def compute(self, x: Packed, memory: Packed | None, context: Context) -> Packed:
        if memory is not None and self.cross_attention is None:
            raise TypeError(
                "this decoder was built with cross_attention=None, so it takes no memory"
            )
        residual = Residual(x, context, self.norm_first)
        residual.add(self.attention, self.attention_norm, self.dropout)
        if self.cross_attention is not None and self.cross_attention_norm is not None:
            residual.add(
                self.cross_attention, self.cross_attention_norm, self.dropout, memory=memory
            )
        residual.add(self.feed_forward, self.feed_forward_norm, self.dropout)
        return residual.result()


class TransformerDecoder(CrossStack):
    """A stack of decoder blocks. Positions apply to self-attention only.

    It shares the other arguments with `TransformerEncoder`.

    Args:
        memory_dim: Features per frame of the memory; by default ``dim``.
        window: What each frame sees of the others; by default the past.
        cross_attention: Builds each block's attention to the memory. It is given those of
            ``dim``, ``memory_dim``, ``num_heads`` and ``dropout`` that it takes. With None, the
            decoder reads no memory, as a language model does.

    >>> decoder = TransformerDecoder(dim=8, num_layers=2, num_heads=2)
    >>> x, memory = torch.randn(2, 5, 8), torch.randn(2, 9, 8)
    >>> decoder(x, [5, 3], memory=memory, memory_lengths=[4, 9]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        num_layers: int,
        num_heads: int,
        memory_dim: int | None = None,
        ffn_dim: int | None = None,
        dropout: float = 0.1,
        positions: PositionsName = "sinusoidal",
        max_length: int | None = None,
        window: Window = CAUSAL,
        activation: Activation = "relu",
        norm_first: bool = True,
        norm: Norm = nn.LayerNorm,
        layer_drop: float = 0.0,
        attention: Factory = MultiHeadAttention,
        cross_attention: Factory | None = MultiHeadAttention,
        feed_forward: Factory = FeedForward,
    ) -> None:
        absolute, inner = split_positions(
            positions, dim=dim, num_layers=num_layers, num_heads=num_heads, max_length=max_length
        )
        bind = partial(builder, given=self.arguments, dim=dim, dropout=dropout)
        attention = bind("attention", attention, num_heads=num_heads, positions=inner)
        if cross_attention is not None:
            cross_attention = bind(
                "cross_attention", cross_attention, num_heads=num_heads, memory_dim=memory_dim
            )
        feed_forward = bind("feed_forward", feed_forward, ffn_dim=ffn_dim, activation=activation)
        blocks = [
            DecoderBlock(
                dim=dim,
                attention=attention(),
                cross_attention=None if cross_attention is None else cross_attention(),
                feed_forward=feed_forward(),
                dropout=dropout,
                norm_first=norm_first,
                norm=norm,
            )
            for _ in range(num_layers)
        ]
        super().__init__(
            blocks,
            positions=absolute,
            norm=norm(dim) if norm_first else None,
            window=window,
            layer_drop=layer_drop,
        )
        self.attends_to_itself = cross_attention is None
