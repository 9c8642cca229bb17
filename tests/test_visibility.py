"""What a mask or a window hides stays hidden, or the call is refused."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from harken import Window, masks
from tests.reference import randomized

SIZES = {"dim": 8, "num_layers": 2, "num_heads": 2}
LENGTHS = [9, 4, 0]
causal_attention = partial(harken.MultiHeadAttention, window=Window.causal())


@pytest.mark.parametrize("encoder", [harken.TransformerEncoder, harken.ConformerEncoder])
@pytest.mark.parametrize("pooling", ["mean", "max", "sum", "last", "ends"])
def test_a_classifier_takes_a_padding_mask_as_it_takes_lengths(encoder, pooling):
    model = randomized(harken.Classifier(encoder=encoder(**SIZES), num_classes=3, pooling=pooling))
    x, mask, ahead = torch.randn(3, 12, 8), masks.from_lengths(LENGTHS, 12), masks.look_ahead(12)
    expected = model(x, LENGTHS)
    assert_close(model(x, mask=mask), expected)
    assert_close(model(x, [10, 10, 2], mask=mask), expected)
    assert_close(model(x, bias=mask.float().log()), expected)
    assert_close(model(x, mask=mask & ahead), model(x, LENGTHS, mask=ahead))


@pytest.mark.parametrize("mode", ["mean", "first", "last"])
def test_pooling_leaves_holes_out(mode):
    pooling, x = harken.Pooling(mode=mode), torch.randn(1, 5, 8)
    mask = masks.from_padding_token(torch.tensor([[0, 7, 0, 5, 0]]), 0)
    assert_close(pooling(x, mask=mask), pooling(x[:, [1, 3]]))


def test_a_masked_classifier_exports():
    model = randomized(harken.Classifier(encoder=harken.ConformerEncoder(**SIZES), num_classes=3))
    x = torch.randn(3, 9, 8)
    program = torch.export.export(model, (x,), {"mask": masks.from_lengths([9, 9, 5])})
    assert_close(program.module()(x, mask=masks.from_lengths(LENGTHS)), model(x, LENGTHS))


def test_late_fusion_takes_a_padding_mask_as_it_takes_lengths():
    encoders = {"text": harken.TransformerEncoder(**SIZES)}
    model, x = randomized(harken.LateFusion(encoders=encoders, num_classes=3)), torch.randn(3, 9, 8)
    masked = model({"text": x}, masks={"text": masks.from_lengths(LENGTHS)})
    assert_close(masked, model({"text": x}, {"text": LENGTHS}))


@pytest.mark.parametrize(
    "option",
    [
        {"mask": masks.look_ahead(5)},
        {"bias": torch.zeros(5, 5)},
        {"window": Window.causal(2)},
        {"window": Window.chunked(2, 1)},
    ],
)
def test_recurrent_layers_refuse_what_they_would_ignore(option):
    x, encoder = torch.randn(1, 5, 8), partial(harken.RecurrentEncoder, hidden_dim=8)
    decoder = harken.RecurrentDecoder(dim=8, attention=harken.ContentAttention(dim=8))
    for module in (
        encoder(),
        encoder(cell="gru", bidirectional=True),
        harken.Stack([encoder(), harken.FeedForward(dim=8)]),
        harken.CTCModel(encoder=encoder(), vocab_size=3),
        partial(decoder, memory=x),
    ):
        with pytest.raises(harken.Unsupported, match=r"no mask|left edge|no window"):
            module(x, **option)


def with_front_end(encoder, frontend=None):
    frontend = frontend or harken.Convolution(dim=8, kernel_size=5)
    return harken.CTCModel(frontend=frontend, encoder=encoder, vocab_size=4)


def speller():
    return harken.SequenceToSequence(
        source=harken.Convolution(dim=8, kernel_size=5),
        encoder=harken.TransformerEncoder(**SIZES, window=Window.causal()),
        decoder=harken.TransformerDecoder(**SIZES),
        vocab_size=4,
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_front_end(harken.ConformerEncoder(**SIZES, window=Window.causal(3))),
        lambda: with_front_end(harken.ConformerEncoder(**SIZES, window=Window.chunked(4))),
        lambda: with_front_end(harken.ConformerEncoder(**SIZES, attention=causal_attention)),
        lambda: harken.BranchformerEncoder(**SIZES, attention=causal_attention),
        lambda: harken.TransformerEncoder(
            **SIZES, attention=causal_attention, feed_forward=harken.ConvolutionalFeedForward
        ),
        speller,
    ],
)
def test_a_causal_part_makes_the_parts_around_it_causal(make):
    model, x = randomized(make()), torch.randn(1, 16, 8)

    def run(x):
        return getattr(model, "encode", model)(harken.pack(x)).values

    assert_close(run(x)[:8], run(x[:, :8]), atol=1e-5, rtol=1e-5)
    if not hasattr(model, "encode"):
        live = harken.stream(model)
        streamed = torch.cat([*map(live.push, x.split(5, 1)), live.flush()], 1)
        assert_close(streamed[0], run(x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("frontend", "x"),
    [
        (harken.UtteranceNorm(), torch.zeros(1, 9, 8)),
        (
            harken.StridedConvolution(dim=8, output_dim=8, kernel_size=5, stride=2),
            torch.zeros(1, 9, 8),
        ),
        (harken.LogMel(num_mels=8, center=True), torch.zeros(1, 900)),
    ],
)
def test_a_front_end_that_must_see_the_future_is_refused_until_it_is_told_to(frontend, x):
    encoder = harken.TransformerEncoder(**SIZES, window=Window.causal())
    model = with_front_end(encoder, nn.Sequential(frontend))
    with pytest.raises(harken.Unsupported, match="Window"):
        model(x)
    frontend.window = Window()
    assert model(x)[0].shape[2] == 4


@pytest.mark.parametrize(
    "frontend", [harken.UtteranceNorm(), harken.Convolution(dim=8, kernel_size=5)]
)
def test_a_classifiers_front_end_reads_no_masked_padding(frontend):
    model = randomized(
        harken.PooledEncoder(frontend=frontend, encoder=harken.TransformerEncoder(**SIZES))
    )
    x, mask = torch.randn(3, 9, 8), masks.from_lengths(LENGTHS)
    assert_close(model(x, mask=mask), model(x, LENGTHS))
    assert_close(model(x, bias=~mask * -1e4), model(x, LENGTHS))


def test_a_padding_mask_behind_subsampling_is_refused():
    frontend = harken.ConvolutionalSubsampling(input_dim=8, dim=8, factor=2)
    model = harken.PooledEncoder(frontend=frontend, encoder=harken.TransformerEncoder(**SIZES))
    x, mask = torch.randn(2, 8, 8), masks.from_lengths([4, 2])
    model(x, [8, 3], mask=mask)
    with pytest.raises(harken.Unsupported, match="pass lengths"):
        model(x, mask=mask)
