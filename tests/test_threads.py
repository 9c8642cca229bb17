"""Threads that share a model, or the process, do not disturb each other."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from tests.reference import randomized

SIZES = {"dim": 8, "num_layers": 2, "num_heads": 2, "dropout": 0.5}


class Noisy(harken.SequenceModule):
    """A user's block, which reaches its dropout in every way that Python offers."""

    def __init__(self):
        super().__init__()
        self.input_dim, self.dropout = 8, nn.Dropout(0.5)
        self.steps = [self.dropout, self.own, partial(self.own, p=0.2), lambda x: self.own(x)]

    def own(self, x, p=0.5):
        return nn.functional.dropout(x, p, self.training)

    def compute(self, x, context):
        return x.map(self.dropout, *self.steps)


def encoder():
    compiled = torch.compile(harken.FeedForward(dim=8, dropout=0.5), backend="eager")
    blocks = [harken.ConformerEncoder(**SIZES), Noisy(), compiled]
    return randomized(harken.Stack(blocks, window=harken.Window.chunked(4, 1)))


def search(model, x):
    scorer = harken.CTCPrefixScorer(model.ctc)
    results = model.generate(x, bos=0, eos=1, beams=2, max_length=6, scorers=[scorer])
    return [best.tokens for (best,) in results]


def speller():
    decoder = harken.TransformerDecoder(**SIZES)
    model = harken.SequenceToSequence(encoder=encoder(), decoder=decoder, vocab_size=9)
    model.ctc = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 9))
    return randomized(model)


def watch_mode(model):
    """List whether the whole model was in training mode, each time that its first norm ran."""
    seen = []
    norm = next(part for part in model.modules() if isinstance(part, nn.LayerNorm))
    norm.register_forward_hook(lambda *_: seen.append(all(m.training for m in model.modules())))
    return seen


def test_searches_in_threads_on_a_model_in_training_mode():
    model, inputs = speller(), torch.randn(24, 1, 12, 8)
    serial = [search(model, x) for x in inputs]
    modes = watch_mode(model.train())
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(partial(search, model), inputs)) == serial
    assert modes == [True] * len(inputs)


@pytest.mark.parametrize("made_in_training", [False, True])
def test_stream_steps_in_threads_on_a_model_in_training_mode(made_in_training):
    model, inputs = encoder(), torch.randn(24, 1, 8, 8)
    serial = [model(x)[0] for x in inputs]
    live = harken.stream(model.train(made_in_training))
    modes = watch_mode(model.train())
    with ThreadPoolExecutor(8) as pool:
        steps = pool.map(lambda x: live.step(harken.pack(x))[0].values, inputs)
        assert_close(list(steps), serial, atol=1e-5, rtol=1e-5)
    assert modes == [True] * len(inputs)


def test_a_search_in_training_mode_is_recorded():
    model = speller().train()
    with harken.record(model) as recording:
        search(model, torch.randn(1, 12, 8))
    assert recording.attention["encoder.blocks.0.blocks.1.attention"].shape == (1, 2, 12, 12)


def test_a_stream_follows_changes_to_a_model_in_training_mode():
    model, x = harken.Stack([harken.FeedForward(dim=8, dropout=0.5)]), torch.randn(1, 3, 8)
    live = harken.stream(model)
    model.blocks[0].activation = nn.Tanh()
    assert_close(live.push(x), model.eval()(x))


def test_a_scorer_is_copied_only_to_spare_it_the_models_dropout():
    class Counting(harken.Scorer):
        def __init__(self, part):
            self.part, self.modes = part, []

        def start(self, memory, beams):
            self.modes.append(self.part.training)
            self.started = True
            return harken.CTCPrefixScorer(nn.Identity()).start(memory, beams)

    model = speller().train()
    shared, own = Counting(model.ctc), Counting(nn.Dropout())
    model.generate(torch.randn(1, 4, 8), bos=0, eos=1, scorers=[shared, own])
    assert (shared.modes, own.modes, own.started) == ([False], [True], True)


def overlap(first, second, inside=lambda: None):
    """Enter two blocks in two threads, and leave the first one first."""
    entered, left = threading.Event(), threading.Event()

    def other():
        with second():
            entered.set()
            left.wait()
            return inside()

    with ThreadPoolExecutor(1) as pool:
        try:
            with first():
                future = pool.submit(other)
                entered.wait()
                own = inside()
        finally:
            left.set()
        return own, future.result()


def test_overlapping_recordings_leave_compilation_on():
    graphs, layer = [], harken.FeedForward(dim=8)
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(1) or graph)
    recording = partial(harken.record, layer)
    overlap(recording, recording, lambda: compiled(torch.ones(1)))
    assert not graphs
    compiled(torch.ones(1))
    assert graphs


def test_overlapping_routes_hold_in_their_threads_and_then_end():
    layer, x = harken.MultiHeadAttention(dim=8, num_heads=2, dropout=0.1), torch.randn(2, 200, 8)

    def on_the_grid():
        try:
            torch.autograd.grad(layer(x, [200, 90]).sum(), layer.key.weight, create_graph=True)
        except RuntimeError:
            return False
        return True

    grid, auto = (partial(harken.attention_route, route) for route in ("grid", "auto"))
    assert overlap(grid, auto, on_the_grid) == (True, False)
    assert not on_the_grid()
