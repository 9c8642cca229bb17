import itertools
import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import harken
from harken.models import lattice

VOCAB, DIM = 5, 3


def log_likelihood(logits, target, blank, durations, sigma=0.0):
    """Graves's forward variables for one item's ``[frames, tokens + 1, logits]``, in a loop."""
    frames, size = len(logits), logits.shape[2] - len(durations)
    symbols, skips = logits[..., :size].log_softmax(2) - sigma, logits[..., size:].log_softmax(2)
    arriving = {(0, 0): [logits.sum() * 0]}
    for t, u in itertools.product(range(frames), range(len(target) + 1)):
        if (t, u) not in arriving:
            continue
        here = torch.stack(arriving[t, u]).logsumexp(0)
        options = list(zip(durations, skips[t, u], strict=True))
        for skip, score in [o for o in options if o[0]] if durations else [(1, 0)]:
            arriving.setdefault((t + skip, u), []).append(here + symbols[t, u, blank] + score)
        for skip, score in options or [(0, 0)]:
            if u < len(target) and t + skip < frames:
                total = here + symbols[t, u, target[u]] + score
                arriving.setdefault((t + skip, u + 1), []).append(total)
    ends = arriving.get((frames, len(target)))
    return torch.stack(ends).logsumexp(0) if ends else None


def parts(sizes, blank=0, durations=(), dtype=torch.float64):
    tokens = [token for token in range(VOCAB) if token != blank]
    targets = [[tokens[n] for n in torch.randint(VOCAB - 1, (u,))] for _, u in sizes]
    frames = harken.pack([torch.randn(t, DIM, dtype=dtype) for t, _ in sizes])
    predictions = harken.pack([torch.randn(u + 1, DIM, dtype=dtype) for _, u in sizes])
    joiner = nn.Sequential(nn.Tanh(), harken.Linear(DIM, VOCAB + len(durations))).to(dtype)
    return *(x.map(torch.Tensor.requires_grad_) for x in (frames, predictions)), targets, joiner


@given(
    sizes=st.lists(st.tuples(st.integers(0, 7), st.integers(0, 6)), min_size=1, max_size=4),
    blank=st.integers(0, VOCAB - 1),
    durations=st.sampled_from([(), (), (0, 1, 2, 3, 4), (1, 2), (0, 2), (2, 3)]),
    pairs=st.sampled_from([1, 10, 1024]),
    sigma=st.sampled_from([0.0, 0.05]),
)
@example([(1, 0), (1, 6), (7, 0), (0, 0), (0, 2)], 4, (), 10, 0.0)
@example([(1, 0), (1, 6), (7, 0), (0, 0), (0, 2)], 2, (0, 1, 2), 10, 0.0)
def test_losses_and_gradients_equal_a_loop(sizes, blank, durations, pairs, sigma):
    frames, predictions, targets, joiner = parts(sizes, blank, durations)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lattice, "_CPU_PAIRS", pairs)
        options = {"joiner": joiner, "blank": blank, "durations": durations}
        joined = harken.join(frames, predictions, targets, **options)
    actual = harken.transducer_loss(joined, reduction="none", skip_impossible=True, sigma=sigma)
    found = [
        log_likelihood(joiner(x[:, None] + y), target, blank, durations, sigma)
        for x, y, target in zip(frames.unbind(), predictions.unbind(), targets, strict=True)
    ]
    sources = frames.values, predictions.values, *joiner.parameters()
    zero = sum(x.sum() for x in sources) * 0
    expected = torch.stack([zero if total is None else zero - total for total in found])
    assert_close(actual, expected)
    weights = torch.rand_like(expected)
    assert_close(*(torch.autograd.grad(y, sources, weights) for y in (actual, expected)))
    if None in found:
        with pytest.raises(ValueError, match=rf"targets\[{found.index(None)}\].*skip_impossible"):
            harken.transducer_loss(joined)
    else:
        assert_close(harken.transducer_loss(joined, reduction="sum", sigma=sigma), expected.sum())


def test_the_mean_is_per_token_as_for_ctc():
    *inputs, joiner = parts([(4, 3), (5, 0), (2, 2)])
    joined = harken.join(*inputs, joiner=joiner)
    each = harken.transducer_loss(joined, reduction="none")
    assert_close(harken.transducer_loss(joined), (each / torch.tensor([3, 1, 2])).mean())


def test_only_real_pairs_are_joined_and_no_logits_are_kept(monkeypatch):
    monkeypatch.setattr(lattice, "_CPU_PAIRS", 100)
    *inputs, _ = parts([(90, 20), *[(3, 1)] * 50])
    joiner, rows, kept = harken.Linear(DIM, 500).double(), [], []
    joiner.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: kept.append(x.numel()) or x, lambda x: x
    ):
        harken.transducer_loss(harken.join(*inputs, joiner=joiner))
    assert sum(rows) == 90 * 21 + 50 * 6
    assert max(rows) <= 100
    assert sum(kept) < 20 * sum(rows)


def test_both_passes_of_a_joiner_drop_the_same_features():
    frames, predictions, targets, joiner = parts([(4, 2), (3, 1)])
    joiner = nn.Sequential(harken.Dropout(0.3), joiner)

    def loss(values):
        torch.manual_seed(1)
        joined = harken.join(frames.with_values(values), predictions, targets, joiner=joiner)
        return harken.transducer_loss(joined)

    assert torch.autograd.gradcheck(loss, frames.values)


def test_long_items_are_summed_exactly_under_autocast():
    frames, predictions = (harken.pack([torch.zeros(n, 4)]) for n in (900, 201))
    joiner = harken.Linear(4, 8, bias=False)
    with torch.autocast("cpu"):
        loss = harken.transducer_loss(
            harken.join(frames, predictions, [[1] * 200], joiner=joiner), reduction="sum"
        )
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(1100 * math.log(8) - math.log(math.comb(1099, 200)))


def test_nan_stays_in_its_item_and_impossible_tokens_have_finite_gradients():
    frames, predictions, _, joiner = parts([(4, 2), (3, 1), (3, 1)])
    frames.values.data[0] = torch.nan
    banned = torch.tensor([0, 0, 0, 0, -torch.inf])
    joined = harken.join(
        frames, predictions, [[1, 2], [3], [4]], joiner=lambda x: joiner(x) + banned
    )
    losses = harken.transducer_loss(joined, reduction="none")
    assert losses.isfinite().tolist() == [False, True, False]
    assert torch.autograd.grad(losses.sum(), frames.values)[0][4:].isfinite().all()


def test_a_second_derivative_is_refused():
    frames, *others, joiner = parts([(4, 2)])
    loss = harken.transducer_loss(harken.join(frames, *others, joiner=joiner))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, frames.values, create_graph=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": [[1, 0], [2]]}, r"targets\[0\] holds the blank"),
        ({"targets": [[1, 5], [2]]}, "tokens from 0 to 4, got 5"),
        ({"targets": [[1, 3], [-1]]}, "tokens from 0 to 4, got -1"),
        ({"targets": [[1], [2]]}, "one more row"),
        ({"targets": [[1, 2]]}, "must hold 2 items"),
        ({"frames": torch.ones(2, 4, DIM)}, "frames must be"),
        ({"frames": harken.pack(torch.ones(2, 4, 9))}, "one width"),
        ({"blank": 5}, "blank must index"),
        ({"durations": (2, 1)}, "must rise"),
        ({"durations": (0,)}, "end above 0"),
        ({"joiner": lambda x: x.sum(1)}, "joiner must give"),
        ({"joiner": None}, "joiner must be"),
    ],
)
def test_bad_input_is_named(change, message):
    frames, predictions, _, joiner = parts([(4, 2), (3, 1)])
    call = {
        "frames": frames,
        "predictions": predictions,
        "targets": [[1, 2], [3]],
        "joiner": joiner,
    }
    with pytest.raises((ValueError, TypeError), match=message):
        harken.join(**call | change)
