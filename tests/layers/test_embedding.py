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
        harken.Embedding(vocab_size=5, dim=4).cpu()(torch.tensor(tokens, device="cpu"))


@pytest.mark.parametrize("trainable", [None, True])
def test_pretrained_vectors_are_copied_unscaled_and_frozen_by_default(trainable):
    vectors = torch.arange(6.0).view(3, 2).numpy(force=True)
    layer = harken.Embedding(vectors=vectors, trainable=trainable)
    assert layer(torch.tensor([[2, 0]])).tolist() == [[[4, 5], [0, 1]]]
    layer.table.weight.detach().zero_()
    assert vectors.sum() == 15
    rebuilt = harken.Embedding(**layer.arguments)
    assert layer.table.weight.requires_grad == rebuilt.table.weight.requires_grad == bool(trainable)


def test_noise_and_dropout_come_before_the_scale_in_training_only():
    layer = harken.Embedding(vectors=torch.ones(1, 100), scale=3.0, noise=0.1, dropout=0.5)
    tokens = torch.zeros(1, 400, dtype=torch.long)
    y = layer(tokens)
    assert (y == 0).float().mean().item() == pytest.approx(0.5, abs=0.02)
    assert [s.item() for s in torch.std_mean(y[y != 0])] == pytest.approx([0.6, 6], abs=0.02)
    assert (layer.eval()(tokens) == 3).all()
