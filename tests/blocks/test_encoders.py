from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import harken
from harken import Window
from tests import reference
from tests.reference import randomized

each_scheme = pytest.mark.parametrize("positions", ["relative", "rotary", "sinusoidal", None])


@pytest.fixture(params=[harken.TransformerEncoder, harken.ConformerEncoder])
def make(request):
    return partial(request.param, dim=8, num_layers=2, num_heads=2)


@pytest.mark.parametrize("norm_first", [True, False])
def test_transformer_equals_pytorchs(norm_first):
    ours = harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2, norm_first=norm_first)
    block = randomized(ours).blocks[0]
    layer = nn.TransformerEncoderLayer(8, 2, 32, norm_first=norm_first).eval()
    layer.norm1, layer.norm2 = block.attention_norm, block.feed_forward_norm
    layer.linear1, layer.linear2 = block.feed_forward.expand, block.feed_forward.project
    *inputs, layer.self_attn.out_proj = block.attention.children()
    layer.self_attn.in_proj_weight.data = torch.cat([p.weight for p in inputs])
    layer.self_attn.in_proj_bias.data = torch.cat([p.bias for p in inputs])
    x = torch.randn(6, 8)
    y = layer(x + torch.stack([reference.sinusoid(time, 8) for time in range(6)]).float())
    assert_close(ours(x[None])[0], ours.norm(y) if norm_first else y)


@pytest.mark.parametrize("window", [None, Window.chunked(4, 1)])
def test_conformer_equals_the_paper(window):
    ours = randomized(harken.ConformerEncoder(dim=8, num_layers=1, num_heads=2).double())
    b, c = ours.blocks[0], ours.blocks[0].convolution
    x = torch.randn(11, 8, dtype=torch.float64)
    y = x + b.first_feed_forward.project(F.silu(b.first_feed_forward.expand(b.first_norm(x)))) / 2
    y = y + reference.attention(b.attention, "relative", b.attention_norm(y), window=window)[0]
    gated = F.glu(c.expand(b.convolution_norm(y)))
    mixed = reference.depthwise(gated, c.depthwise.weight, c.depthwise.bias, 15, window)
    y = y + c.project(F.silu(c.norm(mixed)))
    y = y + b.last_feed_forward.project(F.silu(b.last_feed_forward.expand(b.last_norm(y)))) / 2
    assert_close(ours(x[None], window=window)[0], b.norm(y))


@each_scheme
def test_a_short_item_beside_a_long_one_in_float32(make, positions):
    encoder, x = randomized(make(positions=positions)), torch.randn(2, 100, 8, requires_grad=True)
    results = [encoder(x, [20, 100])[0, :20], encoder(x[:1, :20])[0]]
    grads = [torch.autograd.grad(y.sin().sum(), x) for y in results]
    assert_close(*results, atol=1e-5, rtol=0)
    assert_close(*grads, atol=1e-5, rtol=1e-5)


def test_nan_in_one_item_stays_there(make, route):
    x = torch.randn(3, 6, 8)
    x[1] = torch.nan
    x.requires_grad_()
    y = make()(x, [6, 4, 5])
    y.sum().backward()
    assert y[::2].isfinite().all()
    assert x.grad[::2].isfinite().all()


def test_a_local_window_with_padding_is_finite(make, route):
    encoder = make(window=Window(left=1, right=1))
    encoder(torch.randn(3, 30, 8), [30, 2, 9]).sin().sum().backward()
    assert all(p.grad.isfinite().all() for p in encoder.parameters())


@each_scheme
def test_inference_mode_then_training_on_the_same_batch(make, positions):
    encoder = make(positions=positions, window=Window.chunked(2))
    x = harken.pack([torch.randn(5, 8), torch.randn(3, 8)])
    with torch.inference_mode():
        encoder(x).padded()
    encoder(x).padded().sin().sum().backward()
    assert all(p.grad is not None for p in encoder.parameters())


@each_scheme
def test_6000_frames_keep_their_positions_in_half_precision(positions):
    encoder = harken.TransformerEncoder(dim=8, num_layers=1, num_heads=1, positions=positions)
    x = torch.randn(1, 6000, 8)
    with torch.no_grad():
        expected = randomized(encoder)(x, window=Window(8, 8))
        assert_close(
            encoder.half()(x.half(), window=Window(8, 8)).float(), expected, atol=0.03, rtol=0
        )


def test_large_inputs_do_not_overflow_half_precision_norms():
    encoder = harken.ConformerEncoder(dim=8, num_layers=1, num_heads=2).eval()
    x = torch.randn(1, 5, 8) * 3000
    expected = encoder(x)
    assert_close(encoder.half()(x.half()).float(), expected, atol=0.01, rtol=0)


def test_learned_positions_name_their_limit(make):
    encoder = make(positions="learned", max_length=5)
    assert encoder(torch.randn(1, 9, 8), [5]).shape == (1, 9, 8)
    with pytest.raises(ValueError, match=r"6 frames.*max_length=5"):
        encoder(torch.randn(1, 6, 8))


def test_layers_start_with_their_own_weights(make):
    for first, second in zip(*(block.parameters() for block in make().blocks), strict=True):
        assert first is not second
        assert first.std() == 0 or not first.equal(second)


def test_layer_drop_follows_the_seed_and_rests_in_eval(make):
    encoder, x, calls = make(num_layers=40, layer_drop=0.25), torch.randn(1, 3, 8), []
    for block in encoder.blocks:
        block.register_forward_hook(lambda block, *_: calls.append(block))

    def run():
        calls.clear()
        torch.manual_seed(5)
        return encoder(x), list(calls)

    (first, first_calls), (second, second_calls) = run(), run()
    assert first.equal(second)
    assert first_calls == second_calls
    assert 22 < len(calls) < 38
    encoder.eval()
    assert len(run()[1]) == 40


def test_batch_norm_sees_real_frames_only():
    layer = harken.ConformerConvolution(dim=4, kernel_size=3, norm="batch")
    items = [torch.randn(6, 4), torch.randn(2, 4)]
    mixed = torch.cat([layer.depthwise(F.glu(layer.expand(x))[None])[0] for x in items])
    layer(harken.pack(items))
    assert_close(layer.norm.running_mean, 0.1 * mixed.mean(0))


def test_factories_get_the_sizes_that_they_take(make):
    attention = partial(harken.MultiHeadAttention, positions="rotary")
    layer = make(attention=attention, dropout=0.3).blocks[0].attention
    assert (type(layer.positions), layer.dropout) == (harken.RotaryPositions, 0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": "rotery"}, "positions must be one of 'relative', 'rotary'"),
        ({"dim": 30, "num_heads": 4}, "dim=30.*num_heads=4.*1, 2, 3, 5, 6"),
        ({"dim": 6, "positions": "rotary"}, "even width"),
        ({"max_length": 100}, "max_length applies to positions='learned' only"),
        ({"num_layers": 0}, "num_layers"),
        ({"dim": 8.0}, "dim must be an integer"),
        ({"ffn_dim": -1}, "ffn_dim"),
        ({"dropout": 1.5}, "dropout"),
        ({"layer_drop": "0.1"}, "layer_drop"),
        ({"activation": "rleu"}, "activation must be one of 'relu'"),
        ({"activation": nn.ReLU()}, "activation must be a name"),
        ({"positions": "rotary", "attention": harken.HyperMixing}, "would have no effect"),
        ({"attention": lambda dim: nn.MultiheadAttention(dim, 2)}, "must build a harken"),
        ({"window": 16}, "window must be a Window"),
        ({"attention": harken.FeedForward(dim=8)}, "attention must be a function"),
    ],
)
def test_bad_options_are_refused_when_built(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(**options)


def test_an_even_kernel_needs_to_be_causal():
    with pytest.raises(ValueError, match="kernel_size must be odd"):
        harken.ConformerEncoder(dim=8, num_layers=1, num_heads=2, kernel_size=4)


def test_a_stack_refuses_blocks_that_change_lengths():
    with pytest.raises(TypeError, match="blocks must keep the lengths"):
        harken.Stack([harken.ConvolutionalSubsampling(input_dim=8, dim=8)])


def test_a_float32_bias_keeps_its_precision_in_a_bfloat16_model():
    encoder = harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2).eval()
    x, bias = torch.randn(1, 600, 8), torch.arange(600.0)[None]
    expected = encoder(x, bias=bias)
    assert_close(encoder.bfloat16()(x.bfloat16(), bias=bias).float(), expected, atol=0.06, rtol=0)


@pytest.mark.parametrize("eps", [None, 0.1])
@pytest.mark.parametrize(
    "kind", [harken.TransformerEncoder, harken.ConformerEncoder, harken.BranchformerEncoder]
)
def test_rms_norms_take_the_kernel_and_give_pytorchs_numbers(kind, eps, monkeypatch):
    parts = {
        "norm": lambda dim: torch.nn.RMSNorm(dim, eps),
        "feed_forward": harken.GatedFeedForward,
    }
    encoder = randomized(kind(dim=20, num_layers=1, num_heads=2, **parts))
    x = torch.randn(2, 9, 20) + 1

    def results():
        y = encoder(x, [9, 4])
        return y, torch.autograd.grad(y.sin().mean(), list(encoder.parameters()))

    with monkeypatch.context() as patch:
        patch.delattr(torch.nn.functional, "rms_norm")
        fused = results()
    for part in encoder.modules():
        part.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(fused, results(), atol=1e-4, rtol=1e-4)
    assert any(isinstance(part, harken.GatedFeedForward) for part in encoder.modules())
