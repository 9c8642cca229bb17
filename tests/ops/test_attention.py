import pytest
import torch
from torch.testing import assert_close

import harken
from harken import Window, ops
from harken.core.groups import Grids
from harken.ops.attention import grid


def heads(sizes, width=4):
    items = [torch.randn(n, 2, width, dtype=torch.float64) for n in sizes]
    return harken.pack(items).map(torch.Tensor.requires_grad_)


def test_dropout_drops_its_share_of_weights_and_keeps_their_mean(route):
    q = harken.pack([torch.zeros(100, 2, 4), torch.zeros(90, 2, 4)])
    v = q.with_values(torch.eye(190)[:, None].expand(-1, 2, -1))
    weights = ops.attend(q, q, v, ops.Task(1.0, dropout=0.25)).values[:100, :, :100]
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert weights.sum(-1).mean() == pytest.approx(1, abs=0.02)
    assert not weights[:, 0].equal(weights[:, 1])


def test_hidden_keys_get_exactly_zero_weight_at_huge_scores(route):
    q = harken.pack([torch.full((3, 1, 1), 1e5)])
    k = q.with_values(torch.tensor([-1.0, -1.0, 1.0]).view(3, 1, 1))
    v = q.with_values(torch.tensor([0.0, 0.0, 1.0]).view(3, 1, 1))
    mask = torch.ones(3, 3, dtype=torch.bool).tril()
    for task in ops.Task(1.0, Window.causal()), ops.Task(1.0, mask=mask):
        assert ops.attend(q, k, v, task).values.flatten().tolist() == [0, 0, 1]


@pytest.mark.parametrize("observe", [None, lambda weights: None], ids=["fused", "explicit"])
def test_a_query_that_sees_nothing_gives_zeros(observe):
    q = heads([3])
    mask = torch.tensor([True, False, True])[:, None].expand(3, 3)
    bias = torch.where(mask, 0, -torch.inf)
    for task in ops.Task(1, mask=mask, observe=observe), ops.Task(1, bias=bias, observe=observe):
        y = ops.attend(q, q, q, task).values
        assert y[1].count_nonzero() == 0
        assert torch.autograd.grad(y.sum(), q.values)[0].isfinite().all()


def test_second_derivatives_with_dropout_name_the_route_that_has_them():
    q = heads([3, 2])

    def product(values, dropout):
        def loss(values):
            x = q.with_values(values)
            return ops.attend(x, x, x, ops.Task(0.5, dropout=dropout)).values.sin().sum()

        return torch.autograd.functional.hvp(loss, values, values)[1]

    assert_close(product(q.values.float(), 0.0), product(q.values, 0.0).float(), atol=1e-4, rtol=0)
    with pytest.raises(RuntimeError, match=r'attention_route\("grid"\)'):
        product(q.values.float(), 0.1)
    with harken.attention_route("grid"):
        assert product(q.values.float(), 0.1).isfinite().all()


def test_training_keeps_no_quadratic_tensor():
    def kept(length):
        layer = harken.MultiHeadAttention(dim=8, num_heads=2, positions="relative", dropout=0.1)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
            layer(torch.randn(1, length, 8))
        return sum(sizes)

    assert kept(2400) <= 4 * kept(600)


@pytest.mark.parametrize("cross", [False, True])
@pytest.mark.parametrize("multiple", [1, 8])
def test_length_groups_equal_one_grid(cross, multiple, monkeypatch):
    rows = [9, 230, 0, 31, 200, 5]
    q, k = heads(rows), heads([260, 3, 40, 0, 150, 5] if cross else rows)
    table, bias = heads([521]).values, torch.randn(6, 1, 230, k.layout.longest).double()
    extra, maps = (heads([1]).values, heads([1]).values), []
    sources = q.values, k.values, table, bias.requires_grad_(), *extra
    relative, mask = (
        ops.Relative(q.values.cos(), table, 260),
        torch.rand(2, *bias.shape[2:])[None] > 0.2,
    )
    task = ops.Task(0.4, Window(40, 9), True, relative, 0, mask, bias, None, extra)

    def results():
        y = [ops.attend(q, k, k, task._replace(observe=o)).values for o in (None, maps.append)]
        loss = y[0].sin().sum() + y[1].cos().sum()
        real = (q.layout.real[:, None, :, None] * maps[-1] > 0).detach()
        *grads, of_map = torch.autograd.grad(loss, (*sources, maps[-1]), retain_graph=True)
        return y, maps[-1], grads, of_map * real

    built = []
    monkeypatch.setattr(grid, "Grids", lambda *a: built.append(a[1]) or Grids(*a[:2], multiple))
    actual = results()
    assert len(built[0]) > 1
    monkeypatch.setattr(grid, "length_groups", lambda *args, **options: None)
    assert_close(actual, results())
