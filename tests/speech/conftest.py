import pytest

from harken.speech import voice
from harken.speech.segments import frame_energies


@pytest.fixture(autouse=True)
def _tones_are_speech(request, monkeypatch):
    """The scripted words are tones, which the real detector rightly passes over."""
    if request.module.__name__.endswith("test_voice"):
        return
    monkeypatch.setattr(voice, "probabilities", lambda x: (frame_energies(x, 512) > 1e-4).float())
