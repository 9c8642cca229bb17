import pytest
import torch
from torchaudio.models import Conformer

import harken
from tests.comparing import assert_matches, frames
from tests.reference import randomized


@pytest.mark.parametrize("group_norm", [False, True])
@pytest.mark.parametrize("convolution_first", [False, True])
def test_conformer(group_norm, convolution_first):
    peer = Conformer(16, 4, 24, 2, 7, 0.1, group_norm, convolution_first)
    peer(torch.randn(2, 9, 16) + 1, torch.tensor([9, 9]))  # Moves BatchNorm's statistics.
    ours = harken.convert(randomized(peer))
    assert_matches(ours, lambda x: peer(x, torch.tensor([x.shape[1]]))[0], x=frames(20, 2, 9))
