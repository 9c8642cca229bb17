import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from harken import Context, Window
from harken.core.history import History
from tests.reference import randomized


class Difference(harken.SequenceModule):
    """A user's block that mixes frames: each frame less the one before, scaled."""

    def __init__(self, *, dim):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(dim))

    def compute(self, x, context):
        frames = context.with_history(self, x, 1)
        earlier = frames.values.roll(1, 0) * (frames.layout.positions > 0)[:, None]
        return context.without_history((frames - earlier) * self.gain, x.layout)


def step(module, pieces, states, window):
    history = History(module, states)
    y = module(history.admit(harken.pack(pieces)), window=window, context=Context(history=history))
    return y.values.split(y.lengths.tolist()), history.states


def assert_streams(module, window, cuts, dim=8):
    items = [torch.randn(sum(sizes), dim) for sizes in cuts]
    states, outputs = [None] * len(items), []
    for pieces in zip(*(x.split(sizes) for x, sizes in zip(items, cuts, strict=True)), strict=True):
        y, states = step(module, pieces, states, window)
        outputs.append(y)
    offline = module(harken.pack(items), window=window).unbind()
    for parts, expected in zip(zip(*outputs, strict=True), offline, strict=True):
        assert_close(torch.cat(parts), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("positions", ["relative", "rotary", "sinusoidal", "learned"])
@pytest.mark.parametrize("window", [Window.causal(), Window.causal(3), Window.chunked(4, 1)])
def test_a_conformer_with_a_users_block_streams(positions, window):
    module = harken.ConformerEncoder(
        dim=8,
        num_layers=2,
        num_heads=2,
        positions=positions,
        convolution=lambda dim: harken.Stack(
            [Difference(dim=dim), harken.ConformerConvolution(dim=dim, kernel_size=11)]
        ),
    )
    assert_streams(randomized(module), window, [[4, 8, 0, 4, 3], [12, 0, 4, 4, 8]])


def test_subsampling_streams():
    module = randomized(harken.ConvolutionalSubsampling(input_dim=8, dim=4))
    assert_streams(module, None, [[4, 8, 0, 5], [0, 4, 4, 2]])


def test_a_shared_layer_keeps_a_history_per_use():
    assert_streams(harken.Stack([Difference(dim=8)] * 2), None, [[2, 1, 3]])


def test_a_step_can_be_repeated():
    module = Difference(dim=8)
    _, states = step(module, [torch.randn(3, 8)], [None], None)
    x = [torch.randn(2, 8)]
    assert_close(step(module, x, states, None), step(module, x, states, None))


@pytest.mark.parametrize("method", ["padded", "unbind"])
def test_a_block_that_mixes_frames_by_itself_cannot_be_silently_wrong(method):
    class Careless(harken.SequenceModule):
        def compute(self, x, context):
            return getattr(x, method)()

    with pytest.raises(harken.Unsupported, match=f"{method}.. cannot stream"):
        step(Careless(), [torch.randn(3, 8)], [None], None)


@pytest.mark.parametrize("window", [None, Window(left=4, right=2)])
def test_looking_ahead_is_refused(window):
    layers = harken.MultiHeadAttention(dim=8, num_heads=2), harken.ConformerConvolution(dim=8)
    for layer in layers:
        with pytest.raises(ValueError, match=r"cannot stream.*Window\.causal"):
            step(layer, [torch.randn(3, 8)], [None], window)
