import pickle

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import harken
from harken import pack


def test_holds_exactly_the_real_frames():
    x = torch.arange(12.0).view(3, 4, 1)
    p = pack(x, [2, 0, 3])
    assert p.values.flatten().tolist() == [0, 1, 8, 9, 10]
    assert p.lengths.tolist() == [2, 0, 3]
    assert [item.flatten().tolist() for item in p.unbind()] == [[0, 1], [], [8, 9, 10]]
    assert p.padded()[..., 0].tolist() == [[0, 1, 0], [0, 0, 0], [8, 9, 10]]
    assert p.padded(length=5)[0, :, 0].tolist() == [0, 1, 0, 0, 0]


def test_equal_lengths_inside_a_wider_tensor():
    p = pack(torch.ones(2, 4), [3, 3])
    assert p.padded(4).tolist() == [[1, 1, 1, 0]] * 2


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda n: torch.tensor(n).int()])
def test_lengths_come_in_any_integer_form(form):
    assert pack(torch.ones(2, 4), form([4, 1])).lengths.tolist() == [4, 1]


def test_keeps_its_own_copy_of_the_lengths():
    lengths = torch.tensor([2, 1])
    p = pack(torch.ones(2, 2), lengths)
    lengths.zero_()
    assert p.lengths.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([0.5, 1.0], TypeError, "relative lengths"),
        (torch.tensor([2.0, 4.0]), TypeError, "must count frames"),
        (torch.ones(2, 4, dtype=torch.bool), TypeError, "mask.sum"),
        ([-1, 4], ValueError, r"\[0\] is -1"),
        ([4, 5], ValueError, r"\[1\] is 5"),
        ([4], ValueError, "each of the 2 items"),
        ([[4], [4]], ValueError, "each of the 2 items"),
        (4, TypeError, "list of integers"),
        ([4, None], TypeError, "list of integers"),
        ("44", TypeError, "list of integers"),
    ],
)
def test_bad_lengths_are_named(lengths, error, message):
    with pytest.raises(error, match=f"^lengths.*{message}"):
        harken.FeedForward(dim=3)(torch.ones(2, 4, 3), lengths)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pack([]), "empty list"),
        (lambda: pack([[1.0]]), "list of tensors"),
        (lambda: pack([torch.ones(2, 3), torch.ones(2, 4)]), r"x\[1\] is"),
        (lambda: pack([torch.ones(2), torch.ones(2).double()]), r"x\[1\] is"),
        (lambda: pack([torch.ones(2)], [2]), "lengths goes with a padded"),
        (lambda: pack(torch.ones(3)), r"x\[None\]"),
        (lambda: pack([torch.ones(3)]).padded(2), "length must be at least 3"),
        (lambda: pack([torch.ones(3)]).with_values(torch.ones(2)), "one row for each"),
        (lambda: pack(torch.ones(2, 2), [1, 2]) + pack(torch.ones(2, 2), [2, 1]), "must agree"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_is_a_pytree_that_keeps_its_layout():
    p = pack([torch.ones(2, 3), torch.ones(1, 3)])
    assert pytree.tree_unflatten(*pytree.tree_flatten(p)).layout is p.layout
    assert pytree.tree_map(torch.clone, p).padded().equal(p.padded())


def test_pickles_for_data_loader_workers():
    p = pack([torch.randn(2, 3), torch.randn(1, 3)])
    harken.ConformerEncoder(dim=3, num_layers=1, num_heads=1)(p)
    assert pickle.loads(pickle.dumps(p)).padded().equal(p.padded())


def test_moves_with_its_layout():
    p = pack([torch.ones(2, 3), torch.ones(1, 3)]).to("meta", torch.float16)
    assert (p.values.dtype, p.lengths.device.type) == (torch.float16, "meta")
    assert p.padded().shape == (2, 2, 3)


@pytest.mark.parametrize(
    ("index", "items"),
    [
        ([2, 0, 2], [2, 0, 2]),
        (slice(1, None), [1, 2]),
        ([], []),
        (torch.tensor([-1]), [2]),
        (torch.tensor([True, False, True]), [0, 2]),
    ],
    ids=str,
)
def test_indexing_chooses_items(index, items):
    parts = [torch.randn(n, 2) for n in (3, 0, 5)]
    batch = harken.pack(parts)
    torch.testing.assert_close(list(batch[index]), [parts[item] for item in items])
    assert torch.equal(batch[-1], parts[2])
    with pytest.raises(IndexError):
        batch[3]
    with pytest.raises(TypeError, match="by items only"):
        batch[:, 0]


def test_concatenation_follows_the_axes_of_the_padded_form():
    a, b = ([torch.randn(n, 2) for n in sizes] for sizes in ((3, 0, 5), (1, 2, 0)))
    x, y = harken.pack(a), harken.pack(b)
    torch.testing.assert_close(list(harken.cat([x, y])), a + b)
    torch.testing.assert_close(
        list(harken.cat([x, y], 1)), list(map(torch.cat, zip(a, b, strict=True)))
    )
    torch.testing.assert_close(list(harken.cat([x, x], -1)), [item.repeat(1, 2) for item in a])
    with pytest.raises(ValueError, match="lengths must agree"):
        harken.cat([x, y], 2)
    with pytest.raises(ValueError, match="batches of one size"):
        harken.cat([x, y[:2]], 1)


def test_a_module_that_concatenates_in_time_keeps_the_promises():
    class Twice(harken.ResizingModule):
        def compute(self, x, context):
            context.require_whole_items("Twice")
            return harken.cat([x, x * 2], dim=1)

    assert "export" in harken.testing.check(Twice(), dim=3).passed
