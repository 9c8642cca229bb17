import pytest
import torch
from torch.testing import assert_close

import harken
from tests import reference
from tests.comparing import gradients

MODES = {
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "sum": lambda x: x.sum(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
    "ends": lambda x: torch.cat([x[-1, :2], x[0, 2:]]),
    "summed_ends": lambda x: x[-1, :2] + x[0, 2:],
}


@pytest.mark.parametrize("mode", MODES)
def test_only_real_frames_count_and_empty_items_give_zeros(mode):
    lengths = [3, 0, 9, 1, 0]
    x = -torch.rand(5, 9, 4)
    x[torch.arange(9) >= torch.tensor(lengths)[:, None]] = torch.nan
    items = zip(x.requires_grad_(), lengths, strict=True)
    expected = torch.stack([MODES[mode](x[:n] if n else torch.zeros(1, 4)) for x, n in items])
    y = harken.Pooling(mode=mode)(x, lengths)
    assert_close(y, expected)
    assert_close(gradients([y], [x]), gradients([expected], [x]))


def test_the_mean_of_a_long_item_does_not_overflow_half_precision():
    assert harken.Pooling()(torch.full((1, 6000, 1), 100.0).half()).item() == 100


def test_attentive_pooling_is_self_attention_then_the_mean():
    attention = reference.randomized(harken.MultiHeadAttention(dim=4, num_heads=2)).double()
    x = torch.randn(2, 6, 4).double()
    y = harken.Pooling(attention=attention)(x, [6, 3])
    assert_close(y[1], reference.attention(attention, None, x[1, :3])[0].mean(0))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="'mean'"):
        harken.Pooling(mode="average")
    with pytest.raises(ValueError, match="even number of features, got 3"):
        harken.Pooling(mode="ends")(torch.zeros(1, 2, 3))
    with pytest.raises(ValueError, match="embed tokens first"):
        harken.Pooling()(torch.zeros(1, 2, dtype=torch.long))


def test_statistics_are_the_mean_and_the_deviation():
    items = [100 + torch.randn(n, 3) for n in (7, 1)]
    expected = [torch.cat([x.mean(0), x.std(0, correction=0)]) for x in items]
    y = harken.Pooling(mode="statistics")(harken.pack(items))
    torch.testing.assert_close(y, torch.stack(expected), atol=1e-4, rtol=0)
