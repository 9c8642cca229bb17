"""slp's modules."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from harken.blocks.stack import Stack
from harken.blocks.transformer import TransformerBlock
from harken.blocks.two_way import TwoWayAttention
from harken.core.torch_internals import parameter_slots
from harken.interop import pytorch
from harken.interop.conversion import Conversion, Converter, converts
from harken.layers.attention import MultiHeadAttention
from harken.layers.attention_kinds import NystromAttention, SingleHeadAttention
from harken.layers.basic import Dropout
from harken.layers.feed_forward import TwoLayer
from harken.layers.noise import GaussianNoise, ModalityDropout
from harken.layers.norms import ScaleNorm
from harken.layers.pooling import Pooling
from harken.layers.recurrent import RecurrentEncoder
from harken.models.classifiers import Classifier, PooledEncoder
from harken.models.fusion import LateFusion


def _in[C: Converter](module: str, *classes: str) -> Callable[[C], C]:
    return converts(*(f"slp.modules.{module}.{name}" for name in classes))


converts("slp.util.pytorch.NoOp")(lambda peer, c: nn.Identity())
_in("embed", "PositionalEncoding")(lambda peer, c: Stack([], positions=pytorch.sinusoids(peer, c)))
_in("regularization", "GaussianNoise")(lambda p, c: GaussianNoise(std=p.stddev, mean=p.mean))
_in("feedforward", "PositionwiseFF")(
    lambda peer, c: pytorch.feed_forward(c, peer.ff1, peer.activation, peer.drop, peer.ff2)
)
_in("transformer", "Encoder")(lambda peer, c: Stack(map(c.part, peer.encoder)))


@_in("norm", "LayerNormTf")
def _layer_norm(peer: Any, c: Conversion) -> nn.Module:
    return c.link_all(nn.LayerNorm(len(peer.weight), eps=peer.variance_epsilon), peer)


@_in("norm", "ScaleNorm")
def _scale_norm(peer: Any, c: Conversion) -> nn.Module:
    ours = ScaleNorm(1, min_length=peer.eps)  # The peer keeps no width.
    c.link(ours, "gain", peer, "g")
    return ours


@_in("embed", "Embed")
def _embedding(peer: Any, c: Conversion) -> nn.Module:
    ours = pytorch.embedding(peer.embedding, c, peer.scale)
    return c.graft(ours, noise=peer.noise, dropout=peer.dropout)


@_in("feedforward", "TwoLayer")
def _two_layer(peer: Any, c: Conversion) -> nn.Module:
    sizes = {"dim": peer.l1.in_features, "output_dim": peer.l2.out_features}
    ours = TwoLayer(**sizes, residual=peer.residual)
    return c.graft(ours, expand=peer.l1, activation=peer.act, project=peer.l2, dropout=peer.drop)


@_in("attention", "Attention", "SelfAttention")
def _single_head(peer: Any, c: Conversion) -> nn.Module:
    width = peer.kqv.out_features // 3 if hasattr(peer, "kqv") else peer.k.out_features
    return _projections(_one_head(peer.dk, width, peer.dropout), peer, c)


def _one_head(dim: int, width: int, dropout: float) -> MultiHeadAttention:
    return SingleHeadAttention(
        dim=dim, head_dim=width, output_dim=width, scale=dim**-0.5, dropout=dropout, bias=False
    )


@_in("attention", "MultiheadAttention", "MultiheadSelfAttention")
def _multi_head(peer: Any, c: Conversion) -> nn.Module:
    kind: Any = MultiHeadAttention
    if peer.nystrom:
        kind = partial(
            NystromAttention,
            num_landmarks=peer.num_landmarks,
            inverse_iterations=peer.inverse_iterations,
            segments="padded",
        )
    ours = kind(
        dim=(peer.kqv if hasattr(peer, "kqv") else peer.k).in_features,
        num_heads=peer.num_heads,
        head_dim=peer.head_size,
        output_dim=peer.attention_size,
        dropout=peer.dropout,
        bias=("output",),
        value_kernel_size=None if peer.conv is None else peer.conv.kernel_size[0],
    )
    if peer.conv is not None:
        c.link_all(ours.value_convolution, peer.conv, lambda weight: weight.squeeze(3))
    return c.graft(_projections(ours, peer, c), output=peer.output)


def _projections(ours: MultiHeadAttention, peer: Any, c: Conversion) -> nn.Module:
    if not hasattr(peer, "kqv"):
        return c.graft(ours, query=peer.q, key=peer.k, value=peer.v)
    for index, projection in enumerate((ours.key, ours.query, ours.value)):
        fused = c.expect(peer.kqv, nn.Linear)
        c.link(projection, "weight", fused, "weight", pytorch.part_of(index, 3))
    return ours


@_in("symattention", "SymmetricAttention")
@_in("twowayattention", "TwowayAttention")
def _two_way(peer: Any, c: Conversion) -> nn.Module:
    dim, width = peer.kx.in_features, peer.kx.out_features
    ours = TwoWayAttention(dim=dim, output_dim=width, residual=peer.residual)
    first, second = (_one_head(dim, width, peer.drop.p) for _ in range(2))
    ours.attention = c.graft(first, query=peer.qx, key=peer.ky, value=peer.vy)
    ours.memory_attention = c.graft(second, query=peer.qy, key=peer.kx, value=peer.vx)
    return c.graft(ours, norm=peer.lny, memory_norm=peer.lnx) if peer.layernorm else ours


@_in("attention", "MultiheadTwowayAttention")
def _multi_head_two_way(peer: Any, c: Conversion) -> nn.Module:
    sizes = {"dim": peer.xy.k.in_features, "output_dim": peer.xy.attention_size}
    ours = TwoWayAttention(**sizes, residual=peer.residual)
    return c.graft(ours, attention=peer.yx, memory_attention=peer.xy)


@_in("transformer", "EncoderLayer")
def _encoder_layer(peer: Any, c: Conversion) -> nn.Module:
    first, second = (c.expect(getattr(peer, f"l{n}"), f"{_SUBLAYER}{n}") for n in (1, 2))
    block = TransformerBlock(
        dim=first.sublayer.attention_size,
        attention=c.part(first.sublayer),
        feed_forward=c.part(second.sublayer),
        norm_first=bool(first.prenorm),
    )
    return c.graft(block, attention_norm=first.lnorm, feed_forward_norm=second.lnorm)


_SUBLAYER = "slp.modules.transformer.Sublayer"


@_in("transformer", "Sublayer1", "Sublayer2")
def _sublayer(peer: Any, c: Conversion) -> nn.Module:
    c.refuse(peer, "it is half of a TransformerBlock. Convert the EncoderLayer that holds it")


@_in("transformer", "Sublayer3", "DecoderLayer", "Decoder", "EncoderDecoder", "Transformer")
def _decoder(peer: Any, c: Conversion) -> nn.Module:
    c.refuse(
        peer,
        "slp's decoder adds the memory, not the target, as its cross-attention's residual, which "
        "is a fault. Convert the encoder, and train a harken.TransformerDecoder",
    )


@_in("transformer", "TransformerSequenceEncoder", "TransformerTokenSequenceEncoder")
def _sequence_encoder(peer: Any, c: Conversion) -> nn.Module:
    frontend, encoder = c.part(peer.embed), c.part(peer.transformer_block)
    encoder.positions = c.part(peer.pe, pytorch.sinusoids)
    if getattr(peer, "feature_norm", None) is not None:
        frontend = Stack([c.part(peer.feature_norm), frontend])
    return PooledEncoder(frontend=frontend, encoder=encoder)


def _layers(peer: Any, c: Conversion, merge: Any, embedding: Any = None) -> RecurrentEncoder:
    rnn = c.expect(peer, "slp.modules.rnn.RNN").rnn
    ours = RecurrentEncoder(
        input_dim=rnn.input_size,
        hidden_dim=rnn.hidden_size,
        num_layers=rnn.num_layers,
        cell=rnn.mode.lower(),
        bidirectional=rnn.bidirectional,
        merge="sum" if rnn.bidirectional and merge == "sum" else "concat",
        embedding=embedding,
    )
    for index, layer in enumerate(ours.layers):
        for name in parameter_slots(layer):
            c.link(layer, name, rnn, name.replace("_l0", f"_l{index}"))
    return c.graft(ours, output_dropout=peer.drop)


_in("rnn", "RNN")(lambda peer, c: _layers(peer, c, peer.merge_bi))


@_in("rnn", "AttentiveRNN")
def _attentive(peer: Any, c: Conversion, embedding: Any = None) -> nn.Module:
    rnn, pooling = peer.rnn, Pooling(attention=c.part(peer.attention))
    if peer.attention is not None:
        return PooledEncoder(encoder=_layers(rnn, c, rnn.merge_bi, embedding), pooling=pooling)
    ends: Any = "summed_ends" if rnn.merge_bi == "sum" else "ends"
    encoder = _layers(rnn, c, "cat", embedding)
    return PooledEncoder(encoder=encoder, pooling=ends if rnn.bidirectional else "last")


@_in("rnn", "TokenRNN")
def _token_rnn(peer: Any, c: Conversion) -> nn.Module:
    attentive = c.expect(peer.encoder, "slp.modules.rnn.AttentiveRNN")
    return _attentive(attentive, c, c.part(peer.embed))


@_in("classifier", "Classifier")
def _classifier(peer: Any, c: Conversion) -> nn.Module:
    pooled = c.part(peer.encoder)
    if not hasattr(pooled, "pooling") or hasattr(pooled, "head"):
        c.refuse(peer, "its encoder gives frames. Convert the parts for a harken.FrameClassifier")
    ours = Classifier(
        frontend=pooled.frontend,
        encoder=pooled.encoder,
        pooling=pooled.pooling,
        head=c.part(peer.clf),
    )
    return c.graft(ours, dropout=peer.drop)


@_in("classifier", "MOSEITextClassifier")
def _text_classifier(peer: Any, c: Conversion) -> nn.Module:
    ours = LateFusion(encoders={"text": c.part(peer.encoder)}, head=c.part(peer.clf))
    return c.graft(ours, dropout=peer.drop)


@_in("classifier", "TransformerLateFusionClassifier", "RNNLateFusionClassifier")
def _late_fusion(peer: Any, c: Conversion) -> nn.Module:
    names = list(peer.modalities)
    ours = LateFusion(
        encoders={name: c.part(peer.modality_encoders[name]) for name in names},
        head=c.part(peer.clf),
        modality_dropout=c.part(peer.mmdrop, partial(_modality_dropout, names=names)),
    )
    dropout = peer.drop if hasattr(peer, "drop") else peer.modality_drop
    ours.dropout = c.part(dropout) or Dropout(0.0)
    return ours


def _modality_dropout(peer: Any, c: Conversion, names: list[str]) -> nn.Module:
    inner = c.expect(peer, "slp.modules.mmdrop.MultimodalDropout").mmdrop
    mode: Any = "hard" if type(inner).__name__.startswith("Hard") else "soft"
    return ModalityDropout(p=inner.p, mode=mode, weights=dict(zip(names, inner.p_mod, strict=True)))
