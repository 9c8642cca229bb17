"""The meta device holds no data, so whatever would wait for a GPU's data fails on it."""

import pytest
import torch

import harken

SIZES = {"dim": 16, "num_layers": 2, "num_heads": 2}


@pytest.mark.parametrize(
    "encoder",
    [
        *(harken.ConformerEncoder(**SIZES, positions=p) for p in ("relative", "rotary", "learned")),
        harken.ConformerEncoder(**SIZES, window=harken.Window.chunked(4, 1), layer_drop=0.3),
        harken.BranchformerEncoder(**SIZES),
        harken.TransformerEncoder(**SIZES, attention=harken.HyperMixing),
        harken.Stack([harken.NystromAttention(dim=16, num_heads=2, num_landmarks=4)]),
        harken.RecurrentEncoder(hidden_dim=8, input_dim=16, bidirectional=True),
    ],
)
def test_a_training_step_reads_nothing_back_from_the_device(encoder):
    model = harken.SequenceToSequence(
        source=torch.nn.Sequential(
            harken.LogMel(),
            harken.SpecAugment(),
            harken.ConvolutionalSubsampling(input_dim=80, dim=16),
        ),
        encoder=encoder,
        decoder=harken.TransformerDecoder(**SIZES),
        vocab_size=9,
    ).to("meta")
    x, targets = torch.empty(3, 9000, device="meta"), torch.empty(3, 5, device="meta").long()
    model(x, [9000, 0, 4000], targets=targets, target_lengths=[5, 1, 3]).sum().backward()
    assert model.source[2].project.weight.grad is not None
