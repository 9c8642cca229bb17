import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken


def likelihood(logits, target, blank):
    """Sum over every path that spells the target."""
    probabilities = logits.double().softmax(-1)
    return sum(
        probabilities[range(len(path)), path].prod()
        for path in itertools.product(range(logits.shape[1]), repeat=len(logits))
        if [token for token, _ in itertools.groupby(path) if token != blank] == target
    )


def test_loss_equals_the_sum_over_paths_in_every_form():
    items, targets = [torch.randn(n, 3) for n in (5, 2, 3)], [[0, 0, 1], [], [1]]
    pairs = zip(items, targets, strict=True)
    expected = -torch.stack([likelihood(x, target, 2) for x, target in pairs]).log().float()
    logits, padded = harken.pack(items), torch.tensor([[0, 0, 1], [-1, -1, -1], [1, -1, -1]])
    assert_close(harken.ctc_loss(logits, targets, blank=2, reduction="none"), expected)
    total = harken.ctc_loss(logits.padded(), padded, [5, 2, 3], [3, 0, 1], blank=2, reduction="sum")
    assert_close(total, expected.sum())
    mean = harken.ctc_loss(logits, harken.pack(padded, [3, 0, 1]), blank=2)
    assert_close(mean, (expected / torch.tensor([3, 1, 1])).mean())


@pytest.mark.parametrize(("lengths", "targets"), [([4, 0], [[1], []]), ([0], [[]]), ([], [])])
def test_empty_items_and_batches_give_finite_gradients(lengths, targets):
    logits = torch.randn(len(lengths), 4, 3, requires_grad=True)
    loss = harken.ctc_loss(logits, targets, lengths)
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()


def test_an_impossible_item_is_refused_or_left_out():
    logits = torch.randn(2, 2, 3, requires_grad=True)
    with pytest.raises(ValueError, match=r"targets\[1\] needs 3 frames.*skip_impossible"):
        harken.ctc_loss(logits, [[1], [2, 2]])
    loss = harken.ctc_loss(logits, [[1], [2, 2]], skip_impossible=True, reduction="sum")
    assert_close(loss, harken.ctc_loss(logits[:1], [[1]]))
    assert torch.autograd.grad(loss, logits)[0][1].count_nonzero() == 0


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ([[0]], {}, "holds the blank"),
        ([[3]], {}, "tokens from 0 to 2"),
        ([[1.0]], {}, "one integer per token"),
        (["ab"], {}, "list of integers"),
        ([1], {}, "list of integers"),
        ([[1], [1]], {}, "must hold 1 items"),
        ([[1]], {"blank": 3}, "blank must index"),
        ([[1]], {"reduction": "max"}, "reduction must be one of"),
    ],
)
def test_bad_targets_are_named(targets, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        harken.ctc_loss(torch.randn(1, 4, 3), targets, **options)


def test_greedy_decoding_stops_at_each_items_edges():
    logits = torch.eye(3)[torch.tensor([[1, 1, 0, 1], [1, 2, 1, 1], [2, 2, 2, 2]])]
    assert harken.ctc_greedy(logits, [4, 2, 0]) == [[1, 1], [1, 2], []]
    assert harken.ctc_greedy(logits, blank=1) == [[0], [2], [2]]


def test_front_ends_may_mix_pytorchs_layers_with_harkens():
    subsampling = harken.ConvolutionalSubsampling(input_dim=5, dim=8, factor=2)
    model = harken.CTCModel(
        frontend=nn.Sequential(nn.LayerNorm(5), subsampling, nn.Tanh()),
        encoder=harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2),
        vocab_size=3,
    )
    logits, lengths = model(torch.randn(2, 12, 5), [9, 4])
    assert (logits.shape, lengths.tolist()) == ((2, 6, 3), [5, 2])


@pytest.mark.parametrize(
    ("frontend", "message"),
    [
        (nn.TransformerEncoderLayer(8, 2), "MultiheadAttention, which mixes frames"),
        (nn.Sequential(nn.Conv1d(8, 8, 3)), "Conv1d, which mixes frames"),
        (nn.AvgPool1d(2), "AvgPool1d, which mixes frames"),
        (nn.GRU(8, 8), "GRU, which mixes frames"),
        (nn.Linear(5, 7), "frontend gives 7 features, but encoder takes 8"),
    ],
)
def test_a_front_end_that_cannot_work_is_refused(frontend, message):
    encoder = harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2)
    with pytest.raises((TypeError, ValueError), match=message):
        harken.CTCModel(frontend=frontend, encoder=encoder, vocab_size=3)


def test_a_token_that_is_ruled_out_leaves_the_gradients_finite():
    allowed, targets = torch.randn(2, 6, 4, requires_grad=True), [[1, 2], [3]]
    logits = torch.nn.functional.pad(allowed, (0, 1), value=-torch.inf)
    losses = [harken.ctc_loss(x, targets, [6, 4]) for x in (logits, allowed)]
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss, allowed) for loss in losses))
