import itertools
import math
from collections import defaultdict

import pytest
import torch
from torch import nn

import harken
from tests import reference
from tests.layers.test_attention import frames
from tests.runtime.test_decoding import CACHED, UNCACHED

BOS, EOS = 0, 1
ENDS = {"bos": BOS, "eos": EOS}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def translator(decoder="sinusoidal", vocab_size=7):
    model = harken.SequenceToSequence(
        encoder=harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2),
        decoder=(CACHED | UNCACHED)[decoder](),
        vocab_size=vocab_size,
    )
    return reference.randomized(model.double())


def forced(model, x, sequences):
    """Each sequence's log-probability, with its end token, by teacher forcing."""
    logits = model(harken.pack([x] * len(sequences)), targets=[[BOS, *s] for s in sequences])
    return [
        rows.log_softmax(1)[range(len(rows)), [*s, EOS]].sum().item()
        for rows, s in zip(logits.unbind(), sequences, strict=True)
    ]


def every_sequence(tokens, longest):
    return [list(s) for n in range(longest + 1) for s in itertools.product(tokens, repeat=n)]


def assert_ranked(found, sequences, scores, n_best):
    ranked = sorted(zip(scores, sequences, strict=True), reverse=True)[:n_best]
    ranked = [(score, s) for score, s in ranked if score > -math.inf]
    assert [h.tokens for h in found] == [s for _, s in ranked]
    assert [h.score for h in found] == pytest.approx([score for score, _ in ranked])


def assert_same(ours, theirs):
    for found, other in zip(ours, theirs, strict=True):
        assert_ranked(found, [h.tokens for h in other], [h.score for h in other], None)


def spellings(logits, blank):
    """The probability of each labelling, summed over all of CTC's paths."""
    rows, totals = logits.softmax(1).tolist(), defaultdict(float)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        labels = tuple(token for token, _ in itertools.groupby(path) if token != blank)
        totals[labels] += math.prod(row[token] for row, token in zip(rows, path, strict=True))
    return totals


def log(probability):
    return math.log(probability) if probability else -math.inf


@pytest.mark.parametrize(
    "decoder",
    ["relative", "rotary", "sinusoidal", "learned", "None", "local", "gru", "convolution"],
)
def test_cached_equals_uncached(decoder):
    model, x = translator(decoder), harken.pack(frames(6, 2))
    length = 42 if decoder in ("relative", "local") else 18
    options = {"beams": 3, "n_best": 3, "min_length": length, "max_length": length + 2, **ENDS}
    assert_same(model.generate(x, **options), model.generate(x, cache=False, **options))


@pytest.mark.parametrize("decoder", ["rotary", "gru"])
@pytest.mark.parametrize("penalty", [0, 0.6, 1.0])
def test_a_wide_beam_equals_exhaustive_search(decoder, penalty):
    model, items = translator(decoder, vocab_size=4), frames(5, 2)
    sequences = every_sequence([0, 2, 3], 3)
    options = {"beams": 40, "n_best": 40, "max_length": 3, "length_penalty": penalty}
    for x, found in zip(items, model.generate(harken.pack(items), **options, **ENDS), strict=True):
        pairs = zip(forced(model, x, sequences), sequences, strict=True)
        assert_ranked(found, sequences, [p / (len(s) + 1) ** penalty for p, s in pairs], 40)


def test_one_beam_takes_the_likeliest_token_at_each_step():
    model, items = translator(vocab_size=4), frames(5, 2, 3, 1, 4, 6)
    model.head.bias[EOS] += 1
    results = model.generate(harken.pack(items), max_length=6, **ENDS)
    for x, (found,) in zip(items, results, strict=True):
        tokens = [BOS]
        while len(tokens) <= 7 and tokens[-1] != EOS:
            tokens.append(int(model(x[None], targets=[tokens]).values[-1].argmax()))
        assert (found.tokens, found.truncated) == (tokens[1:-1], tokens[-1] != EOS)


@pytest.mark.parametrize("decoder", ["relative", "lstm"])
def test_the_n_best_have_their_teacher_forced_scores(decoder):
    model, items = translator(decoder), frames(5, 0, 18)
    results = model.generate(harken.pack(items), beams=4, n_best=3, min_length=2, **ENDS)
    for x, found in zip(items, results, strict=True):
        sequences = [h.tokens for h in found]
        pairs = zip(forced(model, x, sequences), sequences, strict=True)
        assert_ranked(found, sequences, [p / (len(s) + 1) for p, s in pairs], 3)
        assert len(set(map(tuple, sequences))) == 3


@pytest.mark.parametrize("decoder", ["relative", "gru"])
@pytest.mark.parametrize("weight", [0, 0.4])
def test_alone_equals_batched(decoder, weight):
    model, items = translator(decoder), frames(3, 8, 0, 5)
    scorer = harken.CTCPrefixScorer(nn.Linear(8, 7).double(), weight=weight)
    options = {"beams": 3, "n_best": 2, "scorers": [scorer], **ENDS}
    padded = nn.utils.rnn.pad_sequence(items, batch_first=True, padding_value=torch.nan)
    alone = [model.generate(x[None], **options)[0] for x in items]
    assert_same(model.generate(padded, [3, 8, 0, 5], **options), alone)
    assert model.generate(padded[:0], **options) == []


def test_an_item_leaves_the_batch_at_its_own_limit():
    model, rows = translator(), []
    model.head.bias[EOS] = -100
    model.head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    results = model.generate(harken.pack(frames(3, 1)), beams=2, **ENDS)
    assert [(len(h.tokens), h.truncated) for (h,) in results] == [(16, True), (12, True)]
    assert rows == [4] * 13 + [2] * 4


@pytest.mark.parametrize(("bias", "length"), [(100, 2), (-100, 5)])
def test_lengths_stay_within_their_bounds(bias, length):
    model = translator()
    model.head.bias[EOS] = bias
    ((found,),) = model.generate(frames(4)[0][None], min_length=2, max_length=5, **ENDS)
    assert (len(found.tokens), found.truncated) == (length, bias < 0)


class Bigrams(harken.Scorer):
    weight = 0.5

    def __init__(self, table):
        self.table = table

    def start(self, memory, beams):
        return self

    def step(self, tokens, candidates):
        return self.table[tokens[..., None], candidates]

    def select(self, parents, items=None):
        pass


def test_a_users_scorer_adds_its_weighted_scores():
    model, (x,), table = translator(vocab_size=4), frames(4), torch.randn(4, 4).double()
    sequences = every_sequence([0, 2, 3], 2)
    scores = [
        score + 0.5 * table[[BOS, *s], [*s, EOS]].sum().item()
        for score, s in zip(forced(model, x, sequences), sequences, strict=True)
    ]
    options = {"beams": 13, "n_best": 13, "max_length": 2, "length_penalty": 0}
    (found,) = model.generate(x[None], scorers=[Bigrams(table)], **options, **ENDS)
    assert_ranked(found, sequences, scores, 13)


@pytest.mark.parametrize("blank", [0, 1, 3])
def test_ctc_prefix_scores_equal_sums_over_all_paths(blank):
    items = frames(5, 3, dim=4)
    scoring = harken.CTCPrefixScorer(nn.Identity(), blank=blank).start(harken.pack(items), 1)
    totals, prefix = [spellings(x, blank) for x in items], ()
    candidates = [EOS, 0, 2, 3]

    def begins(total, labels):
        return sum(p for whole, p in total.items() if whole[: len(labels)] == labels)

    for token in (2, 2, 0 if blank else 3, 2):
        latest = torch.full((2, 1), prefix[-1] if prefix else BOS)
        gains = scoring.step(latest, torch.tensor(candidates).expand(2, 1, 4))
        for total, (row,) in zip(totals, gains.tolist(), strict=True):
            after = [total[prefix], *(begins(total, (*prefix, c)) for c in candidates[1:])]
            assert row == pytest.approx([log(p and p / begins(total, prefix)) for p in after])
        prefix = (*prefix, token)


def test_joint_decoding_equals_exhaustive_search():
    model, items, head = translator(vocab_size=4), frames(2, 5, 0), nn.Linear(8, 4).double()
    sequences = every_sequence([0, 2, 3], 3)
    options = {"beams": 40, "n_best": 40, "max_length": 3, "length_penalty": 0, **ENDS}
    results = model.generate(harken.pack(items), scorers=[harken.CTCPrefixScorer(head)], **options)
    for x, found in zip(items, results, strict=True):
        totals = spellings(head(model.encode(harken.pack([x])).values), blank=0)
        pairs = zip(forced(model, x, sequences), sequences, strict=True)
        scores = [0.7 * score + 0.3 * log(totals[tuple(s)]) for score, s in pairs]
        assert_ranked(found, sequences, scores, 40)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 0}, "beams must be at least 1"),
        ({"n_best": 2}, "n_best=2 needs as many beams"),
        ({"bos": 7}, "bos must be one of the 7 tokens"),
        ({"eos": 7}, "eos must be one of the 7 tokens"),
        ({"min_length": 3, "max_length": 2}, "max_length must be at least 3"),
        ({"length_penalty": None}, "length_penalty must be a finite number"),
        ({"length_penalty": math.nan}, "length_penalty must be a finite number"),
        ({"scorers": harken.Scorer()}, "scorers must be a Sequence"),
        ({"scorers": [harken.Scorer()]}, "must define start"),
        ({"scorers": [Bigrams(torch.ones(7, 7, 7))]}, "Bigrams.step must score each candidate"),
        ({"scorers": [harken.CTCPrefixScorer(nn.Identity(), blank=8)]}, "blank must index"),
        ({"scorers": [harken.CTCPrefixScorer(lambda x: x * math.nan)]}, "CTC head gave NaN"),
        ({"x": torch.full((1, 2, 8), math.nan).double()}, "met NaN scores"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        translator().generate(**{"x": torch.ones(1, 2, 8).double()} | ENDS | options)
