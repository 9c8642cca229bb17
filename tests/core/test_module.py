import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import harken
from harken import Window


def encoder(**options):
    return harken.ConformerEncoder(dim=8, num_layers=2, num_heads=2, **options).eval()


def test_returns_the_kind_that_it_was_given():
    module, x = encoder(), torch.randn(2, 7, 8)
    padded, packed = module(x, [5, 3]), module(harken.pack(x, [5, 3]))
    assert padded.shape == x.shape
    assert_close(packed.padded(7), padded)
    assert_close(module(x), module(x, [7, 7]))


def test_a_calls_window_replaces_the_modules_own():
    module, x = encoder(), torch.randn(1, 9, 8)
    causal = encoder(window=Window.causal())
    causal.load_state_dict(module.state_dict())
    assert_close(causal(x), module(x, window=Window.causal()))
    assert_close(causal(x, window=Window()), module(x))
    assert not torch.allclose(causal(x), module(x))


X = torch.ones(2, 5, 8)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X[0], {}, ValueError, r"x must be \[batch, time, 8\].*x\[None\]"),
        (X.mT, {}, ValueError, r"x must be \[batch, time, 8\]"),
        (X.long(), {}, TypeError, "x must hold floating-point"),
        (X.double(), {}, TypeError, "x is torch.float64.*weights are torch.float32"),
        (list(X), {}, TypeError, "harken.pack"),
        (harken.pack(X), {"lengths": [5, 5]}, TypeError, "Leave lengths out"),
        (X, {"window": "causal"}, TypeError, "window must be a Window"),
        (X, {"mask": torch.ones(5, 5)}, TypeError, "mask must be a boolean"),
        (X, {"mask": torch.ones(5, 5).long()}, TypeError, "mask must be a boolean"),
        (X, {"mask": torch.ones(2, 5).bool()}, ValueError, "mask must be.*pass lengths"),
        (X, {"mask": torch.ones(3, 5, 5).bool()}, ValueError, "mask must be"),
        (X, {"bias": torch.ones(5, 5).bool()}, TypeError, "bias must be a floating-point"),
        (X, {"bias": torch.ones(2, 3, 5, 5)}, ValueError, r"bias must be.*\[2, 2, 5, 5\]"),
    ],
)
def test_bad_calls_are_named(x, options, error, message):
    with pytest.raises(error, match=message):
        encoder()(x, **options)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no tracer")
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused_rather_than_wrong():
    with pytest.raises(RuntimeError, match=r"Use torch\.export"):
        torch.jit.trace(encoder(), (X, torch.tensor([5, 3])))


def test_keeps_its_arguments():
    assert encoder(dropout=0.2).arguments == dict(dim=8, num_layers=2, num_heads=2, dropout=0.2)  # noqa: C408


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_even_when_built_from_a_lambda(clone):
    module, x = encoder(attention=lambda: harken.FeedForward(dim=8)), torch.randn(2, 5, 8)
    assert_close(clone(module)(x, [5, 2]), module(x, [5, 2]))


def test_hooks_see_real_frames_only():
    module, shapes = encoder(), []
    query = module.blocks[0].attention.query
    query.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))
    module(X, [5, 2])
    assert shapes == [(7, 8)]


def test_what_a_hook_keeps_is_not_overwritten():
    layer, kept = harken.FeedForward(dim=8), []
    layer.expand.register_forward_hook(lambda _, inputs, output: kept.append(output))
    with torch.no_grad():
        layer(torch.randn(1, 5, 8))
    assert kept[0].min() < 0
