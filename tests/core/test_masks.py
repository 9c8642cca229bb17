import pytest
import torch
from torch.testing import assert_close

import harken
from harken import masks
from tests import reference


def test_from_lengths_hides_the_keys_past_each_length():
    assert masks.from_lengths([2, 0], 3).tolist() == [[[True, True, False]], [[False] * 3]]
    assert masks.from_lengths([]).shape == (0, 1, 0)


@pytest.mark.parametrize("padding", [0.0, -1.0, torch.nan])
def test_a_frame_is_padding_only_if_all_its_features_are(padding):
    x = torch.tensor([[[padding, 2.0], [padding, padding], [3.0, 4.0]]])
    assert masks.from_padding_token(x, padding).tolist() == [[[True, False, True]]]


def test_intersection_hides_what_any_mask_hides():
    shared, per_item, per_head = (torch.rand(*axes, 3, 3) > 0.3 for axes in ((), (2,), (2, 2)))
    both = masks.intersection(shared, None, per_item, per_head)
    for item in range(2):
        assert_close(both[item], shared & per_item[item] & per_head[item])
    assert masks.intersection(None) is None


def test_masks_say_what_lengths_and_a_causal_window_say():
    encoder = reference.randomized(harken.TransformerEncoder(dim=8, num_layers=2, num_heads=2))
    x = torch.randn(2, 5, 8)
    ahead = encoder(x, mask=masks.intersection(masks.look_ahead(5), masks.from_lengths([5, 3])))
    assert_close(ahead[1, :3], encoder(x, [5, 3], window=harken.Window.causal())[1, :3])
    assert_close(encoder(x, mask=masks.from_lengths([5, 3]))[1, :3], encoder(x, [5, 3])[1, :3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: masks.from_lengths([0.5, 1.0]), "lengths must count frames"),
        (lambda: masks.from_lengths([4], 3), r"lengths\[0\] is 4"),
        (lambda: masks.from_lengths([-1]), r"lengths\[0\] is -1"),
        (lambda: masks.from_padding_token([[1, 0]], 0), "x must be a Tensor"),
        (lambda: masks.from_padding_token(torch.ones(3), 0), r"x must be \[batch, time"),
        (lambda: masks.look_ahead(-1), "length must be at least 0"),
        (lambda: masks.intersection(torch.ones(2, 2)), "must be a boolean tensor"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
