"""The models of SpeechBrain's LibriSpeech recipes, at tiny sizes, from samples to text."""

import io
from functools import cache, partial

import pytest
import sentencepiece
import torch
from speechbrain import decoders
from speechbrain.dataio.encoder import CTCTextEncoder
from speechbrain.decoders import scorer
from speechbrain.decoders.transducer import TransducerBeamSearcher
from speechbrain.inference.ASR import EncoderASR, EncoderDecoderASR, StreamingASR
from speechbrain.lobes.features import Fbank, StreamingFeatureWrapper
from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
from speechbrain.lobes.models.RNNLM import RNNLM
from speechbrain.lobes.models.transformer.TransformerASR import EncoderWrapper, TransformerASR
from speechbrain.lobes.models.transformer.TransformerLM import TransformerLM
from speechbrain.nnet import RNN, attention
from speechbrain.nnet.activations import Softmax
from speechbrain.nnet.containers import LengthsCapableSequential
from speechbrain.nnet.embedding import Embedding
from speechbrain.nnet.linear import Linear
from speechbrain.nnet.transducer.transducer_joint import Transducer_joint
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.filter_analysis import FilterProperties
from torch import nn
from torch.testing import assert_close

import harken
from tests.comparing import assert_matches, frames
from tests.reference import randomized

VOCAB, DIM, MELS = 40, 16, 12
BLOCKS = {"num_layers_per_block": 1, "out_channels": (4, 3), "residuals": (False, False)}


def sounds(*lengths):
    """Noise whose level and colour change, with digital silence at the end."""

    def sound(length):
        x = torch.randn(length) * torch.rand(length // 800 + 1).repeat_interleave(800)[:length] ** 4
        x = x + torch.sin(torch.arange(length) ** 1.3 / 20) / 10
        return x * (torch.arange(length) < 0.9 * length)

    return [sound(length) for length in lengths]


@cache
def tokenizer():
    model = io.BytesIO()
    words = "zero one two three four five six seven eight nine"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([words]),
        model_writer=model,
        vocab_size=VOCAB,
        model_type="bpe",
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def linear(inputs, outputs, std=0.3, **options):
    return randomized(Linear(input_size=inputs, n_neurons=outputs, **options), std)


def front_end():
    features, norm = Fbank(n_fft=512, win_length=32, n_mels=MELS), InputNormalization()
    norm(features(torch.stack(sounds(8000, 8000))))
    convolutions = ConvolutionFrontEnd((1, 10, MELS), 2, strides=(2, 2), **BLOCKS)
    return [features, norm.eval(), randomized(convolutions)]


def transformer(**options):
    sizes = {"num_encoder_layers": 1, "num_decoder_layers": 1, "csgu_linear_units": 24}
    usual = {"encoder_module": "conformer", "attention_type": "RelPosMHAXL", "causal": False}
    options = sizes | usual | options
    model = TransformerASR(
        VOCAB, 9, DIM, 4, d_ffn=24, kernel_size=5, normalize_before=True, **options
    )
    return randomized(model)


def transformer_lm(**options):
    return randomized(TransformerLM(VOCAB, DIM, 4, 2, d_ffn=24, activation=nn.GELU, **options))


def recurrent_lm():
    return randomized(RNNLM(VOCAB, 8, rnn_neurons=12, dnn_neurons=10, return_hidden=True))


def attention_model(ctc=0.4, language=None, beam_size=5, model=None, **search):
    model, head = model or transformer(), linear(DIM, VOCAB, 0.6)
    head.w.bias.data[2] += 3
    scorers = {"ctc": scorer.CTCScorer(linear(DIM, VOCAB), 0, 2)} if ctc else {}
    if ctc:
        scorers["ctc"].ctc_fc.w.bias.data[0] += 4
    else:
        head.w.bias.data[0] -= 20
    if language == "transformerlm":
        scorers[language] = scorer.TransformerLMScorer(transformer_lm(), temperature=1.15)
    elif language:
        scorers[language] = scorer.RNNLMScorer(recurrent_lm())
    weights = {name: ctc if name == "ctc" else 0.6 for name in scorers}
    usual = {"bos_index": 1, "eos_index": 2, "min_decode_ratio": 0.0, "max_decode_ratio": 1.0}
    if beam_size is None:
        searcher = decoders.S2STransformerGreedySearcher([model, head], **usual)
    else:
        searcher = decoders.S2STransformerBeamSearcher(
            [model, head],
            beam_size=beam_size,
            scorer=scorer.ScorerBuilder(weights, list(scorers.values())) if scorers else None,
            **usual | {"using_eos_threshold": False} | search,
        )
    encoder = LengthsCapableSequential(*front_end(), EncoderWrapper(model))
    return EncoderDecoderASR({"encoder": encoder, "decoder": searcher}, {"tokenizer": tokenizer()})


def transducer_parts(beam_size, **search):
    encoder = EncoderWrapper(transformer(attention_type="RoPEMHA", num_decoder_layers=0))
    head = linear(20, VOCAB, 0.6)
    predictor = [
        Embedding(VOCAB, consider_as_one_hot=True),
        randomized(RNN.LSTM(12, input_shape=[None, None, VOCAB - 1]), 1.0),
        linear(12, 20, 1.0, bias=False),
    ]
    joint = Transducer_joint(nonlinearity=nn.GELU)
    project, (embedding, lstm, output) = linear(DIM, 20, 1.0, bias=False), predictor
    # SpeechBrain's beam search never ends if the blank stays unlikely. So it and three tokens
    # fill the four beams, and it wins about half of the time.
    head.w.bias.data[1:-3] -= 100
    predictions = output(lstm(embedding(torch.randint(VOCAB - 3, VOCAB, (1, 50))))[0])
    logits = head(joint(project(encoder(torch.randn(1, 50, 9))), predictions)).detach()
    head.w.bias.data[0] += (logits[..., 1:].amax(2) - logits[..., 0]).quantile(0.45)
    searcher = TransducerBeamSearcher(predictor, joint, [head], 0, beam_size, 1, **search)
    return encoder, project, searcher


def transducer(beam_size=1, language=False):
    search = {"lm_module": recurrent_lm(), "lm_weight": 0.5} if language else {}
    if language:
        search["lm_module"].out.w.bias.data[-3:] += 10
    *parts, searcher = transducer_parts(beam_size, **search)
    modules = {"encoder": LengthsCapableSequential(*front_end(), *parts), "decoder": searcher}
    modules["for_training"] = linear(20, VOCAB)
    return EncoderDecoderASR(modules, {"tokenizer": tokenizer(), "transducer_beam_search": True})


def ctc_model(labels=None):
    encoder = EncoderWrapper(transformer(num_decoder_layers=0))
    parts = *front_end(), encoder, linear(DIM, len(labels or range(VOCAB))), Softmax(apply_log=True)
    settings = {
        "tokenizer": labels or tokenizer(),
        "decoding_function": partial(decoders.ctc_greedy_decode, blank_id=0),
    }
    return EncoderASR({"encoder": LengthsCapableSequential(*parts)}, settings)


MODELS = {
    "validation": attention_model,
    "test": partial(attention_model, language="transformerlm", beam_size=12, temperature=1.15),
    "branchformer": lambda: attention_model(model=transformer(encoder_module="branchformer")),
    "causal": lambda: attention_model(model=transformer(causal=True)),
    "threshold": partial(attention_model, 0, "rnnlm", using_eos_threshold=True, eos_threshold=1.2),
    "ratios": partial(attention_model, 0, min_decode_ratio=0.3, max_decode_ratio=0.4),
    "cut off": partial(attention_model, max_decode_ratio=0.2),
    "unnormalised": partial(attention_model, length_normalization=False),
    "greedy": partial(attention_model, 0, beam_size=None),
    "transducer": transducer,
    "transducer with beams": partial(transducer, 4, language=True),
    "ctc": ctc_model,
}


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_gives_the_tokens_of_each_item_alone(name):
    peer, items = MODELS[name](), sounds(16_000, 5_003, 11_200, 8_159, 20_000, 7_000)
    ours = harken.convert(peer)
    expected = [peer.transcribe_batch(x[None], torch.ones(1))[1][0] for x in items]
    assert len(set(map(tuple, expected))) > 1
    assert [best.tokens for best in ours.search(harken.pack(items))] == expected
    for tokens, result in zip(expected, ours.transcribe(items, sample_rate=16_000), strict=True):
        assert result.text.split() == tokenizer().decode([t for t in tokens if t]).split()
        assert all(0 <= word.start <= word.end <= result.duration for word in result.words)


@pytest.mark.parametrize("name", ["test", "transducer with beams", "ctc"])
def test_it_saves_quantizes_takes_phrases_and_exports(name, tmp_path):
    ours, items = harken.convert(MODELS[name]()), sounds(9_000, 5_003)
    harken.export(ours, tmp_path / "exported")
    for model in (ours, harken.quantize(ours)):
        harken.save(model, tmp_path / "saved")
        for options in ({}, {"phrases": ["seven"]}):
            both = model, harken.load(tmp_path / "saved")
            before, after = (m.transcribe(items, sample_rate=16_000, **options) for m in both)
            assert before == after
            assert options or any(result.text for result in before)


def test_a_streaming_model_streams_what_it_gives_offline(tmp_path):
    (encoder, project, searcher), features = transducer_parts(1), front_end()
    extractor = StreamingFeatureWrapper(
        LengthsCapableSequential(*features), FilterProperties(1472, 640)
    )
    settings = dict.fromkeys(StreamingASR.HPARAMS_NEEDED) | {
        "fea_streaming_extractor": extractor,
        "decoding_function": partial(type(searcher).transducer_greedy_decode_streaming, searcher),
        "tokenizer": tokenizer(),
    }
    ours = harken.convert(StreamingASR({"enc": encoder, "proj_enc": project}, settings))
    (x,), window = sounds(30_011), harken.Window.chunked(4, 2)
    whole = project(encoder(extractor.module(x[None])))
    assert ours.search(x[None])[0].tokens == searcher(whole)[0][0]
    captions = harken.Captions(ours, window=window)
    text = "".join(map(captions.push, x.split(1000))) + captions.flush()
    assert text == ours.tokenizer.decode(ours.generate(x[None], window=window)[0][0].tokens) != ""
    harken.export(harken.stream(ours, window=window), tmp_path / "step.onnx")


def test_letters_serve_as_a_tokenizer():
    labels = CTCTextEncoder()
    labels.update_from_iterable("abc d")
    labels.insert_blank(index=0)
    labels.expect_len(6)
    peer, (x,) = ctc_model(labels), sounds(16_000)
    expected = peer.transcribe_batch(x[None], torch.ones(1))[0][0]
    assert harken.convert(peer).transcribe((x, 16_000))[0].text.split() == expected.split() != []


@pytest.mark.parametrize(
    "options",
    [{}, {"n_fft": 512, "f_min": 100, "f_max": 7000}, {"sample_rate": 8200, "n_fft": 255}],
)
def test_filter_banks(options):
    peer, items = Fbank(n_mels=80, **options), sounds(4_000, 1_600, 333)
    for x, y in zip(items, harken.convert(peer)(harken.pack(items)), strict=True):
        assert_close(y, peer(x[None])[0], atol=0.01, rtol=0)


@pytest.mark.parametrize("norm_type", ["global", "sentence", "batch"])
def test_input_normalisation(norm_type):
    peer = InputNormalization(norm_type=norm_type)
    peer(3 + 2 * torch.randn(4, 9, 16))
    assert_matches(harken.convert(peer.eval()), peer, x=frames(9, 4))


@pytest.mark.parametrize(
    "options",
    [
        BLOCKS | {"num_blocks": 2, "strides": (2, 2)},
        {"num_layers_per_block": 2, "out_channels": (2, 3, 4), "kernel_sizes": (5, 3, 1)},
    ],
)
def test_convolutional_front_ends(options):
    peer, items = randomized(ConvolutionFrontEnd((1, 12, 16), **options)), frames(23, 12, 7)
    for x, y in zip(items, harken.convert(peer)(harken.pack(items)), strict=True):
        assert_close(y, peer(x[None])[0], atol=1e-4, rtol=1e-4)


def test_the_front_end_keeps_the_promises():
    features, _, convolutions = front_end()
    for peer, inputs in ((features, torch.randn), (convolutions, lambda n: torch.randn(n, MELS))):
        assert not harken.testing.check(harken.convert(peer), inputs=inputs).skipped


@pytest.mark.parametrize(
    "make", [transformer_lm, partial(transformer_lm, d_embedding=6), recurrent_lm]
)
def test_language_models(make):
    peer, items = make(), [torch.randint(1, VOCAB, (n,)) for n in (7, 2)]
    for x, y in zip(items, harken.convert(peer)(harken.pack(items)), strict=True):
        logits = peer(x[None])
        assert_close(y, (logits[0] if make is recurrent_lm else logits)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("kind", [RNN.LSTM, RNN.GRU, RNN.RNN, RNN.LiGRU, RNN.SLiGRU])
def test_recurrent_layers(kind, bidirectional):
    peer = kind(6, input_shape=[1, 9, 16], num_layers=2, bidirectional=bidirectional)
    assert_matches(harken.convert(peer.eval()), lambda x: peer(x)[0], x=frames(9, 1, 4))


def test_accelerate_leaves_the_logits_after_token_zero():
    peer, tokens = transformer_lm(), torch.tensor([[1, 5, 7, 0]])
    expected = peer(tokens)
    assert_close(harken.accelerate(peer)(tokens), expected)


def test_weights_with_other_conventions_do_not_load_into_a_plain_layer():
    ours = harken.convert(attention.RoPEMHA(16, 4))
    plain = harken.MultiHeadAttention(dim=16, num_heads=4, positions="rotary", bias=("output",))
    with pytest.raises(RuntimeError, match="speechbrain_conventions"):
        plain.load_state_dict(ours.state_dict())
    # Those of 0.1 lack that key.
    ours.load_state_dict(plain.state_dict())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (partial(Fbank, deltas=True), "deltas=True"),
        (InputNormalization, "load its checkpoint"),
        (partial(attention_model, ctc=1.0), "weight below 1"),
        (partial(attention_model, using_max_attn_shift=True), "using_max_attn_shift"),
    ],
)
def test_what_would_give_other_numbers_is_refused(make, cause):
    with pytest.raises(harken.Unsupported, match=cause):
        harken.convert(make())
