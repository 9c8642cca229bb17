"""Attention, Transformer and Conformer blocks that never compute on padding."""

from harken import ops, testing
from harken.blocks.conformer import ConformerBlock, ConformerEncoder
from harken.blocks.stack import Stack
from harken.blocks.transformer import TransformerBlock, TransformerEncoder
from harken.core.context import Context
from harken.core.module import CrossModule, ResizingModule, SequenceModule
from harken.core.packed import Packed, pack
from harken.core.recorder import Recording, record
from harken.core.window import Window
from harken.layers.attention import MultiHeadAttention
from harken.layers.basic import Dropout, Linear
from harken.layers.convolution import ConformerConvolution, DepthwiseConvolution
from harken.layers.feed_forward import FeedForward
from harken.layers.norms import BatchNorm
from harken.layers.positions import (
    LearnedPositions,
    Positions,
    RelativePositions,
    RotaryPositions,
    SinusoidalPositions,
)
from harken.layers.subsampling import ConvolutionalSubsampling
from harken.models.ctc import CTCModel, ctc_greedy, ctc_loss
from harken.ops import attention_route

__all__ = [
    "BatchNorm",
    "CTCModel",
    "ConformerBlock",
    "ConformerConvolution",
    "ConformerEncoder",
    "Context",
    "ConvolutionalSubsampling",
    "CrossModule",
    "DepthwiseConvolution",
    "Dropout",
    "FeedForward",
    "LearnedPositions",
    "Linear",
    "MultiHeadAttention",
    "Packed",
    "Positions",
    "Recording",
    "RelativePositions",
    "ResizingModule",
    "RotaryPositions",
    "SequenceModule",
    "SinusoidalPositions",
    "Stack",
    "TransformerBlock",
    "TransformerEncoder",
    "Window",
    "attention_route",
    "ctc_greedy",
    "ctc_loss",
    "ops",
    "pack",
    "record",
    "testing",
]
