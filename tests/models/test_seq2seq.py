import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from tests import reference

SIZES = {"dim": 8, "num_layers": 1, "num_heads": 2}
transformer = partial(harken.TransformerDecoder, **SIZES)
ENDS = {"bos": 0, "eos": 1}


def translator(**parts):
    usual = {
        "encoder": harken.TransformerEncoder(**SIZES),
        "decoder": transformer(),
        "vocab_size": 6,
    }
    return reference.randomized(harken.SequenceToSequence(**usual | parts))


def test_every_form_of_targets_gives_the_parts_in_a_row():
    source = harken.ConvolutionalSubsampling(input_dim=5, dim=8, factor=2)
    model, x = translator(source=source, target=nn.Embedding(6, 8)), torch.randn(2, 9, 5)
    lists, padded = [[0, 3, 2], [0]], torch.tensor([[0, 3, 2, -1], [0, -1, -1, -1]])
    memory = model.encoder(source(harken.pack(x, [4, 9])))
    tokens = harken.pack(padded, [3, 1])
    expected = model.decoder(tokens.map(model.target), memory=memory).map(model.head)
    assert_close(model(x, [4, 9], targets=lists).unbind(), expected.unbind())
    assert_close(model(x, [4, 9], targets=tokens).unbind(), expected.unbind())
    assert_close(model(x, [4, 9], targets=padded, target_lengths=[3, 1]), expected.padded(4))
    memory, lengths = model.encode(x, [4, 9])
    halves = model.decode(padded, [3, 1], memory=memory, memory_lengths=lengths)
    assert_close(halves, expected.padded(4))


def test_without_a_vocabulary_it_maps_frames_to_states():
    model = translator(vocab_size=None, target=nn.Linear(3, 8))
    x, targets = torch.randn(2, 5, 8), torch.randn(2, 4, 3)
    expected = model.decoder(model.target(targets), memory=model.encoder(x))
    assert_close(model(x, targets=targets), expected)
    with pytest.raises(ValueError, match="generate needs logits"):
        model.generate(x, **ENDS)


def test_a_window_applies_to_the_encoder_only():
    model, x, targets = translator(), torch.randn(1, 5, 8), torch.randint(6, (1, 4))
    window = harken.Window(1, 1)
    expected = model.decode(targets, memory=model.encoder(x, window=window))
    assert_close(model(x, targets=targets, window=window), expected)


@pytest.mark.parametrize(
    "decoder",
    [
        transformer,
        lambda: harken.CrossStack(transformer().blocks),
        lambda: harken.RecurrentDecoder(dim=8, attention=harken.ContentAttention(dim=8)),
    ],
)
def test_a_target_module_cannot_see_the_tokens_to_predict(decoder):
    layers = harken.Embedding(vocab_size=6, dim=8), harken.Convolution(dim=8, kernel_size=3)
    model, x = translator(decoder=decoder(), target=nn.Sequential(*layers)), torch.randn(1, 5, 8)
    first, second = (model(x, targets=[[0, 2, last]]).values for last in (3, 4))
    assert_close(first[:2], second[:2])


def test_tied_embeddings_are_one_weight_with_both_gradients():
    tied = copy.deepcopy(translator(tie_embeddings=True)).double()
    assert tied.head.weight is tied.target.table.weight
    apart = copy.deepcopy(tied)
    apart.head.weight = nn.Parameter(apart.head.weight.detach().clone())
    x = torch.randn(1, 5, 8).double()
    for model in (tied, apart):
        model(x, targets=[[0, 3, 2]]).values.square().sum().backward()
    assert_close(tied.head.weight.grad, apart.head.weight.grad + apart.target.table.weight.grad)


def test_generate_searches_in_eval_mode_and_leaves_the_model_trainable():
    model, x = (
        translator(decoder=transformer(positions="relative")),
        harken.pack(torch.ones(2, 3, 8)),
    )
    with torch.inference_mode():
        expected = model.generate(x, beams=2, **ENDS)
    model.train().encoder.eval()
    assert model.generate(x, beams=2, **ENDS) == expected
    assert (model.decoder.blocks[0].training, model.encoder.training) == (True, False)
    model(x, targets=[[0, 2], [0]]).values.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_search_in_low_precision(dtype, autocast):
    model, x = translator(decoder=transformer(positions="relative")), torch.randn(2, 5, 8)
    options = {"lengths": [5, 2], "beams": 3, "min_length": 3, "max_length": 3, **ENDS}
    expected = [best.score for (best,) in model.generate(x, **options)]
    if not autocast:
        model, x = model.to(dtype), x.to(dtype)
    with torch.autocast(torch.get_default_device().type, dtype, enabled=autocast):
        scores = [best.score for (best,) in model.generate(x, **options)]
    assert scores == pytest.approx(expected, abs=0.1)


def test_learned_positions_limit_the_search():
    model = translator(decoder=transformer(positions="learned", max_length=5))
    nn.init.constant_(model.head.bias[1:2], -100)
    ((best,),) = model.generate(torch.randn(1, 9, 8), **ENDS)
    assert (len(best.tokens), best.truncated) == (4, True)
    with pytest.raises(ValueError, match="learned positions allow 4"):
        model.generate(torch.randn(1, 9, 8), max_length=5, **ENDS)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"decoder": harken.TransformerEncoder(**SIZES)}, "decoder must be a CrossModule"),
        ({"decoder": transformer(memory_dim=4)}, "with memory_dim=8"),
        ({"source": nn.Linear(3, 4)}, "source gives 4 features, but encoder takes 8"),
        ({"source": nn.Conv1d(8, 8, 3)}, "source holds a Conv1d"),
        ({"target": nn.Embedding(7, 8), "tie_embeddings": True}, r"got \[\[7, 8\]\]"),
        ({"vocab_size": None, "tie_embeddings": True}, "tie_embeddings needs"),
    ],
)
def test_parts_that_do_not_fit_are_refused_when_built(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        translator(**parts)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"targets": [[0]]}, "targets must have one item for each of the 2 in x, got 1"),
        ({"targets": [0, 2]}, "targets must hold a list of integers for each item"),
        ({"targets": torch.tensor([[0, 2], [0, -100]])}, "pass the lengths"),
        ({"targets": torch.zeros(2, 2).long(), "target_lengths": [3, 1]}, r"target_lengths\[0\]"),
    ],
)
def test_bad_targets_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        translator()(torch.ones(2, 3, 8), **call)


def test_dropping_items_in_inference_mode_leaves_the_memory_alone():
    decoder = harken.RecurrentDecoder(dim=8, attention=harken.ContentAttention(dim=8)).eval()
    with torch.inference_mode():
        memory = torch.randn(2, 3, 8)
        original, decoding = memory.clone(), harken.Decoding(decoder, memory)
        decoding.step(torch.randn(2, 1, 8))
        decoding.select(torch.tensor([[0]]), items=[1])
    assert torch.equal(memory, original)
