import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import harken
from tests.comparing import frames
from tests.reference import randomized, sees


@pytest.mark.parametrize("groups", [1, 2, 16])
@pytest.mark.parametrize(
    "window", [harken.Window(), harken.Window(right=4), harken.Window.chunked(7)], ids=str
)
def test_dilated_taps_read_the_frames_that_the_window_shows(groups, window):
    layer = harken.Convolution(dim=16, kernel_size=5, dilation=3, groups=groups)
    items = [x.requires_grad_() for x in frames(20, 1, 9)]

    def reference(x):
        shown = torch.tensor([[sees(window, t, s) for s in range(len(x))] for t in range(len(x))])
        y = F.conv1d(x.T * shown[:, None], layer.weight, layer.bias, 1, 6, 3, groups)
        return y.diagonal(0, 0, 2).T

    ys = layer(harken.pack(items), window=window).values, torch.cat([reference(x) for x in items])
    assert_close(*ys)
    sources = [*items, layer.weight]
    assert_close(*(torch.autograd.grad(y.square().sum(), sources) for y in ys), atol=1e-4, rtol=0)


def test_a_causal_stride_ends_its_taps_with_its_own_frames():
    layer = harken.StridedConvolution(dim=16, output_dim=4, kernel_size=7, stride=3, causal=True)
    items = frames(20, 1, 9)
    for x, y in zip(items, layer(harken.pack(items)), strict=True):
        assert_close(y, F.conv1d(F.pad(x.T, (4, 2)), layer.weight, layer.bias, stride=3).T)


@pytest.mark.parametrize("activation", ["silu", "gelu", torch.nn.Mish])
def test_a_gated_feed_forward_layer_multiplies_its_halves(activation):
    layer, x = (
        randomized(harken.GatedFeedForward(dim=48, activation=activation)),
        torch.randn(1, 5, 48),
    )
    content, gate = layer.expand(x).split(128, -1)
    assert_close(layer(x), layer.project(content * layer.activation(gate)), atol=1e-4, rtol=1e-4)
