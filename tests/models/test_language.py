from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import harken
from tests.reference import randomized

SIZES = {"dim": 8, "num_layers": 2, "num_heads": 2}
DECODERS = {
    "decoder": lambda: harken.TransformerDecoder(**SIZES, cross_attention=None, positions="rotary"),
    "conformer": lambda: harken.ConformerEncoder(**SIZES, kernel_size=3),
    "lstm": lambda: harken.RecurrentEncoder(hidden_dim=8),
}
each_decoder = pytest.mark.parametrize("kind", DECODERS)


def language_model(kind="decoder", vocab_size=9, **options):
    model = harken.LanguageModel(decoder=DECODERS[kind](), vocab_size=vocab_size, **options)
    return randomized(model).eval()


@each_decoder
def test_logits_depend_on_no_later_token(kind):
    model, tokens = language_model(kind), torch.randint(9, (1, 7))
    assert_close(model(tokens)[:, :4], model(tokens[:, :4]), atol=1e-5, rtol=1e-5)


@each_decoder
@pytest.mark.parametrize("eos", [None, *range(4)])
def test_cached_generation_equals_whole_prefixes(kind, eos):
    model, prompts = language_model(kind, 4), [[0, 3, 1, 2], [0], [2, 2]]
    for prompt, found in zip(prompts, model.generate(prompts, max_length=6, eos=eos), strict=True):
        text, score = [], 0
        while len(text) < 6 and eos not in text:
            best = model(torch.tensor([prompt + text]))[0, -1].log_softmax(0).max(0)
            text, score = [*text, int(best.indices)], score + best.values.item()
        assert found.tokens == [token for token in text if token != eos]
        assert (found.score, found.truncated) == (pytest.approx(score, abs=1e-4), eos not in text)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_samples_follow_the_chosen_distribution(options, expected):
    model = language_model("lstm", 4)
    model.head.weight.data.zero_()
    model.head.bias.data = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()

    def draw():
        generator = torch.Generator().manual_seed(0)
        return model.generate(
            [[0]] * 50, max_length=40, sample=True, generator=generator, **options
        )

    counts = Counter(token for found in draw() for token in found.tokens)
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(expected, abs=0.035)
    assert set(counts) == {token for token in range(4) if expected[token]}
    assert draw() == draw()


def test_tied_weights_stay_tied_when_saved(tmp_path):
    harken.save(model := language_model(tie_embeddings=True), tmp_path)
    loaded = harken.load(tmp_path)
    assert loaded.head.weight is loaded.embedding.table.weight
    assert loaded.generate([[0]], max_length=5) == model.generate([[0]], max_length=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": [[0], []]}, r"prompts\[1\] is empty"),
        ({"prompts": [[9]]}, "tokens must lie"),
        ({"top_k": 3}, "sample=True"),
        ({"sample": True, "top_p": 0}, "top_p must"),
        ({"temperature": 0}, "temperature must"),
        ({"eos": 9}, "eos must"),
    ],
)
def test_bad_calls_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        language_model().generate(**{"prompts": [[0]], "max_length": 2} | options)


@pytest.mark.parametrize("marks", [{}, {"bos": 0}, {"bos": 0, "eos": 7}])
def test_a_scorers_marks_must_be_tokens_of_its_model(marks):
    scorers = [harken.LanguageModelScorer(language_model("lstm", 4), **marks)]
    with pytest.raises(ValueError, match="bos= and eos="):
        harken.ctc_search(torch.zeros(1, 3, 5), blank=4, scorers=scorers)
