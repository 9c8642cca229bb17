"""Convolutions, the layers built on them, and HyperMixing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import harken
from tests import reference
from tests.layers.test_attention import frames

EDGES = [{}, {"causal": True}, {"padding": "reflect"}]


def convolved(layer, x, causal=False, padding="zeros"):
    outputs, inputs, taps = layer.weight.shape
    groups, last = x.shape[1] // inputs, len(x) - 1
    y = layer.bias.repeat(len(x), 1)
    for tap in range(taps):
        matrix = torch.block_diag(*layer.weight[:, :, tap].split(outputs // groups))
        for time in range(len(x)):
            source = time + tap - (taps - 1 if causal else taps // 2)
            while padding == "reflect" and not 0 <= source <= last:
                source = 0 if last == 0 else -source if source < 0 else 2 * last - source
            if 0 <= source <= last:
                y[time] += matrix @ x[source]
    return y


def assert_equals(layer, definition, sizes=(7, 1, 0, 3)):
    items = frames(*sizes)
    y = reference.randomized(layer.double())(harken.pack(items))
    assert_close(y.unbind(), [definition(x) for x in items])


@pytest.mark.parametrize("edges", EDGES)
@pytest.mark.parametrize(("kernel_size", "groups"), [(1, 1), (5, 2), (31, 1), (31, 8)])
def test_convolution_equals_a_loop_however_short_the_item(edges, kernel_size, groups):
    layer = harken.Convolution(dim=8, kernel_size=kernel_size, groups=groups, **edges)
    assert_equals(layer, lambda x: convolved(layer, x, **edges), (1, 17, 0, 2, 5))


def test_a_reflection_does_not_show_the_future_under_a_causal_window():
    layer = harken.DepthwiseConvolution(dim=8, kernel_size=7, padding="reflect").double()
    (x,), window = frames(6), harken.Window.causal()
    expected = reference.depthwise(x, layer.weight, layer.bias, 3, window)
    assert_close(layer(x[None], window=window)[0], expected)


@pytest.mark.parametrize("edges", EDGES)
def test_convolutional_feed_forward_equals_the_paper(edges):
    layer = harken.ConvolutionalFeedForward(dim=8, ffn_dim=6, kernel_sizes=(5, 3), **edges)
    assert_equals(
        layer,
        lambda x: convolved(layer.project, convolved(layer.expand, x, **edges).relu(), **edges),
    )


def gated(layer, x, gate_activation=lambda gate: gate, **edges):
    content, gate = F.gelu(layer.expand(x)).chunk(2, 1)
    gate = layer.gate_projection(convolved(layer.depthwise, layer.norm(gate), **edges))
    return layer.project(content * gate_activation(gate))


@pytest.mark.parametrize("edges", EDGES)
@pytest.mark.parametrize("projection", [False, True])
def test_gating_equals_the_paper(edges, projection):
    gate = {"gate_activation": "silu", "gate_projection": projection}
    layer = harken.ConvolutionalGating(dim=8, gating_dim=12, kernel_size=5, **gate, **edges)
    assert_equals(layer, lambda x: gated(layer, x, F.silu, **edges))


@pytest.mark.parametrize("projection", [False, True])
def test_a_new_gate_is_open(projection):
    layer, x = harken.ConvolutionalGating(dim=8, gate_projection=projection), torch.randn(1, 5, 8)
    assert_close(layer(x), layer.project(F.gelu(layer.expand(x))[..., :24]))


def test_branchformer_equals_the_paper():
    encoder = harken.BranchformerEncoder(dim=8, num_layers=2, num_heads=2, kernel_size=3)

    def definition(x):
        for block in encoder.blocks:
            far, _ = reference.attention(block.attention, "relative", block.attention_norm(x))
            near = gated(block.convolution, block.convolution_norm(x))
            x = x + block.merge(torch.cat([far, near], 1))
        return encoder.norm(x)

    assert_equals(encoder, definition, (5, 1))


@pytest.mark.parametrize("sizes", [(7, 1, 3), (90, 20)])
@pytest.mark.parametrize(("heads", "tied"), [(1, False), (2, False), (2, True)])
def test_hypermixing_equals_the_paper(sizes, heads, tied):
    layer = harken.HyperMixing(dim=8, num_heads=heads, hidden_dim=6, tied=tied)

    def generated(g, head, x):
        hidden = F.gelu(F.linear(x, g.hidden_weight[head], g.hidden_bias[head]))
        return F.linear(hidden, g.output_weight[head], g.output_bias[head])

    def definition(x):
        timed = x + torch.stack([reference.sinusoid(time, 8) for time in range(len(x))])
        mixed = []
        for head in range(heads):
            own, own_timed = (t.chunk(heads, 1)[head] for t in (x, timed))
            first = generated(layer.first, head, own_timed)
            second = first if tied else generated(layer.second, head, own_timed)
            mixed.append(second @ F.gelu(first.T @ own))
        return layer.norm(torch.cat(mixed, 1))

    assert_equals(layer, definition, sizes)


@pytest.mark.parametrize("autocast", [False, True])
def test_hypermixing_of_a_long_item_does_not_overflow_float16(autocast):
    layer, x = harken.HyperMixing(dim=16, hidden_dim=128), torch.randn(1, 6000, 16) + 3
    with (
        torch.no_grad(),
        torch.autocast(torch.get_default_device().type, torch.float16, enabled=autocast),
    ):
        y = layer(x) if autocast else copy.deepcopy(layer).half()(x.half())
    assert_close(y.double(), layer.double()(x.double()), atol=0.02, rtol=0)


@pytest.mark.parametrize("call", [{"window": harken.Window.causal()}, {"bias": torch.ones(3, 3)}])
def test_hypermixing_refuses_to_hide_frames(call):
    with pytest.raises(harken.Unsupported, match="HyperMixing"):
        harken.HyperMixing(dim=8)(torch.ones(1, 3, 8), **call)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (harken.Convolution, {"kernel_size": 4}, "kernel_size must be odd"),
        (harken.Convolution, {"kernel_size": 3, "groups": 3}, "groups=3 must divide"),
        (harken.ConvolutionalFeedForward, {"padding": "same"}, "'zeros', 'reflect'"),
        (harken.ConvolutionalFeedForward, {"kernel_sizes": 3}, "must be a pair"),
        (harken.ConvolutionalGating, {"gating_dim": 7}, "gating_dim must be even"),
        (harken.ConvolutionalGating, {"gate_activation": "gleu"}, "gate_activation must be one"),
        (harken.HyperMixing, {"num_heads": 2, "hidden_dim": 7}, "hidden_dim=7 does not split"),
    ],
)
def test_bad_options_are_refused_when_built(kind, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(dim=8, **options)
