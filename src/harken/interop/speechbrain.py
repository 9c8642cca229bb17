"""SpeechBrain's Transformer, Conformer and Branchformer, and the models made of them."""

from typing import Any

from torch import nn

from harken.blocks.branchformer import BranchformerBlock
from harken.blocks.conformer import ConformerBlock
from harken.blocks.decoder import DecoderBlock
from harken.blocks.stack import Stack
from harken.blocks.transformer import TransformerBlock
from harken.core.window import CAUSAL, FULL
from harken.interop import pytorch
from harken.interop.conversion import Conversion, converts
from harken.interop.speechbrain_layers import TRANSFORMER, attention
from harken.layers.attention import MultiHeadAttention
from harken.layers.convolution import ConformerConvolution
from harken.layers.feed_forward import ConvolutionalFeedForward
from harken.layers.gating import ConvolutionalGating
from harken.models.language import LanguageModel
from harken.models.seq2seq import SequenceToSequence

ENCODERS = tuple(
    f"{TRANSFORMER}.{name}.{name}Encoder" for name in ("Transformer", "Conformer", "Branchformer")
)
DECODER = f"{TRANSFORMER}.Transformer.TransformerDecoder"
LANGUAGE_MODEL = f"{TRANSFORMER}.TransformerLM.TransformerLM"
_GATED = f"{TRANSFORMER}.Conformer.ConvolutionModule"

converts(*ENCODERS)(lambda peer, c: pytorch.encoder(peer, c, peer.layerdrop_prob))
converts(DECODER)(pytorch.decoder)


@converts(f"{TRANSFORMER}.Transformer.TransformerEncoderLayer")
def _encoder_layer(peer: Any, c: Conversion) -> nn.Module:
    mixer = attention(peer.self_att, c, cross=False)
    block = TransformerBlock(
        dim=mixer.input_dim,
        attention=mixer,
        feed_forward=c.part(peer.pos_ffn, _convolutions if peer.pos_ffn_type == "1dcnn" else None),
        norm_first=bool(peer.normalize_before),
    )
    dropout = c.dropout(peer.dropout1, peer.dropout2)
    return c.graft(block, attention_norm=peer.norm1, feed_forward_norm=peer.norm2, dropout=dropout)


def _convolutions(peer: Any, c: Conversion) -> nn.Module:
    expand, activation, project = c.layers(peer, 3)
    ours = ConvolutionalFeedForward(dim=c.part(expand).input_dim)
    return c.graft(ours, expand=expand, activation=activation, project=project)


@converts(f"{TRANSFORMER}.Transformer.TransformerDecoderLayer")
def _decoder_layer(peer: Any, c: Conversion) -> nn.Module:
    mixer = attention(peer.self_attn, c, cross=False)
    block = DecoderBlock(
        dim=mixer.input_dim,
        attention=mixer,
        cross_attention=attention(peer.multihead_attn, c, cross=True),
        feed_forward=c.part(peer.pos_ffn),
        norm_first=bool(peer.normalize_before),
    )
    return pytorch.decoder_norms(block, peer, c)


def _gated(peer: Any, c: Conversion) -> nn.Module:
    """A Conformer's convolution, less the norm before it and the dropout after it."""
    expand, _ = c.layers(c.expect(peer, _GATED).bottleneck, 2)
    norm, activation, project, _ = c.layers(peer.after_conv, 4)
    ours = ConformerConvolution(dim=expand.in_channels)
    ours.expand = c.part(expand, pytorch.pointwise)
    ours.depthwise = c.part(peer.conv, lambda conv, c: pytorch.convolution(conv, c, peer.causal))
    return c.graft(ours, norm=norm, activation=activation, project=project)


@converts(_GATED)
def _convolution_module(peer: Any, c: Conversion) -> nn.Module:
    return Stack([c.part(peer.layer_norm), _gated(peer, c), c.part(peer.after_conv[3])])


@converts(f"{TRANSFORMER}.Conformer.ConformerEncoderLayer")
def _conformer_layer(peer: Any, c: Conversion) -> nn.Module:
    first, last = c.layers(peer.ffn_module1, 3), c.layers(peer.ffn_module2, 3)
    gated, mixer = peer.convolution_module, attention(peer.mha_layer, c, cross=False)
    block = ConformerBlock(
        dim=mixer.input_dim,
        first_feed_forward=c.part(first[1]),
        attention=mixer,
        convolution=c.part(gated, _gated),
        last_feed_forward=c.part(last[1]),
    )
    # The layer has a dropout for attention's output, and never calls it.
    return c.graft(
        block,
        first_norm=first[0],
        attention_norm=peer.norm1,
        convolution_norm=gated.layer_norm,
        last_norm=last[0],
        norm=peer.norm2,
        dropout=c.dropout(first[2], gated.after_conv[3], last[2]),
    )


@converts(f"{TRANSFORMER}.Branchformer.ConvolutionBranch")
def _gating(peer: Any, c: Conversion) -> nn.Module:
    unit = c.expect(
        peer.csgu, "speechbrain.lobes.models.convolution.ConvolutionalSpatialGatingUnit"
    )
    ours = ConvolutionalGating(dim=peer.pre_channel_proj.in_features, gating_dim=unit.input_size)
    if unit.use_linear_after_conv:
        c.graft(ours, gate_projection=unit.linear)
    return c.graft(
        ours,
        expand=peer.pre_channel_proj,
        activation=peer.activation,
        norm=unit.norm,
        depthwise=unit.conv,
        gate_activation=unit.activation,
        dropout=unit.dropout,
        project=peer.post_channel_proj,
    )


@converts(f"{TRANSFORMER}.Branchformer.BranchformerEncoderLayer")
def _branchformer_layer(peer: Any, c: Conversion) -> nn.Module:
    mixer = attention(peer.mha_layer, c, cross=False)
    block = BranchformerBlock(
        dim=mixer.input_dim, attention=mixer, convolution=c.part(peer.convolution_branch)
    )
    return c.graft(
        block,
        attention_norm=peer.norm_mhsa,
        convolution_norm=peer.norm_conv,
        merge=peer.merge_proj,
        dropout=peer.dropout,
    )


@converts(f"{TRANSFORMER}.TransformerASR.TransformerASR")
def _recognizer(peer: Any, c: Conversion) -> nn.Module:
    if not hasattr(peer, "encoder"):
        c.refuse(peer, "it has no encoder. Convert its decoder alone")
    # A front end may hand over frames of [bands, channels].
    source = Stack([nn.Flatten(1), c.part(peer.custom_src_module)])
    encoder, table = c.part(peer.encoder), getattr(peer, "positional_encoding", None)
    if peer.attention_type == "RelPosMHAXL":
        c.discard(peer.positional_encoding.inv_freq)
    elif peer.attention_type == "regularMHA":
        c.graft(encoder, positions=table)
    else:
        c.part(table)
    for layer in encoder.modules():
        # The mask reaches attention alone, so a Branchformer's convolution still sees ahead.
        if peer.causal and isinstance(layer, MultiHeadAttention):
            layer.window = layer.arguments["window"] = CAUSAL
        elif peer.causal and isinstance(layer, ConvolutionalGating):
            layer.window = FULL
    table = getattr(peer, "positional_encoding_decoder", table)
    if not hasattr(peer, "decoder"):
        c.part(table)
        return Stack([source, encoder])
    return SequenceToSequence(
        source=source,
        encoder=encoder,
        target=c.part(peer.custom_tgt_module),
        decoder=c.graft(c.part(peer.decoder), positions=table),
        vocab_size=None,
    )


@converts(f"{TRANSFORMER}.TransformerASR.EncoderWrapper")
def _encoder_alone(peer: Any, c: Conversion) -> nn.Module:
    model = c.part(peer.transformer)
    return Stack([model.source, model.encoder]) if isinstance(model, SequenceToSequence) else model


@converts(LANGUAGE_MODEL)
def _language_model(peer: Any, c: Conversion) -> nn.Module:
    if peer.num_decoder_layers or peer.attention_type != "regularMHA":
        c.refuse(peer, "only encoder layers with regularMHA convert")
    encoder = c.graft(c.part(peer.encoder), positions=peer.positional_encoding)
    *hidden, head = peer.output_proj.layers
    before = [] if peer.embedding_proj is None else [c.part(peer.embedding_proj)]
    decoder = Stack([*before, encoder, *map(c.part, hidden)])
    return _predicting(c, peer.custom_src_module, decoder, head)


@converts("speechbrain.lobes.models.RNNLM.RNNLM")
def _recurrent_language_model(peer: Any, c: Conversion) -> nn.Module:
    decoder = Stack(map(c.part, (peer.dropout, peer.rnn, *peer.dnn.values())))
    return _predicting(c, peer.embedding, decoder, peer.out)


def _predicting(c: Conversion, embedding: Any, decoder: nn.Module, head: Any) -> nn.Module:
    sizes = {"vocab_size": c.part(head).out_features, "dim": c.part(head).in_features}
    return c.graft(LanguageModel(decoder=decoder, embedding=c.part(embedding), **sizes), head=head)
