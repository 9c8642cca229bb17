import torch
from torch.testing import assert_close

import harken
from harken import ops
from tests import reference


def test_tables_are_exact_late_in_a_stream():
    times = [0, -3, 2049, 100_000_001]
    expected = torch.stack([reference.sinusoid(time, 7) for time in times])
    assert_close(ops.sinusoids(torch.tensor(times), 7), expected.float())


def test_both_routes_of_rotation_equal_the_matrix():
    x = torch.randn(6, 1, dtype=torch.float64).expand(6, 2)
    table = ops.sinusoids(torch.tensor(5), 6, dtype=torch.float64)
    expected = (reference.rotation(5, 6) @ x).T
    assert_close(ops.rotate(x.T, table), expected)
    assert_close(ops.rotate(x.T.contiguous(), table), expected)


def test_exported_sinusoids_stay_exact_for_late_and_negative_times():
    class Table(torch.nn.Module):
        def forward(self, times):
            return harken.sinusoids(times, 16)

    times = torch.tensor([0, 3, -77_777, 10**9])
    exported = torch.export.export(Table(), (times,)).module()
    torch.testing.assert_close(exported(times), Table()(times), atol=1e-6, rtol=0)
