import pytest
import torch
from torch.testing import assert_close

from harken import ops


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_drops_its_share_and_scales_the_rest(p):
    y = ops.dropout(torch.ones(1000, 1000), p)
    assert (y == 0).double().mean() == pytest.approx(p, abs=4 * (p * (1 - p) / 1e6) ** 0.5)
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - p)])


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_masks_look_independent(p):
    kept = (ops.dropout(torch.ones(1024, 1024), p) > 0).double()
    z = (kept - (1 - p)) / (p * (1 - p)) ** 0.5
    # Independent masks give standard normal sums, and a largest singular value near 2 * sqrt(n).
    for side in (z, z.T):
        assert (side.sum(1) / 32).std() == pytest.approx(1, abs=0.1)
        correlations = (side @ side.T / 32)[~torch.eye(1024, dtype=torch.bool)]
        assert correlations.std() == pytest.approx(1, abs=0.02)
    assert torch.linalg.matrix_norm(z, 2) == pytest.approx(64, rel=0.03)


def test_follows_the_seed_and_changes_between_calls():
    x = torch.ones(100, 100)
    torch.manual_seed(3)
    first, second = ops.dropout(x, 0.5), ops.dropout(x, 0.5)
    torch.manual_seed(3)
    assert ops.dropout(x, 0.5).equal(first)
    assert not first.equal(second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5000,), (3, 70, 70)])
def test_the_gradient_has_the_same_mask(dtype, shape):
    x = torch.ones(shape, dtype=dtype, requires_grad=True)
    y = ops.dropout(x, 0.3)
    y.sum().backward()
    assert_close(x.grad, y)
