import pytest
import torch
from hypothesis import given

from harken import Window
from tests import reference, strategies


@given(strategies.windows)
def test_interval_and_mask_say_the_same(window):
    times = torch.arange(50)
    visible = window.visible(times[:, None], times)
    for query in range(50):
        expected = [key for key in range(50) if reference.sees(window, query, key)]
        assert list(range(*window.interval(query, 50))) == expected
        assert visible[query].nonzero().flatten().tolist() == expected


def test_named_windows():
    assert Window.causal().interval(10, 99) == (0, 11)
    assert Window(left=4, right=2).interval(10, 99) == (6, 13)
    assert Window.chunked(4, left_chunks=1).interval(10, 99) == (4, 12)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Window(left=-1), "left"),
        (lambda: Window(right=0.5), "right"),
        (lambda: Window.chunked(0), "size"),
        (lambda: Window.chunked(4, left_chunks=-1), "left_chunks"),
        (lambda: Window(right=2, chunk=4), "Window.chunked"),
    ],
)
def test_bad_edges_are_named(make, name):
    with pytest.raises((TypeError, ValueError), match=name):
        make()
