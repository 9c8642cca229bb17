import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from harken import ops
from harken.ops import recurrent
from tests.comparing import gradients


def padded(x, layer, state):
    return recurrent._recur_padded(x, list(layer.parameters()), state)


def packed(x, layer, state):
    return recurrent._recur_packed(x, list(layer.parameters()), state, layer.mode)


def alone(layer, x, state):
    if not len(x):
        return x.new_zeros(0, state.shape[1] * state.shape[2]), state
    y, final = layer(x, state.unbind() if len(state) == 2 else state[0])
    return y, torch.stack(final) if len(state) == 2 else final[None]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("lengths", [[3, 9, 0, 5], [8, 8], [37], [1]], ids=str)
@pytest.mark.parametrize(
    ("route", "resumed"),
    [(ops.recur, False), (ops.recur, True), (padded, False), (packed, True)],
)
def test_each_route_treats_each_item_as_if_alone(route, resumed, lengths, bidirectional, kind):
    layer = kind(3, 4, batch_first=True, bidirectional=bidirectional)
    xs = [torch.randn(n, 3, requires_grad=True) for n in lengths]
    shape = 1 + (kind is nn.LSTM), 1 + bidirectional, len(xs), 4
    state = torch.randn(shape, requires_grad=True) if resumed else torch.zeros(shape)
    y, final = route(harken.pack(xs), layer, state if resumed or route is padded else None)
    ys, finals = zip(*(alone(layer, x, state[:, :, i]) for i, x in enumerate(xs)), strict=True)
    actual, expected = [y.values, final], [torch.cat(ys), torch.stack(finals, dim=2)]
    assert_close(actual, expected)
    sources = [*xs, *layer.parameters(), *[state] * resumed]
    assert_close(gradients(actual, sources), gradients(expected, sources), atol=2e-5, rtol=1e-4)
    with torch.no_grad():
        assert_close(route(harken.pack(xs), layer, state)[0].values, expected[0])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("batch", [0, 2])
def test_a_batch_without_frames_keeps_its_state(kind, batch):
    state = torch.randn(1 + (kind is nn.LSTM), 2, batch, 4)
    layer = kind(3, 4, batch_first=True, bidirectional=True)
    y, final = ops.recur(harken.pack(torch.zeros(batch, 0, 3)), layer, state)
    assert y.values.shape == (0, 8)
    assert_close(final, state)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_second_derivatives_equal_those_in_float64(cell):
    encoder = harken.RecurrentEncoder(hidden_dim=3, cell=cell, bidirectional=True)
    x = torch.randn(2, 4, 3)

    def product(x):
        return torch.autograd.functional.hvp(lambda x: encoder(x, [4, 2]).sin().sum(), x, x)[1]

    actual = product(x)
    encoder.double()
    assert_close(actual, product(x.double()).float())
