import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

import harken
from harken import Window, ops
from harken.core.groups import Grids
from harken.ops.attention import grid
from harken.ops.attention.plan import plan_tiles
from tests import strategies


@pytest.fixture(autouse=True, scope="module")
def _tiles_at_every_size():
    with harken.attention_route("tiles"):
        yield


def heads(sizes, width=4):
    items = [torch.randn(n, 2, width, dtype=torch.float64) for n in sizes]
    return harken.pack(items).map(torch.Tensor.requires_grad_)


@given(
    sizes=st.lists(st.tuples(strategies.lengths, strategies.lengths), min_size=1, max_size=6),
    window=strategies.windows,
    cross=st.booleans(),
    align_end=st.booleans(),
    relative=st.booleans(),
    value_width=st.sampled_from([4, 6]),
)
@example([(600, 600), (3, 3)], Window(), False, True, True, 4)
@example([(9, 2), (8, 3), (90, 60)], Window.chunked(4, 1), True, True, True, 4)
@example([(9, 2), (8, 3), (90, 60)], Window.chunked(4, 1), True, False, True, 4)
def test_tiles_equal_the_grid(sizes, window, cross, align_end, relative, value_width):
    q = heads([n for n, _ in sizes])
    k = heads([n for _, n in sizes] if cross else q.layout.sizes)
    v = heads(k.layout.sizes, value_width)
    sources, term = [q.values, k.values, v.values], None
    if relative:
        reach = max(q.layout.longest, k.layout.longest)
        term = ops.Relative(heads(q.layout.sizes).values, heads([2 * reach + 1]).values, reach)
        sources += term[:2]
    task = ops.Task(0.4, window, align_end, term)

    def results():
        y = ops.attend(q, k, v, task).values
        with torch.no_grad():
            inferred = ops.attend(q, k, v, task).values
        return y, inferred, *torch.autograd.grad(y.sin().sum(), sources, materialize_grads=True)

    with harken.attention_route("grid"):
        expected = results()
    assert_close(results(), expected)


@pytest.mark.parametrize("sizes", [[5, 0, 3], [520]], ids=["kept", "recomputed"])
def test_both_passes_drop_the_same_weights(sizes):
    q, k, v = heads(sizes), heads(sizes), heads(sizes)

    def attend(*values):
        torch.manual_seed(1)
        return ops.attend(*map(q.with_values, values), ops.Task(0.5, dropout=0.3)).values

    assert torch.autograd.gradcheck(attend, (q.values, k.values, v.values), fast_mode=True)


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


def test_second_derivatives_name_the_route_that_has_them():
    q = heads([3, 2])

    def attend(values):
        x = q.with_values(values)
        return ops.attend(x, x, x, ops.Task(0.5, Window.causal())).values

    with pytest.raises(RuntimeError, match=r'attention_route\("grid"\)'):
        torch.autograd.gradgradcheck(attend, q.values)
    with harken.attention_route("grid"):
        assert torch.autograd.gradgradcheck(attend, q.values)


def test_work_under_a_local_window_is_linear_in_length():
    def pairs(length):
        tiles = plan_tiles([length], [length], Window(left=64, right=8), True)
        return sum(tile.queries.size * tile.keys.size for tile in tiles)

    assert pairs(40_000) < 10.1 * pairs(4_000)


def test_training_keeps_no_quadratic_tensor():
    def kept(length):
        layer = harken.MultiHeadAttention(dim=8, num_heads=2, positions="relative", dropout=0.1)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
            layer(torch.randn(1, length, 8))
        return sum(sizes)

    assert kept(2400) <= 4 * kept(600)


def test_long_items_on_packed_products_equal_the_grid(monkeypatch):
    monkeypatch.setattr(ops.attention.tiles, "has_fast_products", lambda x: True)
    q, k, v = (heads(sizes, 8).to(torch.float32) for sizes in ([1030, 5], [1100, 3], [1100, 3]))
    with torch.no_grad():
        actual = ops.attend(q, k, v, ops.Task(0.4)).values
        with harken.attention_route("grid"):
            assert_close(actual, ops.attend(q, k, v, ops.Task(0.4)).values)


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
