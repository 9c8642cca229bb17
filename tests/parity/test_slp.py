import numpy as np
import pytest
import torch
import validators
from torch.testing import assert_close

validators.ValidationFailure = validators.ValidationError  # slp imports the old name.

from slp.modules import (  # noqa: E402
    attention,
    classifier,
    embed,
    feedforward,
    norm,
    rnn,
    symattention,
    transformer,
)

import harken  # noqa: E402
from harken import functional  # noqa: E402
from tests.comparing import CLOSE, assert_matches, frames, sweep  # noqa: E402
from tests.reference import randomized  # noqa: E402

BOTH = [False, True]
NYSTROM = {"num_landmarks": 4, "kernel_size": 5}
SIZES = {"num_layers": 2, "hidden_size": 16, "num_heads": 4, "inner_size": 24}
RECURRENT = {"rnn_type": ["lstm", "gru"], "bidirectional": BOTH, "merge_bi": ["cat", "sum"]}


def twice(call):
    """slp's Nyström attention needs a mask, and a batch of more than one."""
    return lambda *inputs: call(
        *(torch.cat([x, x]) for x in inputs), torch.ones(2, inputs[0].shape[1])
    )


def with_lengths(peer):
    return twice(lambda x, mask: peer(x, mask.sum(1).long()))


def tokens(*lengths):
    return [torch.randint(9, (length,)) for length in lengths]


@pytest.mark.parametrize(
    "peer",
    [
        feedforward.PositionwiseFF(16, 24, gelu=True),
        feedforward.TwoLayer(16, 24, 5, "tanh"),
        feedforward.TwoLayer(16, 24, 16, "none", residual=True),
        embed.PositionalEncoding(16),
        torch.nn.Sequential(norm.ScaleNorm(16), norm.LayerNormTf(16)),
        torch.nn.Sequential(norm.ScaleNorm(16, eps=4.0)),
    ],
)
def test_frames_to_frames(peer):
    assert_matches(harken.convert(randomized(peer)), peer, x=frames(9, 4))


def test_embedding():
    peer = embed.Embed(9, 4, np.ones((9, 4), "float32").cumsum(0), 0.1, 0.1, scale=3.0).eval()
    ours = harken.convert(peer)
    assert_matches(ours, peer, x=tokens(5, 2))
    assert not ours.table.weight.requires_grad


@pytest.mark.parametrize(
    "peer",
    [
        attention.Attention(12, 16),
        attention.SelfAttention(12, 16),
        attention.MultiheadAttention(12, 3, 16, kernel_size=5),
        attention.MultiheadSelfAttention(12, 3, 16),
        attention.MultiheadAttention(12, 3, 16, nystrom=True, inverse_iterations=3, **NYSTROM),
    ],
)
def test_self_attention(peer):
    call = twice(lambda x, mask: peer(x, attention_mask=mask)[0])
    assert_matches(harken.convert(randomized(peer)), call, x=frames(8, 20))


def test_nystrom_at_lengths_that_are_no_multiple():
    peer = randomized(attention.MultiheadSelfAttention(16, 4, nystrom=True, **NYSTROM))
    call = twice(lambda x, mask: peer(x, mask)[0])
    assert_matches(harken.convert(peer), call, x=frames(9, 22, 5))


@pytest.mark.parametrize("peer", [attention.Attention(12, 16), attention.MultiheadAttention(16, 4)])
def test_cross_attention(peer):
    ours = harken.convert(randomized(peer))
    assert_matches(ours, lambda x, m: peer(m, x)[0], x=frames(7, 3), memory=frames(12, 3))


@pytest.mark.parametrize("options", sweep(4, residual=BOTH, layernorm=BOTH))
@pytest.mark.parametrize("side", [0, 1])
def test_two_way_attention_has_its_outputs_in_the_order_of_its_inputs(options, side):
    peer = randomized(symattention.SymmetricAttention(16, **options))
    ours = harken.convert(peer)
    assert_matches(
        lambda **inputs: ours(**inputs)[side],
        lambda *inputs: peer(*inputs)[1 - side],
        x=frames(7, 3),
        memory=frames(12, 2),
    )


def test_functions():
    q, k, v = torch.randn(3, 2, 4, 16, 8)
    mask = torch.rand(2, 4, 16, 16) > 0.3
    y, scores = attention.attention(k, q, v, 8, mask.float(), training=False)
    assert_close(functional.attention(q, k, v, mask=mask), y, **CLOSE)
    assert_close(functional.attention_scores(q, k, mask=mask), scores, **CLOSE)
    assert_close(functional.merge_heads(q), attention.merge_heads(q))
    assert_close(functional.split_heads(q[0], 2), attention.split_heads(q[0], 2))
    y, _ = attention.nystrom_attention(k[:1], q[:1], v[:1], 8, 4, torch.ones(1, 16), training=False)
    assert_close(functional.nystrom_attention(q, k, v, num_landmarks=4)[:1], y, **CLOSE)


@pytest.mark.parametrize("options", sweep(8, layers=[1, 3], **RECURRENT), ids=str)
def test_recurrent_encoder_and_its_states(options):
    peer, items = randomized(rnn.RNN(16, 6, **options)), frames(3, 9, 5)
    ours = harken.convert(peer)
    assert_matches(ours, lambda x: with_lengths(peer)(x)[0], x=items)
    states = ours.with_states(harken.pack(items))[1]
    for index, x in enumerate(items):
        expected = peer(x[None], torch.tensor([len(x)]))[2]
        actual = tuple(part[:, index, None] for part in states if part is not None)
        assert_close(actual, expected if options["rnn_type"] == "lstm" else (expected,), **CLOSE)


@pytest.mark.parametrize(
    "options", sweep(16, attention=BOTH, num_heads=[1, 2], nystrom=BOTH, **RECURRENT), ids=str
)
def test_recurrent_classifiers(options):
    options |= NYSTROM | {"hidden_size": 6, "num_classes": 3}
    for peer, x in (
        (classifier.RNNSequenceClassifier(16, **options), frames(8, 12)),
        (
            classifier.RNNTokenSequenceClassifier(vocab_size=9, embeddings_dim=5, **options),
            tokens(8, 12),
        ),
    ):
        assert_matches(harken.convert(randomized(peer)), with_lengths(peer), x=x)


@pytest.mark.parametrize("options", sweep(6, nystrom=BOTH, prenorm=BOTH, scalenorm=BOTH), ids=str)
def test_transformer_encoders(options):
    options |= SIZES | NYSTROM
    for peer, x in (
        (
            transformer.TransformerSequenceEncoder(5, feature_normalization=True, **options),
            frames(8, 12, dim=5),
        ),
        (classifier.TransformerTokenSequenceClassifier(3, 9, **options), tokens(8, 12)),
    ):
        assert_matches(harken.convert(randomized(peer)), twice(peer), x=x)


@pytest.mark.parametrize("kind", ["transformer", "recurrent", "text"])
def test_late_fusion(kind):
    widths = {"audio": 5, "text": 16}
    peer = {
        "transformer": classifier.TransformerLateFusionClassifier(
            widths, 3, multi_modal_drop="both", **SIZES, **NYSTROM
        ),
        "recurrent": classifier.RNNLateFusionClassifier(
            widths, 3, hidden_size=6, use_mmdrop=True, **NYSTROM
        ),
        "text": classifier.MOSEITextClassifier(16, 3, 6),
    }[kind]
    ours = harken.convert(randomized(peer))

    def call(*item):
        inputs = {name: torch.cat([x, x]) for name, x in zip(widths, item, strict=True)}
        masks = {name: torch.ones(x.shape[:2]) for name, x in inputs.items()}
        lengths = {name: mask.sum(1).long() for name, mask in masks.items()}
        return peer(inputs, masks if kind == "transformer" else lengths)

    assert_matches(
        lambda **inputs: ours(inputs), call, audio=frames(20, 8, dim=5), text=frames(8, 12)
    )


def test_the_faulty_decoder_is_refused_and_its_encoder_converts():
    peer = randomized(transformer.Transformer(9, **SIZES))
    with pytest.raises(harken.Unsupported, match="adds the memory, not the target"):
        harken.convert(peer)
    encoder = peer.transformer_block.encoder
    assert_matches(harken.convert(encoder), encoder, x=frames(7, 3))
