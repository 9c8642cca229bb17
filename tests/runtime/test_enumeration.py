"""With all beams kept, each search finds what trying every text finds."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

import harken
from tests.models.test_language import language_model
from tests.reference import randomized

TEXTS = [list(text) for n in range(5) for text in product((1, 2), repeat=n)]
fusions = pytest.mark.parametrize("lm", [None, "decoder", "lstm"])
seeds = pytest.mark.parametrize("seed", range(3))


def fused(kind, seed):
    """Scorers, and what they should add for a text. The language model's boundary is 3."""
    torch.manual_seed(seed)
    if kind is None:
        return [], lambda text: 0
    model = language_model(kind, 4)

    def gain(text):
        logits = model(torch.tensor([[3, *text]]))[0] / 2
        return (
            0.8 * len(text)
            - 0.6 * F.cross_entropy(logits, torch.tensor([*text, 3]), reduction="sum").item()
        )

    options = {"weight": 0.6, "bos": 3, "eos": 3, "temperature": 2, "token_bonus": 0.8}
    return [harken.LanguageModelScorer(model, **options)], gain


def assert_finds_the_best(found, score, longest=4):
    scores = {tuple(text): score(text) for text in TEXTS if len(text) <= longest}
    possible = {text: value for text, value in scores.items() if value > -torch.inf}
    short = {tuple(h.tokens): h.score for h in found if len(h.tokens) <= longest}
    assert short == pytest.approx(possible, abs=1e-4)
    assert tuple(found[0].tokens) == max(scores, key=scores.get)


def ctc_score(logits, text):
    scores = logits.log_softmax(1)[:, None]
    return -F.ctc_loss(
        scores, torch.tensor([text]).long(), [len(logits)], [len(text)], reduction="sum"
    ).item()


@seeds
@fusions
def test_ctc_search(lm, seed):
    (scorers, gain), items = fused(lm, seed), [torch.randn(n, 3) for n in (4, 1, 3)]
    results = harken.ctc_search(harken.pack(items), beams=31, n_best=31, scorers=scorers)
    for logits, found in zip(items, results, strict=True):
        assert_finds_the_best(found, lambda text, x=logits: ctc_score(x, text) + gain(text))


@seeds
@fusions
@pytest.mark.parametrize("durations", [(), (0, 1, 2), (1, 2)], ids=str)
def test_transducer_search(durations, lm, seed):
    (scorers, gain), items = fused(lm, seed), [torch.randn(n, 4) for n in (2, 1)]
    options = {"vocab_size": 3, "durations": durations, "max_tokens_per_frame": 3}
    model = randomized(
        harken.Transducer(encoder=harken.RecurrentEncoder(hidden_dim=4), **options)
    ).eval()
    results = model.generate(harken.pack(items), beams=400, n_best=400, scorers=scorers)
    for x, found in zip(items, results, strict=True):

        def score(text, x=x):
            lattice = model(x[None], targets=[text])
            loss = harken.transducer_loss(lattice, reduction="sum", skip_impossible=True).item()
            return gain(text) - loss if loss else -torch.inf

        assert_finds_the_best(found, score, longest=3)


def test_a_ctc_head_joins_a_transducers_search():
    model = randomized(
        harken.Transducer(encoder=harken.RecurrentEncoder(hidden_dim=4), vocab_size=3)
    ).eval()
    head, x = harken.Linear(4, 3), torch.randn(1, 3, 4)
    logits = head(model.acoustic_model()(x)[0][0])

    def score(text):
        loss = harken.transducer_loss(model(x, targets=[text]), reduction="sum").item()
        return 0.3 * ctc_score(logits, text) - 0.7 * loss

    (found,) = model.generate(x, beams=99, n_best=99, scorers=[harken.CTCPrefixScorer(head)])
    assert_finds_the_best(found, score)


@seeds
@fusions
def test_attention_search(lm, seed):
    scorers, gain = fused(lm, seed)
    sizes = {"dim": 4, "num_layers": 1, "num_heads": 2}
    parts = {
        "encoder": harken.TransformerEncoder(**sizes),
        "decoder": harken.TransformerDecoder(**sizes),
    }
    model, x = (
        randomized(harken.SequenceToSequence(**parts, vocab_size=3)).eval(),
        torch.randn(1, 5, 4),
    )

    def score(text):
        logits = model(x, targets=[[0, *text]]).values / 1.5
        return (
            gain(text) - F.cross_entropy(logits, torch.tensor([*text, 0]), reduction="sum").item()
        )

    options = {"bos": 0, "eos": 0, "max_length": 4, "length_penalty": 0, "temperature": 1.5}
    (found,) = model.generate(x, beams=48, n_best=48, scorers=scorers, **options)
    assert_finds_the_best(found, score)


def test_ctc_search_times_its_tokens_and_takes_empty_items():
    path = torch.tensor([0, 1, 1, 0, 1, 2, 2, 2, 0])
    logits = (F.one_hot(path) * 0.85 + 0.05).log()
    (best,), (empty,) = harken.ctc_search(harken.pack([logits, logits[:0]]), beams=4)
    assert (best.tokens, best.spans) == ([1, 1, 2], [(1, 3), (4, 5), (5, 8)])
    assert best.confidences == pytest.approx([0.9] * 3)
    assert empty == harken.Hypothesis([], 0.0)


def test_a_scorer_that_does_not_take_grown_is_named():
    class Flat(harken.Scorer):
        def start(self, memory, beams):
            return self

        def step(self, tokens, candidates):
            return torch.zeros(candidates.shape)

    with pytest.raises(TypeError, match=r"Flat\.step must take \(tokens, candidates, grown\)"):
        harken.ctc_search(torch.zeros(1, 2, 3), scorers=[Flat()])
