"""A folder holds one whole model, whatever happens to its savers or its files."""

import copy
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import harken

SIZES = {"dim": 8, "num_layers": 1, "num_heads": 2}


def filled(value):
    model = harken.FeedForward(dim=16)
    for weight in model.parameters():
        nn.init.constant_(weight, value)
    return model


def suffixes(folder):
    return sorted(file.suffix for file in folder.iterdir())


def test_loads_and_savers_at_once(tmp_path):
    harken.save(filled(0), tmp_path)

    def save(value):
        for _ in range(25):
            harken.save(filled(value), tmp_path)

    with ThreadPoolExecutor(2) as pool:
        savers = [pool.submit(save, value) for value in (0, 1)]
        while not all(saver.done() for saver in savers):
            weights = nn.utils.parameters_to_vector(harken.load(tmp_path).parameters())
            assert weights.unique().tolist() in ([0], [1])
    assert [saver.result() for saver in savers] == [None, None]
    assert suffixes(tmp_path) == [".json", ".safetensors"]


# Forks a saver for each call of fsync, replace and unlink, and kills it there.
KILLED_SAVES = """
import itertools, os, sys, harken

for fatal in itertools.count():
    model = harken.FeedForward(dim=4 + fatal)
    if not os.fork():
        calls = itertools.count()
        for name in ("fsync", "replace", "unlink"):
            def call(*args, function=getattr(os, name), **kwargs):
                return os._exit(9) if next(calls) == fatal else function(*args, **kwargs)
            setattr(os, name, call)
        harken.save(model, sys.argv[1])
        os._exit(0)
    status = os.wait()[1]
    harken.load(sys.argv[1])
    if not status:
        sys.exit(fatal < 4)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_killed_saves_leave_a_model_and_the_next_save_leaves_nothing_else(tmp_path):
    harken.save(filled(0), tmp_path)
    mine = tmp_path / "weights-0123456789ab.safetensors"
    mine.write_text("mine")
    for name in ("notes", "a1b2c3d4"):  # A user's folder, and one that harken 0.1 left.
        (tmp_path / f".saving-{name}").mkdir()
    subprocess.run([sys.executable, "-W", "ignore", "-c", KILLED_SAVES, tmp_path], check=True)
    mine.unlink()
    (tmp_path / ".saving-notes").rmdir()
    assert suffixes(tmp_path) == [".json", ".safetensors"]


def test_weights_with_a_zeroed_tail_are_refused(tmp_path):
    harken.save(filled(1), tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    for into in (None, filled(0)):
        with pytest.raises(ValueError, match=f"{file.name} .* damaged"):
            harken.load(tmp_path, into=into)


def test_untied_weights_do_not_fill_a_tied_model(tmp_path):
    untied = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    tied = copy.deepcopy(untied)
    tied[1].weight = tied[0].weight
    harken.save(untied, tmp_path)
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight are one weight"):
        harken.load(tmp_path, into=tied)
    untied.load_state_dict(tied.state_dict())
    harken.save(untied, tmp_path)
    assert_close(harken.load(tmp_path, into=tied).state_dict(), untied.state_dict())


@pytest.fixture(scope="module")
def edit(tmp_path_factory):
    """Loads a model after a change of some of the places in its index."""
    folder = tmp_path_factory.mktemp("edited")
    encoder = harken.ConformerEncoder(**SIZES, window=harken.Window.causal())
    encoder.blocks[0].norm.eps, encoder.blocks[0].attention_norm = 0.5, nn.RMSNorm(8)
    frontend = nn.Sequential(
        harken.LogMel(num_mels=8, fft_size=512, hop=160), harken.RecurrentEncoder(hidden_dim=8)
    )
    model = harken.CTCModel(frontend=frontend, encoder=encoder, vocab_size=4)
    model.extra = nn.LSTM(4, 4)
    harken.save(model, folder)
    original = (folder / "harken.json").read_text()

    def places(value):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        for key in keys:
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    def load(change):
        index = json.loads(original)
        change(list(places(index)))
        (folder / "harken.json").write_text(json.dumps(index))
        return harken.load(folder)

    return load


@pytest.mark.parametrize("name", ["num_layers", "fft_size", "num_mels"])
def test_huge_sizes_are_refused_by_their_limit(edit, name):
    def change(places):
        owner = next(owner for owner, key in places if key == name)
        owner[name] = 10**9

    with pytest.raises(ValueError, match=f"{name} must be at most"):
        edit(change)


def test_many_modest_sizes_are_refused_too(edit):
    def change(places):
        owner = next(owner for owner, key in places if key == "replaced")
        part = {"class": "torch.nn.LSTM", "arguments": {"input_size": 1, "hidden_size": 1}}
        part["arguments"]["num_layers"] = 10**9
        owner["replaced"]["extra"] = part

    with pytest.raises(ValueError, match="far larger than its"):
        edit(change)


WORDS = ["class", "arguments", "parts", "window", "mapping", "tuple", "set", "pairs", "tokenizer"]
WORDS += ["device", "dtype", "_modules", "forward", "", "encoder", "Stack", "torch.nn.Linear"]
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 3, 0.5, 1e300, 10**5, 10**9, 10**30, *WORDS]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(
    random=st.randoms(use_true_random=False),
    edits=st.lists(
        st.tuples(st.sampled_from(["set", "drop", "rename", "copy"]), VALUES),
        min_size=1,
        max_size=2,
    ),
)
def test_an_edited_index_loads_or_is_refused_clearly(edit, random, edits):
    def change(places):
        for (owner, key), (kind, value) in zip(
            random.sample(places, len(edits)), edits, strict=True
        ):
            if kind == "copy":
                other, name = random.choice(places)
                value = copy.deepcopy(other.get(name) if isinstance(other, dict) else other[name])
            if kind in ("drop", "rename") and isinstance(owner, dict):
                old = owner.pop(key, None)
                owner.update({random.choice(WORDS): old} if kind == "rename" else {})
            else:
                owner[key] = value

    try:
        model = edit(change)
    except (ValueError, FileNotFoundError) as error:
        message = str(error)
    else:
        message = "edited"
        assert not any(x.is_meta for x in model.state_dict().values())
    assert "edited" in message, "the error must name the folder"


def test_an_index_that_nests_without_end_is_refused(tmp_path):
    (tmp_path / "harken.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="damaged"):
        harken.load(tmp_path)


def test_a_failed_export_leaves_nothing_and_clears_what_a_killed_one_left(tmp_path, monkeypatch):
    (tmp_path / ".exporting-a.onnx").mkdir()
    monkeypatch.setattr(torch.export, "export", None)
    with pytest.raises(TypeError):
        harken.export(filled(0), tmp_path / "a.onnx")
    assert suffixes(tmp_path) == []
