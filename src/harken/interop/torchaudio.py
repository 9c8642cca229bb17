"""torchaudio's Conformer."""

from typing import Any

from torch import nn

from harken.blocks.conformer import ConformerBlock
from harken.blocks.stack import Stack
from harken.interop import pytorch
from harken.interop.conversion import Conversion, converts
from harken.layers.convolution import ConformerConvolution
from harken.layers.norms import ItemNorm

_MODULE = "torchaudio.models.conformer"


@converts(f"{_MODULE}.Conformer")
def _conformer(peer: Any, c: Conversion) -> nn.Module:
    return Stack([c.part(layer) for layer in peer.conformer_layers])


@converts(f"{_MODULE}.ConformerLayer")
def _layer(peer: Any, c: Conversion) -> nn.Module:
    first, last = (
        c.layers(c.expect(half, f"{_MODULE}._FeedForwardModule").sequential, 6)
        for half in (peer.ffn1, peer.ffn2)
    )
    gated = c.expect(peer.conv_module, f"{_MODULE}._ConvolutionModule")
    expand, _, depthwise, norm, activation, project, dropout = c.layers(gated.sequential, 7)
    convolution = c.graft(ConformerConvolution(dim=expand.in_channels), activation=activation)
    convolution.expand = c.part(expand, pytorch.pointwise)
    convolution.depthwise = c.part(depthwise, pytorch.convolution)
    convolution.norm = c.part(norm, _norm)
    convolution.project = c.part(project, pytorch.pointwise)
    block = ConformerBlock(
        dim=expand.in_channels,
        first_feed_forward=pytorch.feed_forward(c, *first[1:5]),
        attention=c.part(peer.self_attn),
        convolution=convolution,
        last_feed_forward=pytorch.feed_forward(c, *last[1:5]),
        convolution_first=peer.convolution_first,
    )
    return c.graft(
        block,
        first_norm=first[0],
        attention_norm=peer.self_attn_layer_norm,
        attention_dropout=peer.self_attn_dropout,
        convolution_norm=gated.layer_norm,
        last_norm=last[0],
        norm=peer.final_layer_norm,
        dropout=c.dropout(dropout, first[5], last[5]),
    )


def _norm(peer: Any, c: Conversion) -> nn.Module:
    if type(peer) is nn.GroupNorm and peer.num_groups == 1:
        return c.link_all(ItemNorm(dim=peer.num_channels, eps=peer.eps), peer)
    return pytorch.batch_norm(c.expect(peer, nn.BatchNorm1d), c)
