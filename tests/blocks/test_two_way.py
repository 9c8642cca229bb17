from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from tests import reference
from tests.layers.test_nystrom import expect, items, nystrom
from tests.reference import randomized


def build(**options):
    return randomized(harken.TwoWayAttention(dim=8, **options)).double()


def run(layer, xs, memories, **options):
    """Each item's ``(x, memory, y, z)``."""
    y, z = layer(harken.pack(xs), memory=harken.pack(memories), **options)
    return zip(xs, memories, y.unbind(), z.unbind(), strict=True)


@pytest.mark.parametrize("num_heads", [1, 2])
def test_each_side_attends_to_the_other_and_keeps_its_length_and_width(num_heads):
    layer = build(memory_dim=6, num_heads=num_heads, norm=nn.LayerNorm)
    for x, m, y, z in run(layer, items(3, 7, 2), items(9, 1, 0, dim=6)):
        assert_close(y, x + layer.norm(reference.attention(layer.attention, None, x, m)[0]))
        back = reference.attention(layer.memory_attention, None, m, x)[0]
        assert_close(z, m + layer.memory_norm(back))


def test_inner_and_output_widths_may_differ_and_each_output_has_its_inputs_form():
    layer = build(memory_dim=6, num_heads=2, head_dim=5, output_dim=3, residual=False)
    x, m = items(4)[0], items(7, dim=6)[0]
    y, z = layer(x[None], memory=harken.pack([m]))
    assert_close(y[0], reference.attention(layer.attention, None, x, m)[0])
    assert_close(z.values, reference.attention(layer.memory_attention, None, m, x)[0])


def test_a_mask_and_a_bias_are_transposed_for_the_way_back():
    layer, (x, m) = build(num_heads=2, residual=False), items(4, 6)
    mask, bias = torch.rand(4, 6) > 0.5, torch.randn(4, 6).double()
    ((*_, y, z),) = run(layer, [x], [m], mask=mask, bias=bias)
    assert_close(y, reference.attention(layer.attention, None, x, m, None, mask, bias)[0])
    back = reference.attention(layer.memory_attention, None, m, x, None, mask.T, bias.T)
    assert_close(z, back[0])


def test_nystrom_runs_both_ways():
    layer = build(num_heads=2, attention=nystrom)
    for x, m, y, z in run(layer, items(9, 3), items(14, 7)):
        assert_close(y, x + expect(layer.attention, x, m)[0])
        assert_close(z, m + expect(layer.memory_attention, m, x)[0])


def test_the_value_convolution_needs_equal_lengths():
    layer = build(attention=partial(harken.MultiHeadAttention, value_kernel_size=3))
    one_way = layer.attention
    for x, m, y, _ in run(layer, items(5, 2), items(5, 2)):
        kernels = one_way.value_convolution.weight.expand(8, 1, 3)
        nearby = reference.depthwise(one_way.value(m), kernels, 0, 1) @ one_way.output.weight.T
        assert_close(y, x + reference.attention(one_way, None, x, m)[0] + nearby)
    with pytest.raises(ValueError, match="same lengths"):
        run(layer, items(5, 2), items(2, 5))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="residual=False"):
        build(output_dim=3)
    with pytest.raises(ValueError, match="memory"):
        run(build(memory_dim=6), items(3), items(3))
    with pytest.raises(ValueError, match="memory"):
        run(build(), items(3), items(3, 2))


def test_a_window_is_refused_from_an_enclosing_block_too():
    class Block(harken.SequenceModule):
        def __init__(self):
            super().__init__()
            self.layer = build()

        def compute(self, x, context):
            return self.layer(x, memory=x, context=context)[0]

    x, window = harken.pack(items(3)), harken.Window.causal()
    for call in (Block(), partial(build(), memory=x)):
        with pytest.raises(harken.Unsupported, match="no window"):
            call(x, window=window)
