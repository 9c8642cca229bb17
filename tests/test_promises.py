"""Every public module keeps every promise that applies to it."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

import harken as h
from harken.speech.positions import StoredRotaryPositions
from harken.testing.promises import CHECKS

SIZES = {"dim": 8, "num_layers": 1, "num_heads": 2}
SCHEMES = ["relative", "rotary", "sinusoidal", "learned", None]
WHOLE = ("windows_hide_the_future",)
attention = partial(h.MultiHeadAttention, dim=8, num_heads=2)
nystrom = partial(h.NystromAttention, dim=8, num_heads=2, num_landmarks=8)
recurrent = partial(h.RecurrentEncoder, hidden_dim=8)
feed_forward = partial(h.FeedForward, dim=8)


def frames(length):
    return torch.randn(length, 8)


def with_memory(length):
    return {"x": frames(length), "memory": frames(length * 3 // 2)}


def tokens(length):
    return torch.randint(9, (length,))


class Translator(h.CrossModule):
    """A sequence-to-sequence model in the checker's terms: its output follows the targets."""

    def __init__(self):
        super().__init__()
        self.model = h.SequenceToSequence(
            source=h.ConvolutionalSubsampling(input_dim=8, dim=8, factor=2),
            encoder=h.ConformerEncoder(**SIZES),
            decoder=h.TransformerDecoder(**SIZES),
            vocab_size=9,
            tie_embeddings=True,
        )

    def compute(self, x, memory, context):
        return self.model(memory, targets=x)


class Fusion(nn.Module):
    """Late fusion in the checker's terms: its modalities are x and the memory."""

    def __init__(self):
        super().__init__()
        self.model = h.LateFusion(
            encoders={"a": h.TransformerEncoder(**SIZES), "b": recurrent(cell="gru")},
            num_classes=3,
            modality_dropout=h.ModalityDropout(),
        )

    def forward(self, x, lengths, memory, memory_lengths):
        return self.model({"a": x, "b": memory}, {"a": lengths, "b": memory_lengths})


class Case(NamedTuple):
    module: nn.Module
    inputs: object = frames
    skipped: tuple = ()


torch.manual_seed(0)
CASES = [
    *(Case(attention(positions=scheme), with_memory) for scheme in SCHEMES),
    *(Case(h.ConformerEncoder(**SIZES, positions=scheme)) for scheme in SCHEMES),
    Case(h.ConformerEncoder(**SIZES, window=h.Window.chunked(4, 1), layer_drop=0.5)),
    Case(h.TransformerEncoder(**SIZES)),
    Case(h.TransformerEncoder(**SIZES, norm_first=False, window=h.Window(3, 2))),
    Case(attention(dropout=0.1)),
    Case(feed_forward()),
    Case(h.DepthwiseConvolution(dim=8, kernel_size=4, causal=True)),
    Case(h.ConformerConvolution(dim=8, norm="batch")),
    Case(h.ConvolutionalSubsampling(input_dim=8, dim=4, factor=8)),
    Case(attention(learned_key=True, zero_key=True, value_head_dim=3, positions="relative")),
    Case(attention(positions="relative", align="end"), with_memory),
    Case(h.BranchformerEncoder(**SIZES, gate_projection=True, gate_activation="silu")),
    Case(h.BranchformerEncoder(**SIZES).blocks[0]),
    Case(h.ConvolutionalGating(dim=8, padding="reflect")),
    Case(h.ConvolutionalFeedForward(dim=8, kernel_sizes=(5, 1), padding="reflect")),
    Case(h.Convolution(dim=8, output_dim=6, groups=2, kernel_size=3)),
    Case(h.HyperMixing(dim=8, num_heads=2), skipped=WHOLE),
    Case(h.ItemNorm(dim=8), skipped=WHOLE),
    Case(h.Embedding(vocab_size=9, dim=8), tokens),
    *(Case(h.TransformerDecoder(**SIZES, positions=scheme), with_memory) for scheme in SCHEMES),
    Case(h.TransformerDecoder(**SIZES, norm_first=False).blocks[0], with_memory),
    Case(h.CrossStack([attention()]), with_memory),
    Case(h.ContentAttention(dim=8, sharpening=2), with_memory, WHOLE),
    Case(h.KeyValueAttention(dim=8), with_memory, WHOLE),
    Case(h.LocationAwareAttention(dim=8), with_memory, WHOLE),
    Case(h.RecurrentDecoder(dim=8, attention=h.LocationAwareAttention(dim=8)), with_memory),
    Case(
        h.RecurrentDecoder(dim=8, attention=h.KeyValueAttention(dim=8), cell="lstm", num_layers=2),
        with_memory,
    ),
    Case(Translator(), lambda length: with_memory(length) | {"x": tokens(length)}),
    Case(h.Stack([feed_forward(), h.ScaleNorm(8), h.GaussianNoise(std=0.1), attention()])),
    Case(h.SinusoidalPositions()),
    Case(h.LearnedPositions(dim=8)),
    Case(attention(value_kernel_size=5, output_dim=3)),
    Case(h.SingleHeadAttention(dim=8, head_dim=4, output_dim=6), with_memory),
    Case(nystrom(value_kernel_size=3, positions="rotary"), skipped=WHOLE),
    Case(nystrom(segments="padded"), with_memory, WHOLE),
    Case(h.TwoWayAttention(dim=8, num_heads=2, norm=nn.LayerNorm), with_memory, WHOLE),
    Case(h.TwoLayer(dim=8, residual=True)),
    *(Case(recurrent(cell=cell, num_layers=2)) for cell in ("lstm", "gru")),
    *(Case(recurrent(cell=cell, bidirectional=True), skipped=WHOLE) for cell in ("lstm", "gru")),
    *(Case(h.Pooling(mode=mode), skipped=WHOLE) for mode in ("max", "sum", "ends", "statistics")),
    Case(
        h.PooledEncoder(
            encoder=h.Stack([feed_forward()]), pooling=h.Pooling(attention=attention())
        ),
        skipped=WHOLE,
    ),
    Case(h.Classifier(encoder=recurrent(), head=h.TwoLayer(dim=8, output_dim=3)), skipped=WHOLE),
    Case(
        h.FrameClassifier(
            encoder=recurrent(embedding=h.Embedding(vocab_size=9, dim=4)), num_classes=3
        ),
        tokens,
    ),
    Case(h.LogMel(sample_rate=400, num_mels=4, floor=0.01, preemphasis=0.9), torch.randn),
    Case(h.UtteranceNorm(unbiased=True), skipped=WHOLE),
    Case(h.StridedConvolution(dim=8, output_dim=4, kernel_size=5, stride=2), skipped=WHOLE),
    Case(h.StridedConvolution(dim=8, output_dim=4, kernel_size=3, stride=2, reflect=True)),
    Case(h.StridedConvolution(dim=8, output_dim=4, kernel_size=7, stride=3, causal=True)),
    Case(h.Convolution(dim=8, kernel_size=3, dilation=2)),
    Case(h.DepthwiseConvolution(dim=8, kernel_size=5, dilation=3, padding="reflect")),
    Case(attention(num_heads=4, num_kv_heads=2, positions="alibi")),
    Case(attention(num_kv_heads=1, positions="relative", learned_key=True, value_kernel_size=3)),
    Case(h.GatedFeedForward(dim=8)),
    Case(h.LightGRU(input_dim=8, hidden_dim=4, stabilised=True, dropout=0.1)),
    Case(
        h.LightGRU(input_dim=8, hidden_dim=4, bidirectional=True, activation="tanh"), skipped=WHOLE
    ),
    Case(recurrent(cell="rnn_tanh", hidden_dim=3, input_dim=8, bias=False)),
    Case(h.ResizingStack([h.ConvolutionalSubsampling(input_dim=8, dim=4), feed_forward(dim=4)])),
    Case(h.BranchformerEncoder(**SIZES, norm=nn.RMSNorm, feed_forward=h.GatedFeedForward)),
    Case(h.Downsampled(h.ConformerEncoder(**SIZES), factor=2)),
    Case(h.Downsampled(attention(window=h.Window.chunked(2, 1)), factor=3)),
    Case(
        h.StridedConvolution(dim=8, output_dim=4, kernel_size=4, stride=2, padded=False),
        skipped=WHOLE,
    ),
    Case(attention(positions=StoredRotaryPositions(frequencies=[1.0, 0.1]))),
    Case(
        h.CTCRecognizer(
            frontend=h.LogMel(sample_rate=400, num_mels=8, floor=1.0),
            encoder=h.ConformerEncoder(**SIZES),
            vocab_size=5,
            tokenizer=None,
            sample_rate=400,
        ),
        torch.randn,
    ),
    Case(h.SpecAugment(band_width=2, warp=2)),
    Case(
        h.LogMel(sample_rate=400, num_mels=4, floor=0.01, preemphasis=0.9, center=True, delay=True),
        torch.randn,
    ),
    *(
        Case(h.ConvolutionalSubsampling(input_dim=8, dim=4, padding=p))
        for p in ("causal", "delayed")
    ),
    Case(
        h.LanguageModel(decoder=h.TransformerDecoder(**SIZES, cross_attention=None), vocab_size=9),
        tokens,
    ),
    Case(h.Predictor(decoder=recurrent(), vocab_size=9, output_dim=4), tokens),
    Case(Fusion(), with_memory, WHOLE),
    Case(h.TransformerEncoder(**SIZES).blocks[0]),
    Case(h.ConformerEncoder(**SIZES).blocks[0]),
    Case(
        h.CTCModel(
            frontend=h.ConvolutionalSubsampling(input_dim=8, dim=8),
            encoder=h.ConformerEncoder(**SIZES),
            vocab_size=5,
        )
    ),
]
BASES = {h.SequenceModule, h.CrossModule, h.ResizingModule, h.ItemModule, h.Positions, h.Recognizer}


@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case.module).__name__)
def test_keeps_the_promises(case):
    report = h.testing.check(case.module, inputs=case.inputs)
    limited = any(isinstance(part, h.LearnedPositions) for part in case.module.modules())
    offline = case.skipped or isinstance(case.inputs(1), dict)
    skipped = (
        ("long_items",) * limited + case.skipped + ("streamed_equals_offline",) * bool(offline)
    )
    detaches = any(isinstance(part, h.LocationAwareAttention) for part in case.module.modules())
    skipped = ("second_derivatives",) * detaches + skipped
    assert report.passed == [name for name in CHECKS if name not in skipped]
    assert tuple(report.skipped) == skipped


def test_every_public_module_has_a_case():
    public = (getattr(h, name) for name in h.__all__)
    classes = {x for x in public if isinstance(x, type) and issubclass(x, nn.Module)} - BASES
    takes_batches = {
        x for x in classes if issubclass(x, tuple(BASES - {h.Positions, h.Recognizer}))
    }
    # They give lattices, and tests/models/test_transducer.py holds those to the promises.
    transducers = {h.Transducer, h.TransducerRecognizer}
    assert takes_batches <= {type(case.module) for case in CASES}
    # tests/parity/test_recipes.py holds these to SpeechBrain's results on each item alone.
    others = transducers | {h.AttentionRecognizer, h.FeatureNorm}
    assert classes <= {type(part) for case in CASES for part in case.module.modules()} | others
