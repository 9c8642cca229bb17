import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from harken import Window
from tests.reference import randomized

SIZES = {"dim": 8, "num_layers": 1, "num_heads": 2}


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (None, [1, 1, 5, 5, 8]),
        (Window.chunked(4), [1, 1, 5, 5, 8]),
        (Window.causal(), [0, 0, 3, 3, 7]),
        (Window.chunked(3), [0, 0, 3, 3, 7]),
    ],
    ids=str,
)
def test_each_frame_gets_its_group_or_the_one_that_has_just_ended(window, expected):
    layer = harken.Downsampled(nn.Identity(), factor=2, dim=1)
    x = torch.tensor([0.0, 2, 4, 6, 8])[None, :, None]
    assert_close(layer(x, window=window), (x + torch.tensor(expected)[:, None]) / 2)


def test_a_stream_waits_only_if_the_chunk_cuts_a_group():
    inner = harken.Downsampled(harken.ConformerEncoder(**SIZES), factor=2)
    layer = harken.Downsampled(inner, factor=2)
    windows = Window.chunked(8), Window.chunked(6), Window.causal()
    assert [harken.stream(layer, window=w).chunk for w in windows] == [8, 12, 4]


def test_a_blocks_own_window_counts_its_own_frames():
    block = randomized(harken.TransformerEncoder(**SIZES, window=Window.chunked(2, 1)))
    layer, x = harken.Downsampled(block, factor=3).eval(), torch.randn(1, 30, 8)
    expected = block(x.unflatten(1, (-1, 3)).mean(2)).repeat_interleave(3, 1)
    assert_close(layer(x), (x + expected) / 2)
    assert harken.stream(layer).chunk == 6


def test_it_saves_and_its_stream_exports(tmp_path):
    encoder = harken.TransformerEncoder(**SIZES, positions="alibi", norm=nn.RMSNorm)
    layer, x = randomized(harken.Downsampled(encoder)), torch.randn(2, 9, 8)
    harken.save(layer, tmp_path)
    assert_close(harken.load(tmp_path)(x, [9, 4]), layer(x, [9, 4]))
    harken.export(harken.stream(layer, window=Window.causal(6)), tmp_path / "step.onnx")


def test_a_block_that_changes_the_width_is_refused():
    with pytest.raises(ValueError, match="keep the width of 8, but gives 1"):
        harken.Downsampled(harken.Linear(8, 1))(torch.randn(1, 4, 8))


def test_it_compiles_into_one_graph_with_statistics_pooling():
    encoder = harken.Downsampled(harken.FeedForward(dim=8))
    model, x = harken.PooledEncoder(encoder=encoder, pooling="statistics"), torch.randn(2, 9, 8)
    compiled = torch.compile(model, backend="eager", dynamic=True, fullgraph=True)
    assert_close(compiled(x, torch.tensor([9, 4])), model(x, [9, 4]))
