import copy

import pytest
import torch
from torch.testing import assert_close

import harken
from harken import Window
from tests import reference

POSITIONS = ["relative", "rotary", "sinusoidal", "learned", None]
each_scheme = pytest.mark.parametrize("positions", POSITIONS)


def attention(positions=None, **options):
    limit = {"max_length": 16} if positions == "learned" else {}
    layer = harken.MultiHeadAttention(dim=8, num_heads=2, positions=positions, **limit, **options)
    return reference.randomized(layer.double())


def frames(*sizes, dim=8):
    return [torch.randn(n, dim, dtype=torch.float64) for n in sizes]


def assert_float32_gives(expected, layer, *batches, **options):
    """The kernels take no float64."""
    x, *memory = (harken.pack(items).to(torch.float32) for items in batches)
    options |= dict(zip(("memory", "memory_values"), memory, strict=False))
    y = copy.deepcopy(layer).float()(x, **options)
    assert_close(y.to(torch.float64).unbind(), expected, atol=2e-5, rtol=2e-5)


@each_scheme
@pytest.mark.parametrize("window", [None, Window.causal(), Window(2, 1), Window.chunked(3, 1)])
def test_self_attention_equals_the_papers(positions, route, window):
    layer, items = attention(positions), frames(9, 0, 1, 5)
    y = layer(harken.pack(items), window=window)
    expected = [reference.attention(layer, positions, x, window=window)[0] for x in items]
    assert_close(y.unbind(), expected)
    assert_float32_gives(expected, layer, items, window=window)


@each_scheme
def test_cross_attention_equals_the_papers(positions, route):
    layer, items, memories = attention(positions), frames(7, 6, 2, 0), frames(12, 3, 0, 4)
    y = layer(harken.pack(items), memory=harken.pack(memories))
    pairs = zip(items, memories, strict=True)
    expected = [reference.attention(layer, positions, *pair)[0] for pair in pairs]
    assert_close(y.unbind(), expected)
    assert_float32_gives(expected, layer, items, memories)


@each_scheme
@pytest.mark.parametrize("shape", [(6, 6), (2, 6, 6), (2, 2, 6, 6), (1, 2, 6, 6), (2, 1, 6)])
def test_masks_biases_and_maps_equal_the_papers(positions, shape):
    layer, items = attention(positions), frames(5, 3)
    mask, bias = torch.rand(shape) > 0.4, torch.randn(shape, dtype=torch.float64)
    originals = mask.clone(), bias.clone()
    call = {"x": harken.pack(items).padded(6), "lengths": [5, 3], "mask": mask, "bias": bias}
    with harken.record(layer) as recording:
        y = layer(**call)
    assert_close(layer(**call), y)
    assert_close((mask, bias), originals)
    for i, x in enumerate(items):
        own = ((t[:, None] if t.dim() == 3 else t).expand(2, 2, 6, 6)[i] for t in (mask, bias))
        expected, weights = reference.attention(layer, positions, x, None, None, *own)
        assert_close(y[i, : len(x)], expected)
        assert_close(recording.attention[""][i, :, : len(x), : len(x)], weights)


def test_the_padding_of_a_bias_is_never_read():
    layer, x = attention(), torch.randn(2, 4, 8, dtype=torch.float64, requires_grad=True)
    clean = torch.randn(2, 4, 4, dtype=torch.float64)
    poisoned = clean.clone()
    poisoned[1, 2:], poisoned[1, :, 2:] = torch.nan, torch.nan
    grads = [torch.autograd.grad(layer(x, [4, 2], bias=b).sum(), x) for b in (clean, poisoned)]
    assert_close(*grads)


@each_scheme
@pytest.mark.parametrize("cross", [False, True])
def test_gradcheck(positions, cross):
    layer = attention(positions, dropout=0.2).train()
    names, weights = zip(*layer.named_parameters(), strict=True)
    x, memory = (torch.randn(2, n, 8, dtype=torch.float64, requires_grad=True) for n in (4, 5))

    def call(x, memory, *weights):
        torch.manual_seed(0)
        options = (
            {"memory": memory, "memory_lengths": [2, 5]} if cross else {"window": Window(2, 1)}
        )
        state = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(layer, state, (x, [4, 3]), options)

    assert torch.autograd.gradcheck(call, (x, memory, *weights), fast_mode=True)


@each_scheme
def test_causal_attention_on_cached_keys_equals_the_uncached(positions, route):
    layer, items = attention(positions, window=Window.causal()), frames(9, 5)
    whole = layer(harken.pack(items)).unbind()
    last = [items[0][-2:], items[1][-3:]]
    assert_float32_gives([whole[0][-2:], whole[1][-3:]], layer, last, items)


def test_a_blocks_window_and_mask_do_not_reach_its_memory():
    class Block(harken.CrossModule):
        def __init__(self):
            super().__init__()
            self.attention = attention()

        def compute(self, x, memory, context):
            return self.attention(x, memory=memory, context=context)

    block, x, memory = Block(), harken.pack(frames(3)), harken.pack(frames(5))
    y = block(x, memory=memory, window=Window.causal(), mask=torch.eye(3).bool())
    assert_close(y.values, block.attention(x, memory=memory).values)
    mask = torch.rand(3, 5) > 0.5
    y = block(x, memory=memory, memory_mask=mask)
    assert_close(y.values, block.attention(x, memory=memory, mask=mask).values)


def test_relative_positions_tell_left_from_right():
    layer = attention("relative")
    with harken.record(layer) as recording:
        layer(torch.ones(1, 7, 8, dtype=torch.float64))
    weights = recording.attention[""][0, :, 3]
    assert (weights[:, 0] - weights[:, 6]).abs().min() > 1e-3


def test_a_memory_of_another_width():
    layer, (x,), (memory,) = attention("relative", memory_dim=5), frames(3), frames(4, dim=5)
    expected, _ = reference.attention(layer, "relative", x, memory)
    assert_close(layer(x[None], memory=memory[None])[0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": torch.ones(3, 4, 8).double()}, "memory must have one item for each"),
        ({"memory": torch.ones(2, 4, 7).double()}, r"memory must be \[batch, time, 8\]"),
        ({"memory": torch.ones(2, 4, 8).double(), "memory_lengths": [5, 1]}, r"memory_lengths\[0"),
        ({"memory_lengths": [1, 1]}, "need memory="),
    ],
)
def test_a_bad_memory_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attention()(torch.ones(2, 3, 8).double(), **options)
