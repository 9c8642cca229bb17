from functools import partial

import pytest
import torch
from torch.testing import assert_close

import harken
from harken import Window
from tests import reference
from tests.layers.test_attention import POSITIONS, frames
from tests.runtime.test_streaming import Difference

transformer = partial(harken.TransformerDecoder, dim=8, num_layers=2, num_heads=2)


def attention(**options):
    return partial(harken.MultiHeadAttention, **options)


def recurrent(kind, **options):
    return harken.RecurrentDecoder(dim=8, attention=kind(dim=8), **options)


class RunningSum(harken.SequenceModule):
    def compute(self, x, context):
        return x.with_values(torch.cat([item.cumsum(0) for item in x.unbind()]))


CACHED = {
    **{f"{p}": partial(transformer, positions=p) for p in POSITIONS},
    **{
        f"cross {p}": partial(transformer, cross_attention=attention(positions=p))
        for p in POSITIONS[:3]
    },
    "local": partial(transformer, positions="relative", window=Window.causal(3)),
    "shared": lambda: harken.CrossStack([transformer().blocks[0]] * 2),
    "gru": partial(recurrent, harken.LocationAwareAttention),
    "lstm": partial(recurrent, harken.ContentAttention, cell="lstm", num_layers=2),
    "rnn": partial(recurrent, harken.KeyValueAttention, cell="rnn"),
    "convolution": partial(transformer, feed_forward=harken.ConvolutionalFeedForward),
    "lstm block": partial(transformer, feed_forward=lambda: harken.RecurrentEncoder(hidden_dim=8)),
    "gru block": partial(
        transformer, feed_forward=lambda: harken.RecurrentEncoder(hidden_dim=8, cell="gru")
    ),
    "extra key": partial(transformer, attention=attention(learned_key=True), positions="relative"),
    "value convolution": partial(transformer, attention=attention(value_kernel_size=3)),
    "step attention": partial(transformer, cross_attention=harken.LocationAwareAttention),
    "user's history": partial(transformer, feed_forward=Difference),
}
UNCACHED = {
    "chunks": partial(transformer, window=Window.chunked(2)),
    "ends with its memory": partial(
        transformer, cross_attention=attention(positions="rotary", align="end")
    ),
    "user's block": partial(transformer, feed_forward=lambda: RunningSum()),
}


@torch.no_grad()
def follow(decoder, steps, beams, sizes=(5, 0, 9), items=(2, 0), **options):
    """Step, with random parents and items, and compare with whole prefixes. Count the rows run."""
    decoder, memories = reference.randomized(decoder.double()), frames(*sizes)
    decoding = harken.Decoding(decoder, harken.pack(memories), beams=beams, **options)
    prefixes, rows = torch.zeros(len(sizes), beams, 0, 8, dtype=torch.float64), []
    decoder.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0].values)))
    for time in range(steps):
        x = torch.randn(len(memories), beams, 8, dtype=torch.float64)
        y, last_rows = decoding.step(x), rows[-1]
        prefixes = torch.cat([prefixes, x[:, :, None]], 2)
        if time % 8 == 0 or time == steps - 1:
            memory = harken.pack([m for m in memories for _ in range(beams)])
            whole = decoder(harken.pack(prefixes.flatten(0, 1)), memory=memory)
            assert_close(y.flatten(0, 1), whole.padded()[:, -1])
        kept = list(items) if time == steps // 2 else None
        if kept:
            memories, prefixes = [memories[item] for item in kept], prefixes[kept]
        parents = torch.randint(beams, (len(memories), beams))
        decoding.select(parents, kept)
        prefixes = torch.stack([old[p] for old, p in zip(prefixes, parents, strict=True)])
    return last_rows


@pytest.mark.parametrize("name", CACHED)
@pytest.mark.parametrize("beams", [1, 3])
def test_a_step_runs_one_row_per_hypothesis_and_equals_the_whole_prefix(name, beams):
    assert follow(CACHED[name](), steps=43, beams=beams) == 2 * beams


@pytest.mark.parametrize("name", UNCACHED)
def test_a_decoder_that_cannot_be_cached_runs_whole_prefixes(name):
    assert follow(UNCACHED[name](), steps=5, beams=2) == 2 * 2 * 5


@pytest.mark.parametrize("name", ["cross relative", "gru", "convolution"])
@pytest.mark.parametrize("items", [(3, 1, 0), (4, 2), (1, 1, 0, 0, 3, 2, 2)])
def test_items_in_length_groups_leave_and_repeat(name, items):
    sizes = (5, 3000, 9, 2, 7)
    assert harken.core.groups.length_groups(harken.pack(frames(*sizes)).layout, slack=3)
    follow(CACHED[name](), steps=6, beams=2, sizes=sizes, items=items)


@pytest.mark.parametrize(
    "make",
    [
        partial(transformer, cross_attention=None, positions="rotary"),
        partial(harken.ConformerEncoder, dim=8, num_layers=1, num_heads=2, window=Window.causal()),
        partial(harken.RecurrentEncoder, hidden_dim=8),
    ],
)
def test_a_decoder_needs_no_memory(make):
    decoder, x = reference.randomized(make().double()), torch.randn(2, 3, 20, 8).double()
    expected, rows = decoder(x.flatten(0, 1)).view_as(x), set()
    decoder.register_forward_pre_hook(lambda _, inputs: rows.add(len(inputs[0].values)))
    decoding = harken.Decoding(decoder, beams=3)
    assert_close(torch.stack([decoding.step(frames) for frames in x.unbind(2)], 2), expected)
    assert rows == {6}


def test_the_cache_can_be_turned_off():
    assert follow(transformer(), steps=5, beams=2, cache=False) == 2 * 2 * 5


def test_the_memory_is_projected_once_for_all_steps_and_beams():
    decoder, rows = transformer().eval(), []
    key = decoder.blocks[0].cross_attention.key
    key.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    decoding = harken.Decoding(decoder, torch.randn(2, 9, 8), [9, 4], beams=3)
    for _ in range(3):
        decoding.step(torch.randn(2, 3, 8))
    assert rows == [13]


@pytest.mark.parametrize("name", ["relative", "gru"])
@pytest.mark.parametrize("cache", [True, False])
def test_a_step_on_no_items(name, cache):
    decoding = harken.Decoding(CACHED[name]().eval(), torch.randn(1, 4, 8), beams=2, cache=cache)
    decoding.step(torch.randn(1, 2, 8))
    decoding.select(torch.zeros(0, 2, dtype=torch.long), [])
    assert decoding.step(torch.randn(0, 2, 8)).shape == (0, 2, 8)


def test_training_mode_is_refused():
    with pytest.raises(ValueError, match=r"Call \.eval\(\)"):
        harken.Decoding(transformer(), torch.randn(1, 4, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.step(torch.ones(2, 8)), r"x must be \[items, beams, \.\.\.\] = \[2, 2\]"),
        (lambda d: d.step(torch.ones(2, 2).long()), "To step on tokens"),
        (lambda d: d.select(torch.zeros(1, 2).long()), r"parents must be \[items, beams\]"),
        (lambda d: d.select(torch.zeros(2, 2)), "parents must hold integer"),
        (lambda d: d.select(torch.tensor([[0, 2]]), [0]), "parents must hold .* 0 to 1, got 2"),
        (lambda d: d.select(torch.tensor([[0, 1]]), [2]), "items must hold .* 0 to 1, got 2"),
        (lambda d: d.select(torch.zeros(2, 2).long(), [True, False]), "items must hold integer"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(call, message):
    decoder, memory, x = transformer().eval(), torch.randn(2, 4, 8), torch.randn(2, 2, 8)
    decoding = harken.Decoding(decoder, memory, beams=2)
    with pytest.raises((TypeError, ValueError), match=message):
        call(decoding)
    assert_close(decoding.step(x)[:, :1], decoder(x[:, :1], memory=memory))


class _MixedMemory(harken.CrossModule):
    def __init__(self, *, mixer=None, mask=None):
        super().__init__()
        self.attention = harken.MultiHeadAttention(dim=8, num_heads=2)
        self.mixer, self.mask = mixer, mask

    def compute(self, x, memory, context):
        memory = memory if self.mixer is None else self.mixer(memory, context=context)
        return self.attention(x, memory=memory, mask=self.mask, context=context)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"mixer": harken.Convolution(dim=8, kernel_size=3, causal=True)},
        lambda: {"mixer": harken.RecurrentEncoder(hidden_dim=8)},
        lambda: {"mixer": harken.MultiHeadAttention(dim=8, num_heads=2)},
        lambda: {"mask": (torch.arange(6) < 3)[None]},
    ],
    ids=["convolution", "lstm", "attention", "mask"],
)
def test_a_block_that_mixes_or_masks_its_memory_steps_as_it_runs_whole(options, beams):
    decoder = harken.TransformerDecoder(
        dim=8, num_layers=1, num_heads=2, cross_attention=lambda: _MixedMemory(**options())
    ).eval()
    memory, x = torch.randn(2, 6, 8), torch.randn(2, beams, 5, 8)
    decoding = harken.Decoding(decoder, memory, beams=beams)
    stepped = torch.stack([decoding.step(frames) for frames in x.unbind(2)], 2)
    whole = decoder(x.flatten(0, 1), memory=memory.repeat_interleave(beams, 0))
    assert_close(stepped.flatten(0, 1), whole)


def test_a_model_that_subsamples_is_sent_to_stream():
    with pytest.raises(ValueError, match=r"harken\.stream"):
        harken.Decoding(harken.ConvolutionalSubsampling(input_dim=8, dim=8).eval())


def test_items_can_be_dropped_after_a_step_in_inference_mode():
    decoder = harken.TransformerDecoder(dim=8, num_layers=1, num_heads=2).eval()
    memory, x = torch.randn(2, 6, 8), torch.randn(2, 2, 8)
    decoding = harken.Decoding(decoder, memory)
    with torch.inference_mode():
        decoding.step(x[:, :1])
    decoding.select(torch.tensor([[0]]), items=[1])
    assert_close(decoding.step(x[1:, 1:]), decoder(x[1:], memory=memory[1:])[:, 1:])
