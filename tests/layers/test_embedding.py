import pytest
import torch
from torch.testing import assert_close

import harken


@pytest.mark.parametrize(("scale", "factor"), [(None, 4), (1, 1)])
def test_real_tokens_are_looked_up_and_scaled(scale, factor):
    layer = harken.Embedding(vocab_size=5, dim=16, scale=scale)
    rows = layer.table.weight.detach().clone()
    y = layer(torch.tensor([[3, 0], [4, -100]], dtype=torch.int16), [2, 1])
    assert_close(y.flatten(0, 1), factor * torch.stack([rows[3], rows[0], rows[4], 0 * rows[0]]))
    assert_close(layer.table.weight, rows)


def test_new_vectors_have_unit_variance():
    y = harken.Embedding(vocab_size=200, dim=64)(torch.arange(200)[None])
    assert y.var().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[1.0]], "one integer per token"),
        ([[True]], "one integer per token"),
        ([[[1]]], "one integer per token"),
        ([[1, 5]], "from 0 to vocab_size - 1 = 4, got 1 to 5"),
        ([[1, -1]], "pass the lengths"),
    ],
)
def test_bad_tokens_are_named(tokens, message):
    with pytest.raises((TypeError, ValueError), match=message):
        harken.Embedding(vocab_size=5, dim=4)(torch.tensor(tokens))
