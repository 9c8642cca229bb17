import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import harken


@given(
    lengths=st.lists(st.integers(0, 60), max_size=80),
    budget=st.integers(1, 200),
    ranks=st.integers(1, 5),
    shuffle=st.booleans(),
)
def test_ranks_share_every_item_in_equal_steps_within_the_budget(lengths, budget, ranks, shuffle):
    options = {"max_frames": budget, "shuffle": shuffle, "world_size": ranks}
    samplers = [harken.FrameBudgetSampler(lengths, rank=rank, **options) for rank in range(ranks)]
    for _ in range(3):
        shares = [list(sampler) for sampler in samplers]
        assert {len(share) for share in shares} == {len(samplers[0])}
        batches = [batch for share in shares for batch in share]
        assert all(len(b) == 1 or 0 <= sum(lengths[i] for i in b) <= budget for b in batches)
        items = [item for batch in batches for item in batch]
        assert set(items) == set(range(len(lengths)))
        assert len(items) == max(len(lengths), len(batches))


def test_epochs_differ_and_can_be_repeated():
    sampler = harken.FrameBudgetSampler(list(range(50)), max_frames=200)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(1)
    assert first != second == list(sampler)


def test_no_epoch_repeats_anothers_batches():
    lengths = np.random.default_rng(0).integers(50, 400, 200).tolist()
    for seed in range(20):
        sampler = harken.FrameBudgetSampler(lengths, max_frames=1000, seed=seed)
        first, *later = ({tuple(batch) for batch in sampler} for _ in range(10))
        assert max(len(first & epoch) for epoch in later) < 5


def test_items_may_be_lists():
    x, labels = harken.collate([[torch.ones(2, 3), 1], [torch.ones(4, 3), 0]])
    assert (x.lengths.tolist(), labels.tolist()) == ([2, 4], [1, 0])


def test_collation_through_a_loaders_worker():
    items = [
        {"audio": np.ones((3, 2), "float32"), "text": [4, 5], "label": 1, "name": "a"},
        {"audio": None, "text": [], "label": 0, "name": "b"},
    ]
    (batch,) = DataLoader(items, batch_size=2, collate_fn=harken.collate, num_workers=1)
    assert (batch["audio"].lengths.tolist(), batch["audio"].values.shape) == ([3, 0], (3, 2))
    assert (batch["text"].values.dtype, batch["text"].values.tolist()) == (torch.long, [4, 5])
    assert (batch["label"].tolist(), batch["name"]) == ([1, 0], ["a", "b"])
    with pytest.raises(ValueError, match="None stands among single numbers"):
        harken.collate([1, None])


@pytest.mark.parametrize("seed", [2**64 - 1, 1_800_000_000_000, np.int64(3)])
def test_any_integer_is_a_seed(seed):
    batches = harken.FrameBudgetSampler([5, 3, 4], max_frames=8, seed=seed)
    assert sorted(item for batch in batches for item in batch) == [0, 1, 2]


def test_a_reversed_array_is_collated():
    assert harken.collate([np.arange(3)[::-1]]).values.tolist() == [2, 1, 0]


def test_a_batch_whose_token_lists_are_all_empty_is_embedded_and_scored():
    tokens = harken.collate([[], []])
    assert harken.Embedding(vocab_size=3, dim=4)(tokens).values.shape == (0, 4)
    assert harken.ctc_loss(torch.zeros(2, 1, 2), tokens).neg().exp().item() == pytest.approx(0.5)
