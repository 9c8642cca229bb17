"""Options that the SpeechBrain and slp pages map, checked without those libraries."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import harken
from harken import functional
from tests import reference
from tests.layers.test_attention import attention, frames
from tests.layers.test_mixers import convolved, gated
from tests.layers.test_nystrom import weights as nystrom_weights
from tests.reference import randomized

SIZES = {"dim": 8, "num_layers": 1, "num_heads": 2}
ACTIVATIONS = [
    ("relu", lambda x: x.clamp(min=0)),
    ("gelu", lambda x: x * (1 + (x / 2**0.5).erf()) / 2),
    ("tanh", torch.tanh),
    ("sigmoid", lambda x: 1 / (1 + (-x).exp())),
    ("identity", lambda x: x),
    (nn.Softsign, lambda x: x / (1 + x.abs())),
]


def assert_dropped(y, whole, p):
    kept = y != 0
    assert 1 - kept.float().mean().item() == pytest.approx(p, abs=0.04)
    assert_close(y[kept], whole[kept] / (1 - p), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", [harken.FeedForward, harken.TwoLayer])
@pytest.mark.parametrize(("activation", "formula"), ACTIVATIONS)
def test_feed_forward_layers_use_their_width_and_activation(kind, activation, formula):
    layer, x = kind(dim=8, ffn_dim=5, activation=activation), torch.randn(2, 3, 8)
    assert layer.expand.weight.shape == (5, 8)
    assert_close(layer(x), layer.project(formula(layer.expand(x))))


@pytest.mark.parametrize("residual", [False, True])
def test_two_layers_without_biases(residual):
    layer, x = harken.TwoLayer(dim=8, bias=False, residual=residual), torch.randn(2, 3, 8)
    first, second = layer.parameters()
    assert_close(layer(x), (x @ first.T).relu() @ second.T + residual * x)


def test_a_feed_forward_layer_drops_after_its_activation():
    layer, x = harken.FeedForward(dim=8, activation="sigmoid", dropout=1.0), torch.randn(2, 3, 8)
    assert_close(layer(x), layer.project.bias.expand_as(x))


def test_two_layers_drop_before_the_activation_and_before_the_sum():
    layer = harken.TwoLayer(dim=8, activation="sigmoid", dropout=1.0, residual=True)
    x, hidden = torch.randn(2, 3, 8), []
    layer.project.register_forward_pre_hook(lambda _, inputs: hidden.extend(inputs))
    assert_close(layer(x), x)
    assert_close(hidden, [torch.full((6, 32), 0.5)])


def test_scale_norm_adds_its_epsilon_to_the_squared_length():
    x = torch.tensor([3.0, 4.0, 0.0, 0.0])
    assert_close(harken.ScaleNorm(4, eps=11.0)(x), 2 * x / 6)


def test_a_new_embedding_can_be_frozen():
    assert not harken.Embedding(vocab_size=5, dim=4, trainable=False).table.weight.requires_grad


def test_noise_prints_its_arguments():
    assert repr(harken.GaussianNoise(std=0.1, mean=0.2)) == "GaussianNoise(std=0.1, mean=0.2)"


def test_heads_are_consecutive_channels():
    x = torch.randn(2, 5, 12)
    heads = torch.stack(x.split(4, dim=2), dim=1)
    assert_close(functional.split_heads(x, 3), heads)
    assert_close(functional.merge_heads(heads), x)


@pytest.mark.parametrize("heads", [(), (2,)])
@pytest.mark.parametrize(("scale", "factor"), [(None, 0.5), (0.2, 0.2)])
def test_the_attention_function_scales_and_masks_each_item(heads, scale, factor):
    q, k, v = (torch.randn(2, *heads, *shape) for shape in ((3, 4), (5, 4), (5, 6)))
    y = functional.attention(q, k, v, mask=harken.masks.from_lengths([5, 2]), scale=scale)
    for item, n in enumerate([5, 2]):
        scores = (q[item] @ k[item, ..., :n, :].mT * factor).softmax(-1)
        assert_close(y[item], scores @ v[item, ..., :n, :])


def test_the_attention_functions_drop_weights():
    (q, k), values = torch.randn(2, 1, 60, 4), torch.eye(60)
    scores = (q @ k.mT / 2).softmax(-1)
    assert_dropped(functional.attention_scores(q, k, dropout=0.25), scores, 0.25)
    assert_dropped(functional.attention(q, k, values, dropout=0.25), scores, 0.25)


def test_the_nystrom_function_takes_a_scale_iterations_and_dropout():
    q, k, v = torch.randn(3, 1, 2, 12, 4, dtype=torch.float64)
    call = partial(functional.nystrom_attention, q, k, v, num_landmarks=4)
    maps = nystrom_weights(3 * q[0].transpose(0, 1), k[0].transpose(0, 1), iterations=2)
    assert_close(call(scale=1.5, inverse_iterations=2)[0], maps @ v[0])
    assert not call(dropout=1.0).any()


@pytest.mark.parametrize(
    "kind",
    [
        partial(harken.MultiHeadAttention, num_heads=2),
        partial(harken.NystromAttention, num_heads=2, num_landmarks=2),
        harken.SingleHeadAttention,
    ],
)
def test_attention_drops_its_weights_in_training_only(kind):
    layer, x = kind(dim=8, bias=False, dropout=1.0), torch.randn(1, 6, 8)
    assert not layer(x).any()
    assert layer.eval()(x).all()


def test_a_padding_mask_with_holes_equals_leaving_those_keys_out():
    layer, (x, memory) = attention(), torch.randn(2, 2, 4, 8, dtype=torch.float64)
    hidden = torch.tensor([[False, True, False, False], [True, False, False, True]])
    for item, y in enumerate(layer(x, memory=memory, mask=~hidden[:, None])):
        assert_close(y, reference.attention(layer, None, x[item], memory[item, ~hidden[item]])[0])


def test_holes_in_two_way_attention_hide_frames_both_ways():
    layer = randomized(harken.TwoWayAttention(dim=8, attention=harken.SingleHeadAttention))
    (x, memory), real = torch.randn(2, 1, 4, 8), torch.tensor([[True, False, True, True]])
    y, z = layer(x, memory=memory, mask=real[:, :, None] & real[:, None])
    for actual, part, own, other in (
        (y, layer.attention, x[real], memory[real]),
        (z, layer.memory_attention, memory[real], x[real]),
    ):
        scores = (part.query(own) @ part.key(other).T / 8**0.5).softmax(1)
        assert_close(actual[real], own + scores @ part.value(other))


def test_a_stack_without_blocks_adds_the_sinusoids():
    (x,) = frames(5)
    table = torch.stack([reference.sinusoid(time, 8) for time in range(5)])
    assert_close(harken.Stack([], positions=harken.SinusoidalPositions())(x[None])[0], x + table)


def test_an_encoder_takes_convolutions_for_its_feed_forward_layers():
    factory = partial(harken.ConvolutionalFeedForward, kernel_sizes=[5, 1])
    encoder = harken.TransformerEncoder(
        **SIZES, ffn_dim=6, activation="tanh", positions=None, feed_forward=factory
    )
    (block,), (x,) = randomized(encoder.double()).blocks, frames(7)
    layer = block.feed_forward
    assert (layer.expand.weight.shape, layer.project.weight.shape) == ((6, 8, 5), (8, 6, 1))
    y = x + reference.attention(block.attention, None, block.attention_norm(x))[0]
    y = y + convolved(layer.project, convolved(layer.expand, block.feed_forward_norm(y)).tanh())
    assert_close(encoder(x[None])[0], encoder.norm(y))


def test_a_conformers_convolution_takes_its_activation_past_taps_and_no_biases():
    factory = partial(harken.ConformerConvolution, bias=False, causal=True)
    encoder = harken.ConformerEncoder(
        **SIZES, kernel_size=3, activation="tanh", convolution=factory
    )
    layer, (x,) = randomized(encoder.double()).blocks[0].convolution, frames(7)
    mixed = reference.depthwise(F.glu(x @ layer.expand.weight.T), layer.depthwise.weight, 0, 2)
    assert_close(layer(x[None])[0], layer.norm(mixed).tanh() @ layer.project.weight.T)


def test_a_branchformer_hands_its_gate_options_on():
    encoder = harken.BranchformerEncoder(
        **SIZES, gating_dim=10, kernel_size=3, gate_activation="sigmoid", gate_projection=True
    )
    layer, (x,) = randomized(encoder.double()).blocks[0].convolution, frames(7)
    assert layer.gate_projection.weight.shape == (5, 5)
    assert_close(layer(x[None])[0], gated(layer, x, torch.sigmoid))


def test_a_decoder_reads_separate_values_of_their_own_width():
    factory = partial(harken.MultiHeadAttention, memory_values_dim=3)
    decoder = harken.TransformerDecoder(**SIZES, memory_dim=5, cross_attention=factory)
    call = partial(randomized(decoder), torch.randn(1, 4, 8))
    keys, value = torch.randn(1, 6, 5), torch.randn(1, 1, 3)
    # A weighted mean of equal values is that value, whatever the keys.
    y = call(memory=keys, memory_values=value.expand(1, 6, 3))
    assert_close(y, call(memory=torch.randn(1, 1, 5), memory_values=value))
    assert not torch.allclose(y, call(memory=keys, memory_values=-value.expand(1, 6, 3)))


def test_a_decoder_with_a_full_window_ignores_the_order_of_its_frames():
    decoder = randomized(harken.TransformerDecoder(**SIZES, positions=None))
    x, memory = torch.randn(2, 1, 5, 8)
    call = partial(decoder, memory=memory, window=harken.Window())
    assert_close(call(x.flip(1)), call(x).flip(1))


def test_a_recurrent_encoder_drops_its_output_in_training_only():
    encoder, x = harken.RecurrentEncoder(hidden_dim=32, output_dropout=0.25), torch.randn(4, 30, 32)
    whole = encoder.layers[0](x)[0]
    assert_dropped(encoder(x), whole, 0.25)
    assert_close(encoder.eval()(x), whole)


def test_summed_ends_are_the_sum_of_both_directions_final_states():
    encoder = harken.RecurrentEncoder(hidden_dim=4, cell="gru", bidirectional=True)
    x = torch.randn(2, 6, 4)
    y = harken.PooledEncoder(encoder=encoder, pooling="summed_ends")(x, [6, 3])
    assert_close(y[1], encoder.layers[0](x[1, :3])[1].sum(0))


@pytest.mark.parametrize("kind", ["items", "frames", "fusion"])
def test_classifiers_drop_the_input_of_their_head(kind):
    encoder, x = harken.RecurrentEncoder(hidden_dim=4), torch.randn(2, 5, 4)
    options = {"num_classes": 3, "dropout": 1.0}
    if kind == "fusion":
        model = harken.LateFusion(encoders={"audio": encoder}, **options)
        logits = model({"audio": x})
    elif kind == "frames":
        model = harken.FrameClassifier(encoder=encoder, **options)
        logits, _ = model(x)
    else:
        model = harken.Classifier(encoder=encoder, **options)
        logits = model(x)
    assert_close(logits, model.head.bias.expand_as(logits))


def test_scale_norm_takes_short_frames_as_its_least_length():
    x = torch.tensor([[0.03, 0.04, 0, 0], [3.0, 4.0, 0, 0]])
    assert_close(harken.ScaleNorm(4, min_length=0.1)(x), 2 * x / torch.tensor([[0.1], [5.0]]))


def test_added_positions_are_layers_by_themselves():
    x, learned = torch.randn(2, 5, 8), harken.LearnedPositions(dim=8)
    table = harken.sinusoids(torch.arange(3), 8)
    assert_close(harken.SinusoidalPositions()(x, [5, 3])[1, :3], x[1, :3] + table)
    assert_close(learned(x), x + learned.embedding.weight[:5])


def test_two_way_attention_is_causal_both_ways_with_a_reverse_mask():
    layer, past = harken.TwoWayAttention(dim=8), harken.masks.look_ahead(6)
    x, memory = torch.randn(2, 1, 6, 8)
    whole = layer(x, memory=memory, mask=past, reverse_mask=past)
    early = layer(x[:, :4], memory=memory[:, :4], mask=past[:4, :4], reverse_mask=past[:4, :4])
    assert_close([y[:, :4] for y in whole], list(early))


def test_a_classifier_takes_an_encoder_of_vectors(tmp_path):
    encoder = harken.PooledEncoder(encoder=harken.RecurrentEncoder(hidden_dim=8), pooling="last")
    model, x = harken.Classifier(encoder=encoder, num_classes=3).eval(), torch.randn(2, 5, 8)
    harken.save(model, tmp_path)
    assert_close(harken.load(tmp_path)(x, [5, 3]), model.head(encoder(x, [5, 3])))
    with pytest.raises(TypeError, match="must give frames"):
        harken.Classifier(encoder=encoder, num_classes=3, pooling="max")


def test_fusion_hands_each_encoder_its_mask():
    encoders = {name: harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2) for name in "ab"}
    model, x = harken.LateFusion(encoders=encoders, num_classes=3).eval(), torch.randn(2, 5, 8)
    vectors = encoders["a"](x, window=harken.Window.causal()).mean(1), encoders["b"](x).mean(1)
    masks = {"a": harken.masks.look_ahead(5)}
    assert_close(model({"a": x, "b": x}, masks=masks), model.head(torch.cat(vectors, 1)))
    assert_close(model({"a": None, "b": x}, masks=masks), model({"b": x}))
    with pytest.raises(ValueError, match=r"masks names \['c'\]"):
        model({"a": x, "b": x}, masks={"c": masks["a"]})


def test_the_nystrom_function_takes_the_layers_segments():
    layer = harken.NystromAttention(dim=8, num_heads=2, num_landmarks=4, segments="padded")
    x, f = torch.randn(1, 14, 8), harken.functional
    heads = (f.split_heads(project(x), 2) for project in (layer.query, layer.key, layer.value))
    y = f.nystrom_attention(*heads, num_landmarks=4, segments="padded")
    assert_close(layer.output(f.merge_heads(y)), layer(x))


@pytest.mark.parametrize(
    "x", [torch.randn(6, 8), torch.ones(2, 6).long(), torch.ones(1, 2, 8).long()]
)
def test_sinusoids_are_added_to_frames_only(x):
    with pytest.raises(ValueError, match="floating-point frames"):
        harken.SinusoidalPositions()(x)
