"""SpeechBrain's layers: attention of every kind, and what its blocks are made of."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from harken.blocks.recurrent_decoder import RecurrentDecoder
from harken.blocks.stack import Stack
from harken.interop import pytorch
from harken.interop.conversion import Conversion, Fold, converts, known_kind
from harken.layers.alignment import ContentAttention, KeyValueAttention, LocationAwareAttention
from harken.layers.attention import MultiHeadAttention
from harken.layers.hypermixing import HyperMixing
from harken.layers.positions import RelativePositions

NNET, TRANSFORMER = "speechbrain.nnet", "speechbrain.lobes.models.transformer"
RELATIVE, ROTARY = f"{NNET}.attention.RelPosMHAXL", f"{NNET}.attention.RoPEMHA"
MARKER = "speechbrain_conventions"

converts(f"{NNET}.attention.MultiheadAttention")(lambda peer, c: c.part(peer.att))
converts(f"{TRANSFORMER}.Transformer.PositionalEncoding")(pytorch.sinusoids)
converts(f"{NNET}.normalization.LayerNorm")(lambda peer, c: c.part(peer.norm))
converts(f"{NNET}.embedding.Embedding")(lambda peer, c: c.part(peer.Embedding))
converts(f"{NNET}.containers.ModuleList")(lambda peer, c: Stack(map(c.part, peer.layers)))


@converts(f"{NNET}.activations.Swish")
def _swish(peer: Any, c: Conversion) -> nn.Module:
    return nn.SiLU() if peer.beta == 1 else c.refuse(peer, "only beta=1 converts")


@converts(f"{NNET}.linear.Linear")
def _linear(peer: Any, c: Conversion) -> nn.Module:
    if peer.max_norm is not None:
        c.refuse(peer, "max_norm rewrites its weight on every call. Convert its part w instead")
    return Stack([nn.Flatten(1), c.part(peer.w)]) if peer.combine_dims else c.part(peer.w)


@converts(f"{NNET}.CNN.Conv1d")
def _convolution(peer: Any, c: Conversion) -> nn.Module:
    if peer.skip_transpose or peer.unsqueeze or any(peer.conv.padding):
        c.refuse(peer, "it takes other input than [batch, time, dim], or has a default_padding")
    if peer.padding == "causal":
        return pytorch.convolution(peer.conv, c, causal=True)
    if peer.padding != "same" or peer.padding_mode not in ("reflect", "constant"):
        c.refuse(peer, "only causal padding, or 'same' with zeros or a reflection, converts")
    reflect = peer.padding_mode == "reflect"
    return pytorch.convolution(peer.conv, c, padding="reflect" if reflect else "zeros")


@converts(f"{NNET}.attention.PositionalwiseFeedForward")
def _feed_forward(peer: Any, c: Conversion) -> nn.Module:
    return pytorch.feed_forward(c, *c.layers(peer.ffn, 4))


@converts(f"{TRANSFORMER}.Transformer.NormalizedEmbedding")
def _embedding(peer: Any, c: Conversion) -> nn.Module:
    return pytorch.embedding(peer.emb.Embedding, c, scale=peer.d_model**0.5)


@converts(f"{NNET}.attention.RelPosEncXL")
def _relative_table(peer: Any, c: Conversion) -> nn.Module:
    c.refuse(peer, "a converted RelPosMHAXL makes this table itself, so leave it out")


class SpeechBrainAttention(MultiHeadAttention):
    """Attention with SpeechBrain's scale and distances, which its weights alone do not tell.

    One more key keeps its ``state_dict`` from loading into a layer that would give other numbers.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register_buffer(MARKER, torch.ones(1, device="cpu"))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Version 0.1 wrote no marker.
        state.setdefault(prefix + MARKER, torch.ones(1, device="cpu"))
        super()._load_from_state_dict(state, prefix, *rest)


class InterleavedAttention(SpeechBrainAttention):
    """Attention whose three projections are read in thirds across, and head by head within ``x``.

    Only a layer that is converted on its own needs both readings.
    """

    def project_together(self, positioned: Tensor, plain: Tensor) -> Sequence[Tensor]:
        bias = self.value.bias
        queries, keys, values = super().project_together(positioned, plain)
        values = values if bias is None else values - bias.to(values.dtype)
        fused = torch.cat([queries, keys, values], dim=1).unflatten(1, (self.num_heads, 3, -1))
        queries, keys, values = fused.movedim(2, 0).flatten(2)
        return queries, keys, values if bias is None else values + bias.to(values.dtype)


def attention(peer: Any, c: Conversion, *, cross: bool) -> Any:
    """Convert the attention of a block, which is known to be self- or cross-attention."""
    if known_kind(peer) not in (RELATIVE, ROTARY):
        return c.part(peer)
    return c.part(peer, lambda peer, c: _positional(peer, c, SpeechBrainAttention, not cross))


@converts(RELATIVE, ROTARY)
def _positional(
    peer: Any,
    c: Conversion,
    kind: type[MultiHeadAttention] = InterleavedAttention,
    by_head: bool = False,
) -> nn.Module:
    dim, heads, positions = peer.embed_dim, peer.num_heads, None
    if peer.vdim != dim:
        c.refuse(peer, "SpeechBrain cannot run it. Build MultiHeadAttention(value_head_dim=...)")
    if known_kind(peer) == RELATIVE:
        positions = RelativePositions(dim=dim, num_heads=heads, signed=False)
        c.graft(positions, project=peer.linear_pos)
        for name, source in (("content_bias", "pos_bias_u"), ("position_bias", "pos_bias_v")):
            c.link(positions, name, peer, source, lambda bias: bias.view(heads, -1))
    ours = kind(
        dim=dim,
        num_heads=heads,
        dropout=peer.dropout if positions is None else peer.dropout_att.p,
        positions=positions or "rotary",
        scale=peer.scale,
        bias=("value", "output") if peer.vbias else ("output",),
        align="start" if positions is None else "end",
    )
    for index, projection in enumerate((ours.query, ours.key, ours.value)):
        fold = _of_each_head(index, heads) if by_head else pytorch.part_of(index, 3)
        c.link(projection, "weight", peer, "in_proj_weight", fold)
    c.link(ours, MARKER, peer, "in_proj_weight", lambda weight: weight.new_ones(1))
    if peer.vbias:
        c.link(ours.value, "bias", peer, "value_bias_weight")
    return c.graft(ours, output=peer.out_proj)


@cache
def _of_each_head(index: int, heads: int) -> Fold:
    return lambda fused: fused.unflatten(0, (heads, 3, -1))[:, index].flatten(0, 1)


@converts(f"{NNET}.hypermixing.HyperMixing")
def _hypermixing(peer: Any, c: Conversion) -> nn.Module:
    hyper, heads = peer.hyper, peer.num_heads
    ours = HyperMixing(
        dim=peer.input_output_dim,
        num_heads=heads,
        hidden_dim=hyper.w1_gen.output_size * heads,
        tied=hyper.tied,
    )
    for generator, source in ((ours.first, hyper.w1_gen), (ours.second, hyper.w2_gen)):
        if generator is None:
            continue
        for layer, theirs in (("hidden", "fc1"), ("output", "fc2")):
            c.link(generator, f"{layer}_weight", source, f"{theirs}_weights")
            c.link(generator, f"{layer}_bias", source, f"{theirs}_biases")
    return c.graft(ours, positions=peer.positional_encoding, norm=peer.layer_norm)


@converts(f"{NNET}.attention.KeyValueAttention")
def _key_value(peer: Any, c: Conversion) -> nn.Module:
    parts = {"query": peer.query_linear, "key": peer.key_linear, "value": peer.value_linear}
    return c.graft(KeyValueAttention(**_sizes(*parts.values())), **parts)


@converts(f"{NNET}.attention.ContentBasedAttention", f"{NNET}.attention.LocationAwareAttention")
def _additive(peer: Any, c: Conversion) -> nn.Module:
    parts = {"query": peer.mlp_dec, "key": peer.mlp_enc, "output": peer.mlp_out}
    sizes: dict[str, Any] = _sizes(*parts.values()) | {"sharpening": peer.scaling}
    if not hasattr(peer, "conv_loc"):
        return c.graft(ContentAttention(**sizes), score=peer.mlp_attn, **parts)
    channels, _, taps = peer.conv_loc.weight.shape
    ours = LocationAwareAttention(**sizes, channels=channels, kernel_size=taps)
    c.link_all(ours.filters, peer.conv_loc, lambda weight: weight.squeeze(1))
    return c.graft(ours, score=peer.mlp_attn, location=peer.mlp_loc, **parts)


def _sizes(query: nn.Linear, key: nn.Linear, output: nn.Linear) -> dict[str, int]:
    return {
        "dim": query.in_features,
        "memory_dim": key.in_features,
        "attention_dim": key.out_features,
        "output_dim": output.out_features,
    }


@converts(f"{NNET}.RNN.AttentionalRNNDecoder")
def _recurrent_decoder(peer: Any, c: Conversion) -> nn.Module:
    cells = peer.rnn.rnn_cells
    ours = RecurrentDecoder(
        dim=peer.hidden_size,
        attention=c.part(peer.attn),
        input_dim=int(cells[0].input_size) - peer.attn_dim,
        cell=peer.rnn_type,
        num_layers=len(cells),
    )
    for index, cell in enumerate(cells):
        ours.cells[index] = c.part(cell)
    return c.graft(ours, dropout=c.dropout(peer.drop, *peer.rnn.dropout_layers), output=peer.proj)
