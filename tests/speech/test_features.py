import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from tests.reference import randomized

WINDOW = harken.Window.chunked(2, 3)


def model():
    subsampling = harken.ConvolutionalSubsampling(input_dim=20, dim=8)
    return randomized(
        harken.CTCModel(
            frontend=nn.Sequential(harken.LogMel(num_mels=20), harken.SpecAugment(), subsampling),
            encoder=harken.ConformerEncoder(dim=8, num_layers=2, num_heads=2),
            vocab_size=4,
        )
    )


@pytest.mark.parametrize("center", [False, True])
def test_frames_are_those_of_a_short_time_fourier_transform(center):
    layer, items = harken.LogMel(center=center), [torch.randn(n) for n in (4000, 1, 0, 399, 1920)]
    for x, y in zip(items, layer(harken.pack(items)).unbind(), strict=True):
        assert len(y) == (len(x) // 160 if center else math.ceil(len(x) / 160))
        padded = nn.functional.pad(x.double(), (256 if center else 296, 1000))
        window = torch.hann_window(400, dtype=torch.float64)
        spectra = torch.stft(padded, 512, 160, 400, window, center=False, return_complex=True)
        power = layer._filters.double() @ spectra.abs().square()
        assert_close(y, (power + 1e-6).log().T[: len(y)].float(), atol=1e-4, rtol=0)


def test_a_tone_lands_in_its_band():
    """On Slaney's scale 1 kHz is 15 mels and 8 kHz is 45.25, so of 80 bands the 27th has it."""
    tone = torch.sin(torch.arange(4000) * (2 * math.pi * 1000 / 16_000))
    assert harken.LogMel()(tone[None])[0][0, 10].argmax() == 26


def test_integer_samples_are_refused():
    with pytest.raises(TypeError, match="32768"):
        harken.LogMel()(torch.zeros(1, 400, dtype=torch.int16))


def test_samples_stream_to_the_offline_logits_and_text():
    ctc, x = model(), torch.randn(9000) * torch.rand(90).repeat_interleave(100) ** 4
    pieces = x.split([1, 0, 399, 1920, 5000, 1680])
    live = harken.stream(ctc, window=WINDOW)
    y = torch.cat([*(live.push(piece[None]) for piece in pieces), live.flush()], dim=1)
    assert_close(y, ctc(x[None], window=WINDOW)[0], atol=1e-4, rtol=0)
    assert live.chunk == 160 * 4 * 2


def test_captions_merge_repeats_across_pushes_but_not_across_recordings():
    captions = harken.Captions(harken.Stack([]), ["", "▁a", "b"])
    frames = torch.eye(3)[[1, 1, 2, 2, 0, 2]]
    assert [captions.push(part) for part in frames.split([1, 2, 0, 3])] == [" a", "b", "", "b"]
    assert captions.flush() + captions.push(frames[-1:]) == "b"


def test_time_warping_keeps_the_order_and_the_ends_of_each_item():
    layer, lengths = harken.SpecAugment(bands=0, spans=0, warp=5), [0, 1, 2, 9, *[80] * 50]
    times = [torch.arange(float(n))[:, None] for n in lengths]
    moves = [y - x for x, y in zip(times, layer(harken.pack(times)), strict=True)]
    assert all((move.diff(dim=0) > -1).all() for move in moves)
    assert all(move[[0, -1]].abs().max() < 1e-4 for move in moves[1:])
    assert 4 < torch.cat(moves).abs().max() <= 5.001


def test_specaugment_stays_within_each_item_and_its_limits():
    layer = harken.SpecAugment(bands=1, band_width=5, spans=1, span_width=30, span_share=0.2)
    ramps = [torch.arange(n * 16.0).view(n, 16) for n in [10, 500] * 200]
    # No cell equals its item's mean before.
    filled = [
        (y - x.mean()).abs() < 0.1 for x, y in zip(ramps, layer(harken.pack(ramps)), strict=True)
    ]
    spans = [{int(x.all(1).sum()) for x in filled[first::2]} for first in (0, 1)]
    assert spans[0] == {0, 1, 2}
    assert max(spans[1]) == 30
    assert {int(x.all(0).sum()) for x in filled} == set(range(6))
    assert layer.eval()(torch.ones(1, 50, 16)).all()
