import pytest
import torch
from speechbrain.lobes.models.transformer import Branchformer, Conformer, Transformer
from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
from speechbrain.nnet import attention
from speechbrain.nnet.CNN import Conv1d
from speechbrain.nnet.hypermixing import HyperMixing
from speechbrain.nnet.RNN import AttentionalRNNDecoder
from speechbrain.utils.dynamic_chunk_training import DynChunkTrainConfig
from torch import nn
from torch.testing import assert_close

import harken
from tests.comparing import CLOSE, assert_matches, frames, future, sweep
from tests.reference import randomized

BOTH = [False, True]
KINDS = ["regularMHA", "RelPosMHAXL", "hypermixing", "RoPEMHA"]
ACTIVATIONS = [nn.ReLU, nn.GELU, nn.LeakyReLU]
SIZES = {"num_layers": 2, "d_model": 16, "nhead": 4, "dropout": 0.1}
RECOGNISERS = [
    {"encoder_module": module, "attention_type": kind, "causal": causal}
    for module in ("transformer", "conformer", "branchformer")
    for kind in KINDS[: 3 if module == "branchformer" else 4]
    for causal in BOTH
]


def table(x, kind="RelPosMHAXL"):
    return attention.RelPosEncXL(16)(x) if kind == "RelPosMHAXL" else None


def recogniser(**options):
    sizes = {"num_encoder_layers": 2, "num_decoder_layers": 2, "csgu_linear_units": 24}
    options = sizes | {"normalize_before": True, "causal": False} | options
    return randomized(TransformerASR(11, 10, 16, 4, d_ffn=24, kernel_size=7, **options))


@pytest.mark.parametrize("vbias", BOTH)
@pytest.mark.parametrize("kind", ["RelPosMHAXL", "RoPEMHA"])
def test_one_converted_layer_serves_as_self_and_cross_attention(kind, vbias):
    peer = randomized(getattr(attention, kind)(16, 4, vbias=vbias))
    ours = harken.convert(peer)

    def call(x, memory=None):
        memory = x if memory is None else memory
        return peer(x, memory, memory, pos_embs=table(memory, kind))[0]

    assert_matches(ours, call, x=frames(9, 1, 4))
    assert_matches(ours, call, x=frames(7, 3), memory=frames(12, 3))


def test_maps_match():
    peer, x = randomized(attention.RelPosMHAXL(16, 4)), torch.randn(1, 6, 16)
    ours = harken.convert(peer)
    with harken.record(ours) as recording:
        ours(x)
    assert_close(recording.attention[""], peer(x, x, x, table(x))[1], **CLOSE)


@pytest.mark.parametrize("options", sweep(4, bias=BOTH, add_bias_kv=BOTH, add_zero_attn=BOTH))
def test_regular_attention(options):
    peer = randomized(attention.MultiheadAttention(4, 16, **options))
    assert_matches(harken.convert(peer), lambda x: peer(x, x, x)[0], x=frames(9, 4))


@pytest.mark.parametrize("options", sweep(4, tied=BOTH, num_heads=[1, 4], fix_tm_hidden_size=BOTH))
def test_hypermixing(options):
    peer = randomized(HyperMixing(16, 24, **options))
    assert_matches(harken.convert(peer), lambda x: peer(x, x, x)[0], x=frames(9, 4))


@pytest.mark.parametrize(
    "peer",
    [
        attention.PositionalwiseFeedForward(24, input_size=16, activation=nn.GELU),
        Conformer.ConvolutionModule(16, 5),
        Branchformer.ConvolutionBranch(16, 24, 5),
    ],
)
def test_frames_to_frames(peer):
    assert_matches(harken.convert(randomized(peer)), peer, x=frames(9, 4))


@pytest.mark.parametrize(
    "options",
    sweep(
        9,
        rnn_type=["gru", "lstm", "rnn"],
        attn_type=["content", "location", "keyvalue"],
        num_layers=[1, 2],
        scaling=[1.0, 2.5],
        bias=BOTH,
    ),
    ids=str,
)
def test_recurrent_decoder(options):
    sizes = {"hidden_size": 12, "attn_dim": 6, "enc_dim": 10, "input_size": 16}
    peer = randomized(AttentionalRNNDecoder(**sizes, channels=3, kernel_size=2, **options))
    assert_matches(
        harken.convert(peer),
        lambda x, memory: peer(x, memory, torch.ones(1))[0],
        x=frames(3, 6),
        memory=frames(9, 4, dim=10),
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (kind, options | {"attention_type": KINDS[index % kinds]})
        for kind, kinds, choices in (
            (
                Transformer.TransformerEncoder,
                4,
                {
                    "d_ffn": [24],
                    "normalize_before": BOTH,
                    "causal": BOTH,
                    "ffn_type": ["regularFFN", "1dcnn"],
                    "ffn_cnn_kernel_size_list": [[3, 3], [5, 1]],
                },
            ),
            (
                Conformer.ConformerEncoder,
                4,
                {"d_ffn": [24], "kernel_size": [3, 31], "bias": BOTH, "causal": BOTH},
            ),
            (
                Branchformer.BranchformerEncoder,
                3,
                {
                    "csgu_linear_units": [24],
                    "kernel_size": [3, 7],
                    "gate_activation": [nn.Identity, nn.Sigmoid],
                    "use_linear_after_conv": BOTH,
                },
            ),
        )
        for index, options in enumerate(sweep(12, activation=ACTIVATIONS, **choices))
    ],
)
def test_encoders(kind, options):
    peer = randomized(kind(**SIZES, **options))
    assert_matches(
        harken.convert(peer),
        lambda x: peer(x, pos_embs=table(x, options["attention_type"]))[0],
        x=frames(20, 4, 70),
    )


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("norm_first", BOTH)
def test_decoder(kind, norm_first):
    options = {"attention_type": kind, "normalize_before": norm_first, "causal": True}
    peer = randomized(Transformer.TransformerDecoder(**SIZES, d_ffn=24, **options))

    def call(x, memory):
        tables = {"pos_embs_tgt": table(x, kind), "pos_embs_src": table(memory, kind)}
        return peer(x, memory, future(x.shape[1]), **tables)[0]

    ours = harken.convert(peer)
    assert_matches(ours, call, x=frames(7, 3), memory=frames(12, 5))
    x, memory = torch.randn(1, 3, 16), torch.randn(1, 8, 16)
    decoding = harken.Decoding(ours, memory)
    for time in range(3):
        expected = call(x[:, : time + 1], memory)[:, -1:]
        assert_close(decoding.step(x[:, time, None]), expected, **CLOSE)


@pytest.mark.parametrize("options", RECOGNISERS, ids=str)
def test_recogniser(options):
    peer = recogniser(**options)
    ours = harken.convert(peer)
    assert isinstance(ours, harken.SequenceToSequence)
    x = [torch.randn(length, 5, 2, requires_grad=True) for length in (20, 9)]
    targets = [torch.randint(1, 11, (length,)) for length in (3, 6)]
    assert_matches(ours, lambda *inputs: peer(*inputs)[1], x=x, targets=targets)
    assert_matches(ours.encode, peer.encode, x=x)


@pytest.mark.parametrize("kind", ["regularMHA", "RelPosMHAXL", "RoPEMHA"])
@pytest.mark.parametrize("left", [None, 0, 2])
def test_a_chunked_window_is_dynamic_chunk_training(kind, left):
    peer = recogniser(encoder_module="conformer", attention_type=kind, num_decoder_layers=0)
    ours, config = harken.convert(peer), DynChunkTrainConfig(4, left)
    assert_matches(
        lambda x: ours(x, window=harken.Window.chunked(4, left)),
        lambda x: peer.encode(x, dynchunktrain_config=config),
        x=frames(23, 8, dim=10),
    )


def test_a_recogniser_without_positions_runs_where_the_peer_crashes():
    peer, x = recogniser(positional_encoding=None).double(), torch.randn(1, 9, 10).double()
    expected = peer.encoder(peer.custom_src_module(x))[0]
    assert_close(harken.convert(peer).encode(x)[0], expected)


def test_masks_are_the_peers_inverted():
    tokens, lengths = torch.tensor([[1, 0, 2, 0], [3, 4, 5, 6]]), torch.tensor([3, 1])
    masks = harken.masks
    assert_close(
        masks.from_padding_token(tokens, 0)[:, 0], ~Transformer.get_key_padding_mask(tokens, 0)
    )
    assert_close(
        masks.from_lengths(lengths, 5)[:, 0], ~Transformer.get_mask_from_lengths(lengths, 5)
    )
    assert_close(masks.look_ahead(4), Transformer.get_lookahead_mask(tokens) == 0)


def test_a_changed_table_and_a_layer_that_cannot_run_are_refused():
    peer = recogniser()
    peer.positional_encoding.pe.mul_(2)
    with pytest.raises(harken.Unsupported, match="at positional_encoding: its table"):
        harken.convert(peer)
    with pytest.raises(harken.Unsupported, match="value_head_dim"):
        harken.convert(attention.RelPosMHAXL(16, 4, vdim=8))


@pytest.mark.parametrize(
    "options", [{"skip_transpose": True}, {"default_padding": 1}, {"stride": 2}]
)
def test_a_convolution_that_harken_cannot_repeat_is_refused(options):
    with pytest.raises(harken.Unsupported, match="cannot convert"):
        harken.convert(Conv1d(16, 3, in_channels=16, **options))


@pytest.mark.parametrize("kind", ["RelPosMHAXL", "RoPEMHA", "regularMHA"])
def test_a_converted_conformer_streams_to_the_peers_chunked_numbers(kind):
    peer = recogniser(encoder_module="conformer", attention_type=kind, num_decoder_layers=0)
    live = harken.stream(harken.convert(peer), window=harken.Window.chunked(4, 2))
    x = torch.randn(2, 31, 10)
    y = torch.cat([*map(live.push, x.split(5, dim=1)), live.flush()], dim=1)
    assert_close(y, peer.encode(x, dynchunktrain_config=DynChunkTrainConfig(4, 2)), **CLOSE)
