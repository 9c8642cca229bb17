import pytest
import torch
from torch.testing import assert_close

import harken

WEIGHTS = {"a": 3, "b": 1, "c": 0}


def ones(batch=20_000):
    return {name: torch.ones(batch, 4) for name in WEIGHTS}


def test_noise_has_its_mean_and_deviation_in_training_only():
    layer, x = harken.GaussianNoise(std=2.0, mean=1.0), torch.zeros(50_000)
    assert_close(torch.std_mean(layer(x)), torch.tensor([2.0, 1.0]).unbind(), atol=0.03, rtol=0)
    assert not x.any()
    assert not layer.eval()(x).any()


@pytest.mark.parametrize("mode", ["hard", "soft"])
def test_modalities_are_dropped_by_weight_and_keep_their_means(mode):
    x = ones()
    y = torch.stack(list(harken.ModalityDropout(p=0.4, mode=mode, weights=WEIGHTS)(x).values()))
    lost = y == 0
    assert lost.float().mean((1, 2)).tolist() == pytest.approx([0.3, 0.1, 0], abs=0.01)
    assert y.mean((1, 2)).tolist() == pytest.approx([1, 1, 1], abs=0.02)
    assert lost.any(2).sum(0).max() == 1
    assert torch.equal(lost.any(2), lost.all(2)) == (mode == "hard")
    assert_close(x, ones())


def test_modality_dropout_follows_the_seed_and_rests_in_eval():
    layer, draws = harken.ModalityDropout(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(layer(ones(50))["a"].tolist())
    assert draws[0] == draws[1] != draws[2]
    assert_close(layer.eval()(ones(50)), ones(50))


def test_an_item_never_loses_its_only_modality():
    present = torch.tensor([True, False, False]).expand(50, 3)
    assert_close(harken.ModalityDropout(p=1.0)(ones(50), present), ones(50))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: harken.GaussianNoise(std=-1), "std"),
        (lambda: harken.ModalityDropout(weights={"a": 0}), "not all zero"),
        (lambda: harken.ModalityDropout(weights=[1, 2]), "weights"),
        (lambda: harken.ModalityDropout(weights={"a": 1})(ones(1)), "must name the modalities"),
        (lambda: harken.ModalityDropout()([torch.ones(2, 3)]), "features must"),
        (lambda: harken.ModalityDropout()({}), "features must"),
        (
            lambda: harken.ModalityDropout()({"a": harken.pack(torch.ones(2, 3, 4))}),
            "features must",
        ),
        (lambda: harken.ModalityDropout()(ones(2) | {"a": torch.ones(3)}), "same items"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
