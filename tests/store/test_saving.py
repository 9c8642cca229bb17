import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from tests import test_promises
from tests.reference import randomized

SIZES = {"dim": 64, "num_layers": 2, "num_heads": 2}
OWN = (test_promises.Translator, test_promises.Fusion)


def reloaded(model, folder):
    harken.save(model, folder)
    again = harken.load(folder)
    kinds = (
        {k: type(p) for k, p in m.named_modules(remove_duplicate=False)} for m in (again, model)
    )
    assert next(kinds) == next(kinds)
    assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    flags = ({k: p.requires_grad for k, p in m.named_parameters()} for m in (again, model))
    assert next(flags) == next(flags)
    return again


@pytest.mark.parametrize("case", test_promises.CASES, ids=lambda case: type(case.module).__name__)
def test_every_public_module_comes_back(case, tmp_path):
    if isinstance(case.module, OWN):
        reloaded(case.module.model, tmp_path)
        return
    item = case.inputs(30)
    call = {k: x[None] for k, x in (item if isinstance(item, dict) else {"x": item}).items()}
    assert_close(reloaded(case.module, tmp_path)(**call), case.module.eval()(**call))


def changed():
    model = harken.TransformerEncoder(**SIZES)
    model.window, model.norm = harken.Window.causal(2), None
    model.blocks[0].attention_norm.eps = 0.5
    model.blocks[0].attention.requires_grad_(False)
    model.blocks[1].feed_forward = harken.ConvolutionalFeedForward(dim=64)
    model.blocks.append(model.blocks[0])
    return model


def with_factories():
    return harken.ConformerEncoder(
        **SIZES,
        activation=partial(nn.LeakyReLU, 0.3),
        attention=lambda dim: harken.HyperMixing(dim=dim),
        convolution=partial(harken.ConformerConvolution, norm="batch", bias=False),
    )


def converted():
    layer = nn.TransformerEncoderLayer(64, 2, 80, activation="gelu", layer_norm_eps=0.1, bias=False)
    return harken.convert(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


@pytest.mark.parametrize("make", [changed, with_factories, converted])
@pytest.mark.parametrize("finish", [nn.Module.double, harken.freeze, harken.quantize])
def test_changed_converted_and_quantized_models_come_back(make, finish, tmp_path):
    model = finish(randomized(make()))
    x = torch.randn(2, 9, 64, dtype=next(model.parameters()).dtype)
    assert_close(reloaded(model, tmp_path)(x, [9, 4]), model(x, [9, 4]))


def test_compiled_blocks_and_plain_attributes(tmp_path):
    model = harken.TransformerEncoder(**SIZES)
    model.labels, model.blocks[0] = ["a", "b"], torch.compile(model.blocks[0], backend="eager")
    harken.save(model, tmp_path)
    again = harken.load(tmp_path)
    assert again.labels == ["a", "b"]
    harken.load(tmp_path, into=randomized(model))
    assert_close(list(again.parameters()), list(model.parameters()))


def test_a_users_model_is_filled_and_a_misfit_is_left_alone(tmp_path):
    saved, empty = randomized(test_promises.Translator()), test_promises.Translator()
    harken.save(saved, tmp_path)
    with pytest.raises(ValueError, match=r"Translator.*pass into="):
        harken.load(tmp_path)
    assert harken.load(tmp_path, into=empty) is empty
    assert_close(empty.state_dict(), saved.state_dict())
    other = test_promises.Translator()
    other.model.head = nn.Linear(8, 3)
    before = other.model.encoder.blocks[0].norm.weight.clone()
    with pytest.raises(ValueError, match=r"head\.(weight|bias) is"):
        harken.load(tmp_path, into=other)
    assert_close(other.model.encoder.blocks[0].norm.weight, before)


@pytest.mark.parametrize("failing", [0, 1])
def test_an_interrupted_save_leaves_the_old_model(tmp_path, monkeypatch, failing):
    old, calls = harken.FeedForward(dim=4), []
    harken.save(old, tmp_path)

    def interrupt(descriptor):
        calls.append(descriptor)
        if len(calls) > failing:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        harken.save(harken.FeedForward(dim=6), tmp_path)
    assert_close(harken.load(tmp_path).state_dict(), old.state_dict())


def test_saving_again_replaces_only_harkens_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    harken.save(harken.FeedForward(dim=4), tmp_path)
    model = randomized(harken.load(tmp_path))
    harken.save(torch.compile(model, backend="eager"), tmp_path)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]
    assert_close(harken.load(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("pattern", ["*.safetensors", "*.json"])
def test_a_truncated_file_is_named(tmp_path, pattern):
    harken.save(harken.FeedForward(dim=4), tmp_path)
    (file,) = tmp_path.glob(pattern)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{file.name} of .* damaged"):
        harken.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "format 3.*Upgrade"),
        ({"weights": "../other.safetensors"}, "does not write"),
        ({"model": {"module": {"class": "os.system"}}}, "not a class that harken builds"),
    ],
)
def test_a_foreign_description_is_refused(tmp_path, change, message):
    harken.save(harken.FeedForward(dim=4), tmp_path)
    index = tmp_path / "harken.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        harken.load(tmp_path)


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("format-*/*")), ids=lambda path: path.name
)
def test_models_of_every_format_give_what_they_gave(folder):
    case = json.loads((folder / "case.json").read_text())
    y, _ = harken.load(folder)(torch.linspace(0, 900, case["samples"]).sin()[None])
    assert_close(y[0], torch.tensor(case["logits"]), atol=case["tolerance"], rtol=0)


def test_plain_attributes_keep_their_types(tmp_path):
    model = harken.FeedForward(dim=4)
    model.labels = {0: "no", (1, 2): {"a": (3, [4]), "b": {5, "six"}}}
    harken.save(model, tmp_path)
    assert harken.load(tmp_path).labels == model.labels


def test_a_loaded_model_outlives_its_file(tmp_path):
    model, x = harken.FeedForward(dim=64), torch.randn(1, 3, 64)
    harken.save(model, tmp_path)
    loaded, (file,) = harken.load(tmp_path), tmp_path.glob("*.safetensors")
    file.write_bytes(bytes(file.stat().st_size))
    assert loaded(x).equal(model(x))


def test_a_model_whose_front_end_saw_the_future_keeps_its_numbers_through_later_saves(tmp_path):
    folder, x = Path(__file__).parent / "format-1/causal-encoder", torch.randn(1, 40)
    old = harken.load(folder)
    new = harken.CTCModel(frontend=old.frontend, encoder=old.encoder, vocab_size=3)
    new.head = old.head
    assert not torch.allclose(new(x)[0], old(x)[0], atol=1e-3)
    assert_close(reloaded(new, tmp_path)(x), new(x))
    assert_close(reloaded(old, tmp_path)(x), old(x))
    assert_close(harken.load(folder, into=new)(x), old(x))


def test_a_left_edge_that_had_no_effect_in_format_1_is_dropped(tmp_path):
    encoder, x = harken.RecurrentEncoder(hidden_dim=4), torch.randn(1, 9, 4)
    harken.save(harken.Stack([encoder], window=harken.Window.causal(2)), tmp_path)
    index = tmp_path / "harken.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 1}))
    assert_close(harken.load(tmp_path)(x), encoder(x))
