import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken


def test_matrices_get_glorots_deviation_and_their_biases_zero():
    model = nn.ModuleList([nn.Linear(100, 300), nn.GRU(100, 100)])
    for weight in harken.init_xavier(model, gain=0.5).parameters():
        expected = 0.5 * (2 / 400) ** 0.5 if weight.dim() == 2 else 0
        assert weight.square().mean().sqrt().item() == pytest.approx(expected, rel=0.02)


def test_norms_and_frozen_vectors_stay():
    frozen = harken.Embedding(vectors=torch.randn(5, 4))
    model = nn.ModuleList([frozen, nn.LayerNorm(4), nn.LayerNorm((3, 4)), harken.ScaleNorm(4)])
    before = [weight.clone() for weight in model.parameters()]
    assert_close(list(harken.init_xavier(model).parameters()), before)
