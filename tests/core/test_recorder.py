import torch
from torch.testing import assert_close

import harken
from tests.reference import randomized


def encoder(**options):
    return randomized(harken.ConformerEncoder(dim=8, num_layers=2, num_heads=2, **options))


def test_recording_changes_no_result_and_ends_with_the_block():
    module, x = encoder(), torch.randn(3, 6, 8)
    with harken.record(module) as recording:
        y = module(x, [6, 0, 3])
    assert_close(y, module(x, [6, 0, 3]))
    module(x[:1])
    assert_close(recording.hidden["blocks.1"].padded(), y)
    assert_close(recording.hidden["input"].unbind()[2], x[2, :3])


def test_maps_sum_to_one_on_real_frames_and_are_zero_elsewhere():
    module = encoder().train()
    with harken.record(module) as recording:
        module(torch.randn(2, 6, 8), [6, 3])
    assert list(recording.attention) == ["blocks.0.attention", "blocks.1.attention"]
    weights = recording.attention["blocks.0.attention"][1]
    assert_close(weights[:, :3, :3].sum(-1), torch.ones(2, 3))
    assert weights.count_nonzero() == 2 * 3 * 3


def test_gradients_flow_to_and_from_what_is_recorded():
    module = encoder()
    with harken.record(module) as recording:
        y = module(torch.randn(2, 6, 8), [6, 3])
    weights, hidden = recording.attention["blocks.0.attention"], recording.hidden["blocks.0"]
    grads = torch.autograd.grad(y.sin().sum(), [weights, hidden.values], retain_graph=True)
    weights.square().sum().backward()
    assert all(g.abs().sum() > 0 for g in [*grads, module.blocks[0].attention.key.weight.grad])


def test_records_only_what_was_asked():
    module, other = encoder(), encoder()
    with harken.record(module, attention=False) as states, harken.record(module.blocks[1]) as maps:
        module(other(torch.randn(1, 4, 8)))
    assert (list(states.hidden), states.attention) == (["input", "blocks.0", "blocks.1"], {})
    assert (maps.hidden, list(maps.attention)) == ({}, ["attention"])


def test_a_dropped_layer_leaves_no_stale_map():
    module = encoder(layer_drop=1.0)
    with harken.record(module) as recording:
        module(torch.randn(1, 4, 8))
        module.train()(torch.randn(1, 4, 8))
    assert recording.attention == {}
