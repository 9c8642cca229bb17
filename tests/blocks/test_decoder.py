import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import harken
from harken import Window
from tests import reference
from tests.layers.test_attention import each_scheme, frames


def decoder(**options):
    module = harken.TransformerDecoder(dim=8, num_layers=2, num_heads=2, **options)
    return reference.randomized(module.double())


def decoded(module, positions, x, memory, norm_first=True, own=(), cross=()):
    """Vaswani et al. (2017), figure 1. ``own`` and ``cross`` are a mask and a bias each."""
    if positions == "sinusoidal":
        x = x + torch.stack([reference.sinusoid(time, 8) for time in range(len(x))])
    if positions == "learned":
        x = x + module.positions.embedding.weight[: len(x)]
    inner = positions if positions in ("relative", "rotary") else None
    parts = {
        "attention": lambda a, x: reference.attention(a, inner, x, None, Window.causal(), *own)[0],
        "cross_attention": lambda a, x: reference.attention(a, None, x, memory, None, *cross)[0],
        "feed_forward": lambda layer, x: layer.project(layer.expand(x).relu()),
    }
    for block in module.blocks:
        for name, part in parts.items():
            layer, norm = getattr(block, name), getattr(block, f"{name}_norm")
            x = x + part(layer, norm(x)) if norm_first else norm(x + part(layer, x))
    return module.norm(x) if norm_first else x


@each_scheme
@pytest.mark.parametrize("norm_first", [True, False])
def test_equals_the_paper(positions, norm_first):
    module = decoder(positions=positions, norm_first=norm_first, memory_dim=6)
    items, memories = frames(5, 1, 3), frames(2, 7, 0, dim=6)
    y = module(harken.pack(items), memory=harken.pack(memories))
    pairs = zip(items, memories, strict=True)
    assert_close(y.unbind(), [decoded(module, positions, *pair, norm_first) for pair in pairs])


@each_scheme
@pytest.mark.parametrize("feed_forward", [harken.FeedForward, harken.ConvolutionalFeedForward])
def test_a_frame_changes_no_earlier_output(positions, feed_forward):
    module = decoder(positions=positions, feed_forward=feed_forward)
    x, memory = torch.randn(2, 1, 14, 8, dtype=torch.float64)
    changed = x.clone()
    changed[0, 10] = torch.randn(8)
    difference = (module(x, memory=memory) - module(changed, memory=memory))[0].abs().amax(1)
    assert difference[:10].max() == 0
    assert difference[10:].min() > 0


@pytest.mark.parametrize("axes", [(), (2,), (2, 2)])
def test_masks_and_biases_reach_their_own_attention_in_every_block(axes):
    module, items, memories = decoder(positions="relative"), frames(4, 2), frames(3, 6)
    own, cross = (
        (torch.rand(*axes, 4, keys) > 0.4, torch.randn(*axes, 4, keys).double()) for keys in (4, 6)
    )
    options = dict(zip(("mask", "bias", "memory_mask", "memory_bias"), own + cross, strict=True))
    y = module(harken.pack(items), memory=harken.pack(memories), **options).unbind()
    for item in range(2):
        pairs = ([t[item] if axes else t for t in pair] for pair in (own, cross))
        expected = decoded(module, "relative", items[item], memories[item], True, *pairs)
        assert_close(y[item], expected)


def test_a_hidden_memory_frame_gets_no_weight_however_large_its_score():
    module, (x, memory) = decoder(), torch.randn(2, 1, 4, 8, dtype=torch.float64)
    memory[0, 2] *= 1e5
    with harken.record(module) as recording:
        y = module(x, memory=memory, memory_mask=(torch.arange(4) != 2)[None])
    assert recording.attention["blocks.1.cross_attention"][..., 2].eq(0).all()
    assert_close(y, module(x, memory=memory[:, [0, 1, 3]]))


def test_blocks_start_with_different_weights():
    first, second = harken.TransformerDecoder(dim=8, num_layers=2, num_heads=2).blocks
    for ours, theirs in zip(first.parameters(), second.parameters(), strict=True):
        assert ours.dim() == 1 or not torch.equal(ours, theirs)


def test_bad_input_is_named():
    module, x = decoder(), torch.ones(2, 3, 8).double()
    with pytest.raises(TypeError, match="needs memory="):
        module(x)
    with pytest.raises(TypeError, match="memory_mask must be a boolean"):
        module(x, memory=x, memory_mask=torch.ones(3, 3))
    with pytest.raises(ValueError, match=r"memory_bias must be \[3, 3\]"):
        module(x, memory=x, memory_bias=torch.ones(3, 4))
    with pytest.raises(ValueError, match="'rotary'"):
        decoder(positions="rotery")


@pytest.mark.parametrize("wrap", [lambda block: block, checkpoint_wrapper])
def test_a_block_without_a_memory_passes_it_by(wrap):
    blocks = harken.FeedForward(dim=8), harken.MultiHeadAttention(dim=8, memory_dim=6, num_heads=2)
    x, memory = torch.randn(2, 5, 8), torch.randn(2, 9, 6)
    assert_close(
        harken.CrossStack(map(wrap, blocks))(x, memory=memory),
        blocks[1](blocks[0](x), memory=memory),
    )
