"""The Conformer that several families have."""

from collections.abc import Callable
from typing import Any

from torch import nn

from harken.blocks.conformer import ConformerBlock
from harken.blocks.stack import Stack
from harken.core.checks import check_depth
from harken.core.window import Window
from harken.interop.checkpoints.files import Settings
from harken.layers.attention import MultiHeadAttention
from harken.layers.convolution import ConformerConvolution
from harken.layers.feed_forward import FeedForward


def conformer(
    config: Settings,
    *,
    positions: Callable[[], Any],
    kernel_size: int,
    dropout: float,
    bias: bool,
    convolution_bias: bool,
    norm: nn.Module | None = None,
    window: Window | None = None,
) -> Stack:
    """With a window it is made to stream: its convolutions are causal, and have a LayerNorm."""
    dim, activation = config["hidden_size"], config.activation("hidden_act")

    def feed_forward() -> FeedForward:
        return FeedForward(
            dim=dim,
            ffn_dim=config["intermediate_size"],
            activation=activation,
            dropout=config["activation_dropout"],
            bias=bias,
        )

    def block() -> ConformerBlock:
        return ConformerBlock(
            dim=dim,
            first_feed_forward=feed_forward(),
            attention=MultiHeadAttention(
                dim=dim,
                num_heads=config["num_attention_heads"],
                dropout=config["attention_dropout"],
                positions=positions(),
                bias=bias,
            ),
            convolution=ConformerConvolution(
                dim=dim,
                kernel_size=kernel_size,
                causal=window is not None,
                norm="fixed_batch" if window is None else "layer",
                activation=activation,
                bias=convolution_bias,
            ),
            last_feed_forward=feed_forward(),
            dropout=dropout,
        )

    check_depth(config["num_hidden_layers"])
    blocks = [block() for _ in range(config["num_hidden_layers"])]
    return Stack(blocks, norm=norm, window=window, layer_drop=config["layerdrop"])
