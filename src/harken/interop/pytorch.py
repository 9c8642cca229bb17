"""`torch.nn`: its frame-wise layers, attention and Transformer."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken import ops
from harken.blocks.decoder import DecoderBlock
from harken.blocks.stack import CrossStack, Stack
from harken.blocks.transformer import TransformerBlock
from harken.core.torch_internals import buffer_slots, parameter_slots
from harken.core.window import CAUSAL
from harken.interop.conversion import Conversion, converts
from harken.layers.attention import MultiHeadAttention
from harken.layers.basic import Dropout, Linear
from harken.layers.convolution import Convolution, Padding
from harken.layers.embedding import Embedding
from harken.layers.feed_forward import FeedForward
from harken.layers.norms import BatchNorm
from harken.layers.positions import SinusoidalPositions
from harken.models.seq2seq import SequenceToSequence

_ACTIVATIONS = (
    *(nn.CELU, nn.ELU, nn.GELU, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh, nn.Identity),
    *(nn.LeakyReLU, nn.Mish, nn.ReLU, nn.ReLU6, nn.SELU, nn.SiLU, nn.Sigmoid, nn.Softplus, nn.Tanh),
)
_FUNCTIONS: dict[Callable[..., Tensor], type[nn.Module]] = {
    F.relu: nn.ReLU,
    torch.relu: nn.ReLU,
    F.gelu: nn.GELU,
    F.silu: nn.SiLU,
    F.mish: nn.Mish,
    F.elu: nn.ELU,
    F.leaky_relu: nn.LeakyReLU,
    torch.tanh: nn.Tanh,
}


@converts(*_ACTIVATIONS, nn.LayerNorm, nn.RMSNorm, nn.GRUCell, nn.LSTMCell, nn.RNNCell, nn.PReLU)
def same(peer: Any, c: Conversion, kind: type[nn.Module] | None = None, axes: int = 1) -> Any:
    """A layer of the same class and settings, for frames of so many ``axes``."""
    if isinstance(peer, nn.PReLU) and peer.num_parameters > 1:
        c.refuse(peer, "it has a slope for each index of axis 1, which is not the features")
    if len(getattr(peer, "normalized_shape", ())) > axes:
        c.refuse(peer, "it normalises over more than each frame's features")
    ours = object.__new__(kind or type(peer))
    nn.Module.__init__(ours)
    vars(ours).update({name: v for name, v in vars(peer).items() if not name.startswith("_")})
    parameter_slots(ours).update(parameter_slots(peer))
    buffer_slots(ours).update(buffer_slots(peer))
    return c.link_all(ours, peer)


converts(nn.Dropout)(lambda peer, c: Dropout(peer.p))
converts(nn.Sequential)(lambda peer, c: Stack([c.part(layer) for layer in peer]))
batch_norm = partial(same, kind=BatchNorm)


@converts(nn.Linear)
def linear(peer: nn.Linear, c: Conversion) -> nn.Module:
    return c.link_all(Linear(peer.in_features, peer.out_features, peer.bias is not None), peer)


def pointwise(peer: nn.Conv1d, c: Conversion) -> nn.Module:
    """A convolution of one tap is a projection."""
    if (c.expect(peer, nn.Conv1d).kernel_size, peer.stride, peer.groups) != ((1,), (1,), 1):
        c.refuse(peer, "its place needs a pointwise convolution")
    ours = Linear(peer.in_channels, peer.out_channels, peer.bias is not None)
    return c.link_all(ours, peer, lambda weight: weight.squeeze(2))


def convolution(
    peer: nn.Conv1d, c: Conversion, causal: bool = False, padding: Padding = "zeros"
) -> nn.Module:
    (taps,) = c.expect(peer, nn.Conv1d).kernel_size
    if peer.stride != (1,) or not (causal or taps % 2):
        c.refuse(peer, "only convolutions without a stride or an off-centre kernel convert")
    if peer.padding_mode != "zeros":
        c.refuse(peer, f"it has padding_mode={peer.padding_mode!r}")
    ours = Convolution(
        dim=peer.in_channels,
        output_dim=peer.out_channels,
        kernel_size=taps,
        groups=peer.groups,
        dilation=peer.dilation[0],
        causal=causal,
        padding=padding,
        bias=peer.bias is not None,
    )
    return c.link_all(ours, peer)


@converts(nn.Embedding)
def embedding(peer: nn.Embedding, c: Conversion, scale: float = 1.0) -> nn.Module:
    ours = Embedding(vocab_size=peer.num_embeddings, dim=peer.embedding_dim, scale=scale)
    ours.table = same(c.expect(peer, nn.Embedding), c)
    return ours


def sinusoids(peer: Any, c: Conversion) -> SinusoidalPositions:
    """The module of PyTorch's tutorial, which keeps its table as ``pe``."""
    stored = peer.pe[0, :64]
    times = torch.arange(len(stored), device="cpu")
    # Loose, since the table may have been through half precision.
    if not torch.allclose(stored.float().cpu(), ops.sinusoids(times, stored.shape[1]), atol=0.01):
        c.refuse(peer, "its table is not the sinusoids that it was built with")
    c.discard(peer.pe)
    return SinusoidalPositions()


@cache  # Folds that are one object keep a shared weight shared.
def part_of(index: int, count: int) -> Callable[[Tensor], Tensor]:
    """Cut one of ``count`` projections out of a fused one."""
    return lambda fused: fused.unflatten(0, (count, -1))[index]


@converts(nn.MultiheadAttention)
def attention(peer: nn.MultiheadAttention, c: Conversion) -> nn.Module:
    ours = MultiHeadAttention(
        dim=peer.embed_dim,
        num_heads=peer.num_heads,
        dropout=peer.dropout,
        memory_dim=peer.kdim,
        memory_values_dim=peer.vdim,
        bias=peer.in_proj_bias is not None,
        learned_key=peer.bias_k is not None,
        zero_key=peer.add_zero_attn,
    )
    for index, projection in enumerate((ours.query, ours.key, ours.value)):
        c.link(projection, "weight", peer, "in_proj_weight", part_of(index, 3))
        c.link(projection, "weight", peer, f"{'qkv'[index]}_proj_weight")
        c.link(projection, "bias", peer, "in_proj_bias", part_of(index, 3))
    heads = peer.num_heads
    for name, source in (("learned_key", "bias_k"), ("learned_value", "bias_v")):
        c.link(ours, name, peer, source, lambda extra: extra.view(1, heads, -1))
    return c.graft(ours, output=peer.out_proj)


def feed_forward(c: Conversion, expand: Any, activation: Any, dropout: Any, project: Any) -> Any:
    ours = FeedForward(dim=c.part(expand).in_features, ffn_dim=expand.out_features)
    if isinstance(activation, nn.Module):
        c.graft(ours, activation=activation)
    elif activation in _FUNCTIONS:
        ours.activation = _FUNCTIONS[activation]()
    else:
        c.refuse(expand, f"it is followed by {activation!r}. Make that a module, such as nn.GELU()")
    return c.graft(ours, expand=expand, dropout=dropout, project=project)


@converts(nn.TransformerEncoderLayer)
def _encoder_layer(peer: nn.TransformerEncoderLayer, c: Conversion) -> nn.Module:
    block = TransformerBlock(**_layer_parts(peer, c))
    dropout = c.dropout(peer.dropout1, peer.dropout2)
    return c.graft(block, attention_norm=peer.norm1, feed_forward_norm=peer.norm2, dropout=dropout)


@converts(nn.TransformerDecoderLayer)
def _decoder_layer(peer: nn.TransformerDecoderLayer, c: Conversion) -> nn.Module:
    return decoder_norms(
        DecoderBlock(cross_attention=c.part(peer.multihead_attn), **_layer_parts(peer, c)), peer, c
    )


def decoder_norms(block: DecoderBlock, peer: Any, c: Conversion) -> nn.Module:
    return c.graft(
        block,
        attention_norm=peer.norm1,
        cross_attention_norm=peer.norm2,
        feed_forward_norm=peer.norm3,
        dropout=c.dropout(peer.dropout1, peer.dropout2, peer.dropout3),
    )


def _layer_parts(peer: Any, c: Conversion) -> dict[str, Any]:
    return {
        "attention": c.part(peer.self_attn),
        "feed_forward": feed_forward(c, peer.linear1, peer.activation, peer.dropout, peer.linear2),
        "dim": peer.linear1.in_features,
        "norm_first": bool(peer.norm_first),
    }


@converts(nn.TransformerEncoder)
def encoder(peer: Any, c: Conversion, layer_drop: float = 0.0) -> nn.Module:
    blocks = [c.part(layer) for layer in peer.layers]
    return Stack(blocks, norm=c.part(peer.norm), layer_drop=layer_drop)


@converts(nn.TransformerDecoder)
def decoder(peer: Any, c: Conversion) -> nn.Module:
    blocks = [c.part(layer) for layer in peer.layers]
    return CrossStack(blocks, norm=c.part(peer.norm), window=CAUSAL)


@converts(nn.Transformer)
def _transformer(peer: nn.Transformer, c: Conversion) -> nn.Module:
    return SequenceToSequence(
        encoder=c.part(peer.encoder), decoder=c.part(peer.decoder), vocab_size=None
    )
