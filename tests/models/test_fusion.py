import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from tests.reference import randomized

LENGTHS = {"audio": [20, 0, 11], "text": [2, 6, 0]}


def build(**options):
    text = harken.PooledEncoder(
        frontend=harken.Embedding(vocab_size=9, dim=8),
        encoder=harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2),
        pooling="max",
    )
    encoders = {"audio": harken.RecurrentEncoder(input_dim=3, hidden_dim=4), "text": text}
    return randomized(harken.LateFusion(**{"encoders": encoders, "num_classes": 5} | options))


@pytest.fixture
def inputs():
    return {"text": torch.randint(9, (3, 6)), "audio": torch.randn(3, 20, 3)}


def test_each_modality_has_its_own_lengths_and_a_missing_one_is_zeros(inputs):
    model = build()
    lstm, text = model.encoders["audio"].encoder.layers[0], model.encoders["text"]
    for item, logits in enumerate(model(inputs, LENGTHS)):
        x, tokens = (inputs[name][item, : LENGTHS[name][item]] for name in LENGTHS)
        heard = lstm(x)[0].mean(0) if len(x) else torch.zeros(4)
        read = text.encoder(text.frontend(tokens[None]))[0] if len(tokens) else torch.zeros(1, 8)
        assert_close(logits, model.head(torch.cat([heard, read.amax(0)])))


@pytest.mark.parametrize("name", LENGTHS)
def test_missing_for_a_batch_equals_missing_for_each_item(inputs, name):
    model = build()
    expected = model(inputs, LENGTHS | {name: [0, 0, 0]})
    assert_close(model(inputs | {name: None}, LENGTHS), expected)
    del inputs[name]
    logits = model(inputs, LENGTHS)
    assert_close(logits, expected)
    logits.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert not any(weight.grad.any() for weight in model.encoders[name].parameters())


def test_modality_dropout_spares_items_with_one_modality(inputs):
    dropout = harken.ModalityDropout(p=1.0, weights={"text": 0, "audio": 1})
    model = build(modality_dropout=dropout)
    expected = model(inputs, LENGTHS | {"audio": [0, 0, 11]})
    dropout.train()
    assert_close(model(inputs, LENGTHS), expected)


def test_one_encoder_picks_its_modality(inputs):
    encoder = harken.RecurrentEncoder(input_dim=3, hidden_dim=4)
    model = build(encoders={"audio": encoder})
    expected = harken.Classifier(encoder=encoder, head=model.head).eval()
    assert_close(model(inputs, LENGTHS), expected(inputs["audio"], LENGTHS["audio"]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: (x["audio"],), "inputs must"),
        (lambda x: (x, torch.tensor([3, 2, 1])), "lengths must"),
        (lambda x: ({"audio": None, "text": None},), "at least one"),
        (lambda x: ({"audio": x["audio"], "txet": x["text"]},), "txet"),
        (lambda x: (x, {"txet": [1, 1, 1]}), "txet"),
        (lambda x: (x, {"text": [7, 1, 1]}), r"lengths\['text'\]"),
        (lambda x: (x | {"text": x["text"][:2]},), "every item"),
        (lambda x: (x | {"audio": x["audio"][..., :2]},), r"inputs\['audio'\]"),
    ],
)
def test_bad_calls_are_named(inputs, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()(*call(inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoders": {}}, "map names to encoders"),
        ({"encoders": {"a.b": harken.TwoLayer(dim=4)}}, "Rename"),
        ({"encoders": {"a": nn.LSTM(3, 4)}}, r"encoders\['a'\]"),
        ({"encoders": {"a": harken.Pooling()}}, r"encoders\['a'\].*PooledEncoder"),
        ({"modality_dropout": 0.2}, "ModalityDropout"),
        ({"modality_dropout": harken.ModalityDropout(weights={"audio": 1})}, "must name"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(**options)
