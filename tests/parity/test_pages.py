"""The manual's pages that need a peer, or a checkpoint that a peer has saved."""

from pathlib import Path

import pytest
import torch

import harken
from harken.speech import voice
from harken.speech.segments import frame_energies
from tests import test_docs
from tests.parity import test_checkpoints, test_recipes, test_transducers
from tests.speech.sounds import write


@pytest.fixture(autouse=True)
def _recordings(tmp_path, monkeypatch):
    """Noise, which here passes for speech."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(voice, "probabilities", lambda x: torch.ones_like(frame_energies(x, 512)))
    for name in ("a.flac", "b.flac", "b.mp3", "talk.mp3"):
        codec = "flac" if name.endswith("flac") else "libmp3lame"
        write(name, *test_checkpoints.sounds(24_000), codec=codec)


def test_slp():
    test_docs.run("slp.md")


def test_speechbrain():
    model = test_recipes.attention_model()
    *layers, wrapper = model.mods.encoder.values()
    hparams = dict(zip(("compute_features", "normalize", "CNN"), layers, strict=True))
    hparams |= {"Transformer": wrapper.transformer, "test_search": model.mods.decoder}
    test_docs.run("speechbrain.md", hparams=hparams | {"tokenizer": model.tokenizer})


def test_transcription():
    """Folders with the names of the published models hold tiny random ones."""
    parakeet, whisper = Path("nvidia/parakeet-tdt-0.6b-v3"), Path("openai/whisper-tiny")
    for folder in (parakeet, whisper):
        folder.mkdir(parents=True)
    test_transducers.publish("tdt", parakeet)
    test_checkpoints.publish("whisper", whisper)
    Path("talk.txt").write_text(harken.load(parakeet).transcribe("talk.mp3")[0].text)
    test_docs.run("transcription.md")
