"""The Branchformer encoder (Peng et al., 2022)."""

from functools import partial

import torch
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
from harken.layers.basic import Dropout, Linear
from harken.layers.fused import normalize
from harken.layers.gating import ConvolutionalGating
from harken.layers.positions import PositionsName


class BranchformerBlock(SequenceModule):
    """Attention and a convolution side by side, concatenated and projected.

    Args:
        dim: Features per frame.
        attention: Any module that mixes frames.
        convolution: Any module that is called like a `ConvolutionalGating`.
        feed_forward: Follows the projection, with a norm and a residual connection of its own.
        dropout: Applied to each branch, to their projection and to the feed-forward layer.
        norm: Builds a norm from ``dim``.

    >>> block = BranchformerBlock(
    ...     dim=8,
    ...     attention=harken.MultiHeadAttention(dim=8, num_heads=2),
    ...     convolution=harken.ConvolutionalGating(dim=8),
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
        convolution: nn.Module,
        feed_forward: nn.Module | None = None,
        dropout: float = 0.0,
        norm: Norm = nn.LayerNorm,
    ) -> None:
        super().__init__()
        check_norm(norm, dim)
        self.input_dim = dim
        self.attention_norm = norm(dim)
        self.attention = attention
        self.convolution_norm = norm(dim)
        self.convolution = convolution
        self.merge = Linear(2 * dim, dim)
        self.dropout = Dropout(dropout)
        if feed_forward is not None:
            self.feed_forward_norm, self.feed_forward = norm(dim), feed_forward

    def compute(self, x: Packed, context: Context) -> Packed:
        far = self.attention(
            x.with_values(normalize(x.values, self.attention_norm)), context=context
        )
        near = self.convolution(
            x.with_values(normalize(x.values, self.convolution_norm)), context=context
        )
        both = x.with_values(torch.cat([far.values, near.values], dim=1))
        residual = Residual(x + both.map(self.dropout, self.merge, self.dropout), context)
        if hasattr(self, "feed_forward"):
            residual.add(self.feed_forward, self.feed_forward_norm, self.dropout)
        return residual.result()


class BranchformerEncoder(Stack):
    """A stack of Branchformer blocks, then a norm.

    It shares the other arguments with `ConformerEncoder`.

    Args:
        gating_dim: The width that the convolutional branch expands to; by default ``6 * dim``.
        gate_activation: Applied to the gate.
        gate_projection: Project the gate after its convolution.
        convolution: Builds each block's convolutional branch. It is given those of ``dim``,
            ``kernel_size``, ``activation``, ``dropout`` and the three above that it takes.
        feed_forward: Builds a layer to end each block with; by default there is none.

    >>> encoder = BranchformerEncoder(dim=8, num_layers=2, num_heads=2)
    >>> encoder(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        num_layers: int,
        num_heads: int,
        gating_dim: int | None = None,
        ffn_dim: int | None = None,
        kernel_size: int = 31,
        dropout: float = 0.1,
        positions: PositionsName = "relative",
        max_length: int | None = None,
        window: Window | None = None,
        activation: Activation = "gelu",
        gate_activation: Activation = "identity",
        gate_projection: bool = False,
        norm: Norm = nn.LayerNorm,
        layer_drop: float = 0.0,
        attention: Factory = MultiHeadAttention,
        convolution: Factory = ConvolutionalGating,
        feed_forward: Factory | None = None,
    ) -> None:
        absolute, inner = split_positions(
            positions, dim=dim, num_layers=num_layers, num_heads=num_heads, max_length=max_length
        )
        bind = partial(builder, given=self.arguments, dim=dim, dropout=dropout)
        attention = bind("attention", attention, num_heads=num_heads, positions=inner)
        convolution = bind(
            "convolution",
            convolution,
            gating_dim=gating_dim,
            kernel_size=kernel_size,
            activation=activation,
            gate_activation=gate_activation,
            gate_projection=gate_projection,
        )
        if feed_forward is not None:
            feed_forward = bind(
                "feed_forward", feed_forward, ffn_dim=ffn_dim, activation=activation
            )
        elif ffn_dim is not None:
            raise ValueError("ffn_dim would have no effect. Pass feed_forward=harken.FeedForward")
        blocks = [
            BranchformerBlock(
                dim=dim,
                attention=attention(),
                convolution=convolution(),
                feed_forward=None if feed_forward is None else feed_forward(),
                dropout=dropout,
                norm=norm,
            )
            for _ in range(num_layers)
        ]
        super().__init__(
            blocks, positions=absolute, norm=norm(dim), window=window, layer_drop=layer_drop
        )
