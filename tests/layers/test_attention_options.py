import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from harken import Window
from tests import reference
from tests.layers.test_attention import assert_float32_gives, attention, frames


def plain(layer, x, keys, values, visible=None, scale=0.5):
    """The output and each head's weights, with the extra keys last."""
    q, k, v = (
        project(rows).unflatten(1, (2, -1))
        for project, rows in ((layer.query, x), (layer.key, keys), (layer.value, values))
    )
    if layer.learned_key is not None:
        k, v = torch.cat([k, layer.learned_key]), torch.cat([v, layer.learned_value])
    if layer.zero_key:
        k, v = (torch.cat([t, t.new_zeros(1, *t.shape[1:])]) for t in (k, v))
    weights = (torch.einsum("ihd,jhd->hij", q, k) * scale).exp()
    if visible is not None:
        weights = weights * nn.functional.pad(visible, (0, len(k) - len(keys)), value=True)
    weights = weights / weights.sum(2, keepdim=True)
    return layer.output(torch.einsum("hij,jhd->ihd", weights, v).flatten(1)), weights


@pytest.mark.parametrize(("learned", "zero"), [(True, False), (False, True), (True, True)])
def test_every_query_sees_the_extra_keys_whose_weights_come_last(learned, zero):
    layer, items = attention(learned_key=learned, zero_key=zero), frames(5, 2)
    mask = torch.rand(5, 5) > 0.5
    call = {"x": harken.pack(items), "mask": mask, "window": Window.causal()}
    with harken.record(layer) as recording:
        layer(**call)
    for x, y, maps in zip(items, layer(**call).unbind(), recording.attention[""], strict=True):
        n = len(x)
        expected, weights = plain(layer, x, x, x, mask.tril()[:n, :n])
        assert_close(y, expected)
        assert_close(torch.cat([maps[:, :n, :n], maps[:, :n, 5:]], 2), weights)


@pytest.mark.parametrize("packed", [False, True])
def test_keys_and_values_have_their_own_inputs_and_widths(route, packed):
    sizes = {"memory_dim": 5, "memory_values_dim": 3, "head_dim": 6, "value_head_dim": 7}
    layer = attention(**sizes, scale=0.3)
    items, keys, values = frames(3, 4), frames(6, 2, dim=5), frames(6, 2, dim=3)
    k, v = harken.pack(keys), harken.pack(values)
    memory = {"memory": k, "memory_values": v}
    if not packed:
        memory = {"memory": k.padded(7), "memory_values": v.padded(7), "memory_lengths": [6, 2]}
    y = layer(harken.pack(items), **memory)
    triples = zip(items, keys, values, strict=True)
    expected = [plain(layer, *triple, scale=0.3)[0] for triple in triples]
    assert_close(y.unbind(), expected)
    assert_float32_gives(expected, layer, items, keys, values)


def test_only_the_named_projections_have_biases():
    names = [name for name, _ in attention(bias=("value",)).named_parameters() if "bias" in name]
    assert names == ["value.bias"]


@pytest.mark.parametrize("signed", [True, False])
def test_a_users_table_is_read_at_the_querys_time_less_the_keys(route, signed, monkeypatch):
    rows = torch.randn(21, 8, dtype=torch.float64, requires_grad=True)
    scheme = harken.RelativePositions(
        dim=8, num_heads=2, signed=signed, table=lambda distances: rows[distances + 10]
    )
    layer, items = attention(scheme), frames(6, 3)
    y = layer(harken.pack(items)).values
    monkeypatch.setattr(reference, "sinusoid", lambda d, _: rows[10 + (d if signed else abs(d))])
    expected = torch.cat([reference.attention(layer, "relative", x)[0] for x in items])
    assert_close(y, expected)
    assert_float32_gives(expected.split([6, 3]), layer, items)
    assert_close(*(torch.autograd.grad(t.square().sum(), rows) for t in (y, expected)))


def with_table(table):
    layer = attention(harken.RelativePositions(dim=8, num_heads=2, table=table))
    return layer(harken.pack(frames(3)))


def with_values(*shape):
    x = torch.ones(2, 3, 8).double()
    return attention()(x, memory=x, memory_values=torch.ones(shape).double())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: with_table(torch.ones(9, 8)), "table must be a function"),
        (lambda: with_table(lambda d: torch.ones(len(d), 4)), r"table must give \[distances, 8"),
        (lambda: with_values(2, 4, 8), "memory_values must have the items and frames"),
        (lambda: with_values(2, 3, 5), "values of 8"),
        (lambda: attention(bias=("values",)), "each name in bias"),
        (lambda: harken.sinusoids(5, 8), r"times must be a Tensor, such as torch.arange"),
        (lambda: harken.rotate(torch.ones(2, 3), torch.ones(2, 3)), "even number of channels"),
        (lambda: harken.rotate(torch.ones(2, 4), torch.ones(2, 2)), "got 4 and 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
