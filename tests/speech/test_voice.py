import importlib.util
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from harken.speech.audio import Block
from harken.speech.voice import probabilities, speech
from tests.speech.sounds import RATE, listener, silence
from tests.speech.test_recognizer import noise


def babble(seconds, rate=RATE):
    """Syllables of a wavering voice, whose formants glide from vowel to vowel."""
    times = torch.arange(round(seconds * rate)).double() / rate
    pitch = 120 + 25 * (5 * times).sin() + 6 * (23 * times).sin()
    phases, orders = (2 * torch.pi * pitch / rate).cumsum(0), torch.arange(1, 26)[:, None]
    formants = 550 + 220 * (17 * times).sin(), 1500 + 600 * (11 * times).cos(), 2600
    gains = sum(1 / (1 + ((orders * pitch - formant) / 90) ** 2) for formant in formants) / orders
    samples = (gains * (orders * phases).sin()).sum(0) * (0.6 - 0.4 * (26 * times).cos())
    return (0.1 * samples / samples.std()).float()


def test_probabilities_equal_those_of_sileros_own_runtime():
    folder = Path(importlib.util.find_spec("silero_vad").origin).parent
    session = onnxruntime.InferenceSession(folder / "data/silero_vad_16k_op15.onnx")
    samples = torch.cat([noise(0.512), babble(1.024), silence(0.512)])
    state, expected = torch.zeros(2, 1, 128).numpy(), []
    for window in torch.cat([torch.zeros(64), samples]).unfold(0, 576, 512):
        inputs = {"input": window[None].numpy(), "state": state, "sr": torch.tensor(RATE).numpy()}
        chance, state = session.run(None, inputs)
        expected.append(chance.item())
    assert_close(probabilities(samples), torch.tensor(expected), atol=1e-3, rtol=0)


SILENCES = {
    "zeros": lambda: silence(70),
    "offset": lambda: silence(3) + 0.2,
    "hum": lambda: 0.1 * (torch.arange(3 * RATE) * 2 * torch.pi * 50 / RATE).sin(),
    "hiss": lambda: noise(30),
    "brief hiss": lambda: noise(1),
    "hiss after zeros": lambda: torch.cat([silence(2), noise(4)]),
    "pink noise": lambda: noise(30, 0.5),
    "rumble": lambda: noise(30, 1),
}


@pytest.mark.parametrize("kind", SILENCES)
def test_silence_gives_no_text_even_from_a_model_that_invents(kind):
    model = listener()
    model.head.bias.data[1] = 900
    assert model.transcribe((SILENCES[kind](), RATE))[0].words == ()


@pytest.mark.parametrize("rate", [8000, RATE, 44_100])
@pytest.mark.parametrize("gain", [1, 1e-3])
def test_speech_is_found_at_any_level_with_a_margin(rate, gain):
    samples = torch.cat([silence(30, rate), gain * babble(3, rate), silence(9, rate)])
    blocks = [Block(n * rate, part) for n, part in enumerate(samples.split(rate))]
    found = list(speech(blocks, rate))
    first, stop = found[0].offset, found[-1].offset + len(found[-1].samples)
    assert 29.3 < first / rate < 30
    assert 33 < stop / rate < 33.8
    assert torch.cat([block.samples for block in found]).equal(samples[first:stop])
