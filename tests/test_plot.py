import io

import pytest
import torch

import harken


def test_maps_are_drawn_by_layer_and_head_without_padding():
    encoder = harken.TransformerEncoder(dim=6, num_layers=2, num_heads=3)
    with harken.record(encoder) as recording:
        encoder(torch.randn(2, 9, 6), [9, 4])
    images = [axes.images[0].get_array() for axes in harken.plot.attention(recording, item=1).axes]
    assert [image.shape for image in images] == [(4, 4)] * 6
    assert (
        images[5] == recording.attention["blocks.1.attention"][1, 2, :4, :4].detach().numpy()
    ).all()


def test_labels_stay_text():
    labels = [r"$\broken{$", "_a"]
    figure = harken.plot.alignment(torch.eye(3)[:2], queries=labels, title=labels[0])
    figure.savefig(io.BytesIO())
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == labels
    with pytest.raises(ValueError, match="keys must hold 3 labels"):
        harken.plot.alignment(torch.eye(3), keys=labels)


def test_a_window_is_drawn_as_its_mask():
    image = harken.plot.window(harken.Window.causal(1), 3).axes[0].images[0].get_array()
    assert image.tolist() == [[1, 0, 0], [1, 1, 0], [0, 1, 1]]
