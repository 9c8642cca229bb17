import copy
import pickle

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import harken
from harken import Window
from tests.reference import randomized

KINDS = {
    "recurrent": {},
    "stateless": {"predictor": "stateless", "blank": 6},
    "durations": {"durations": (0, 1, 2, 4), "joiner_dim": 12},
    "attention": {"predictor": harken.TransformerEncoder(dim=6, num_layers=1, num_heads=2)},
}
each_kind = pytest.mark.parametrize("kind", KINDS)
TARGETS = [[5, 1, 1, 2], [], [3, 4]]


def transducer(kind, dim=8):
    encoder = harken.ConformerEncoder(
        dim=dim, num_layers=1, num_heads=2, window=Window.chunked(2, 3)
    )
    frontend = harken.ConvolutionalSubsampling(input_dim=5, dim=dim, factor=2)
    options = copy.deepcopy(KINDS[kind]) | {"max_tokens_per_frame": 3}
    return randomized(
        harken.Transducer(frontend=frontend, encoder=encoder, vocab_size=7, **options)
    ).eval()


def items(*sizes):
    return [3 * torch.randn(n, 5) for n in sizes or (31, 1, 12)]


def greedy(model, x):
    """Each step runs the predictor on the whole prefix. Gives tokens, spans and confidences."""
    frames, found, frame, count = model.acoustic_model()(harken.pack([x])).values, [], 0, 0
    while frame < len(frames):
        prefix = torch.tensor([[model.blank, *(token for token, _, _ in found)]])
        logits = model.joiner(frames[frame] + model.predictor(prefix)[0, -1])
        chance, token = logits[:7].softmax(0).max(0)
        skip = model.durations[logits[7:].argmax()] if model.durations else 0
        if token != model.blank:
            found.append(
                (int(token), (frame, frame + max(skip, 1)), pytest.approx(chance.item(), abs=1e-4))
            )
            count += 1
        if skip or token == model.blank or count == 3:
            frame, count = frame + max(skip, 1), 0
    return found


@each_kind
def test_losses_and_gradients_are_the_same_alone_and_batched(kind):
    model, xs = transducer(kind), items()
    padded = harken.pack(xs).padded()
    padded[1, 1:] = torch.nan
    tokens = torch.tensor([[*t, *[-1] * (4 - len(t))] for t in TARGETS])
    lattice = model(padded, [31, 1, 12], targets=tokens, target_lengths=[4, 0, 2])
    batched = harken.transducer_loss(lattice, reduction="sum")
    lattices = (model(x[None], targets=[t]) for x, t in zip(xs, TARGETS, strict=True))
    alone = sum(harken.transducer_loss(lattice, reduction="sum") for lattice in lattices)
    results = [(y, torch.autograd.grad(y, model.parameters())) for y in (batched, alone)]
    assert_close(*results, atol=1e-4, rtol=1e-4)


@each_kind
def test_greedy_search_equals_a_loop_over_whole_prefixes(kind):
    model, xs = transducer(kind), items(31, 0, 1, 12)
    found = model.train().generate(harken.pack(xs))
    assert model.training
    for x, (best,) in zip(xs, found, strict=True):
        assert list(zip(best.tokens, best.spans, best.confidences, strict=True)) == greedy(
            model.eval(), x
        )
    assert found[0][0].tokens


@each_kind
def test_beam_search_is_the_same_alone_and_batched(kind):
    model, xs = transducer(kind), items(19, 0, 1, 12)
    lm = harken.LanguageModel(decoder=harken.RecurrentEncoder(hidden_dim=4), vocab_size=7)
    options = {"beams": 3, "n_best": 2, "scorers": [harken.LanguageModelScorer(lm, token_bonus=1)]}
    for x, found in zip(xs, model.generate(harken.pack(xs), **options), strict=True):
        (alone,) = model.generate(x[None], **options)
        assert [(h.tokens, h.spans) for h in found] == [(h.tokens, h.spans) for h in alone] != []
        assert [h.score for h in found] == pytest.approx([h.score for h in alone], abs=1e-4)


@each_kind
@pytest.mark.parametrize("piece", [1, 7])
def test_captions_equal_the_offline_search(kind, piece):
    model, (x,) = transducer(kind), items(41)
    captions = harken.Captions(model, "abcdefg")
    expected = "".join("abcdefg"[token] for token in model.generate(x[None])[0][0].tokens)
    for _ in range(2):
        assert "".join(map(captions.push, x.split(piece))) + captions.flush() == expected != ""


@each_kind
def test_it_is_saved_and_pickled(kind, tmp_path):
    model, x = transducer(kind), harken.pack(items())
    harken.save(model, tmp_path)
    for restored in harken.load(tmp_path), pickle.loads(pickle.dumps(model)):
        assert restored.generate(x, beams=2) == model.generate(x, beams=2)


@pytest.mark.parametrize("prepare", [harken.freeze, harken.quantize])
def test_it_is_frozen_and_quantized(prepare):
    encoder = harken.ConformerEncoder(dim=64, num_layers=1, num_heads=2, window=Window.causal())
    model, x = harken.Transducer(encoder=encoder, vocab_size=80).eval(), torch.randn(1, 9, 64)
    fast = prepare(model)
    assert not isinstance(fast.joiner[1], torch.nn.Linear)
    assert_close(*(m(x, targets=[[5, 9]]).scores for m in (fast, model)), atol=0.05, rtol=0)
    captions = harken.Captions(fast, [f"{n} " for n in range(80)])
    assert [*map(int, captions.push(x[0]).split())] == fast.generate(x)[0][0].tokens


def test_its_exported_parts_find_the_same_tokens(tmp_path):
    model, (x,) = transducer("recurrent"), items(23)
    harken.export(model, tmp_path / "parts")
    names = "encoder", "predictor", "joiner"
    encoder, predictor, joiner = (
        onnxruntime.InferenceSession(tmp_path / f"parts/{n}.onnx") for n in names
    )

    def run(session, x, **state):
        return session.run(
            None, {"x": x.numpy(), "lengths": torch.tensor([x.shape[1]]).numpy(), **state}
        )

    state = {
        entry.name: torch.zeros(
            1, *entry.shape[1:], dtype=torch.long if "int" in entry.type else None
        ).numpy()
        for entry in predictor.get_inputs()[2:]
    }
    tokens = []
    prediction, _, *new = run(predictor, torch.tensor([[0]]), **state)
    for frame in run(encoder, x[None])[0][0]:
        for _ in range(3):
            if not (token := int(run(joiner, torch.tensor(prediction + frame))[0].argmax())):
                break
            tokens.append(token)
            state = dict(zip(state, new, strict=True))
            prediction, _, *new = run(predictor, torch.tensor([[token]]), **state)
    assert tokens == model.generate(x[None])[0][0].tokens != []


def test_it_trains_when_compiled():
    model, x = transducer("durations"), harken.pack(items()).padded()

    def gradients(call):
        loss = harken.transducer_loss(call(x, torch.tensor([31, 1, 12]), targets=TARGETS))
        return torch.autograd.grad(loss, model.parameters())

    assert_close(
        gradients(torch.compile(model, backend="aot_eager")), gradients(model), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blank": 7}, "blank must be one of"),
        ({"durations": (0, 2)}, "must hold 1"),
        ({"predictor": "lstm"}, "predictor must be"),
        ({"predictor": harken.TransformerDecoder(dim=8, num_layers=1, num_heads=2)}, "no memory"),
        (
            {"predictor": harken.MultiHeadAttention(dim=8, num_heads=2, window=Window(1, 1))},
            "must predict",
        ),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, harken.Unsupported), match=message):
        harken.Transducer(encoder=harken.RecurrentEncoder(hidden_dim=8), vocab_size=7, **options)
