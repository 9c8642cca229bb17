"""Nyström attention, the value convolution and single-head attention."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import harken
from harken import functional
from tests import reference
from tests.comparing import gradients
from tests.reference import randomized

nystrom = partial(harken.NystromAttention, dim=8, num_heads=2, num_landmarks=4)


def items(*lengths, dim=8):
    return [torch.randn(n, dim, dtype=torch.float64, requires_grad=True) for n in lengths]


def landmarks(x, count, segments):
    if segments == "even":
        groups = [[t for t in range(len(x)) if t * count // len(x) == s] for s in range(count)]
    else:
        slots = torch.tensor([-1] * (-len(x) % count) + list(range(len(x)))).view(count, -1)
        groups = [row[row >= 0].tolist() for row in slots]
    return torch.stack([x[group].sum(0) / max(len(group), 1) for group in groups])


def weights(q, k, count=4, iterations=6, segments="even"):
    """Xiong et al. (2021), equations 13 and 14, from ``[time, heads, width]``."""

    def scores(a, b):
        return (torch.einsum("ihd,jhd->hij", a, b) / a.shape[2] ** 0.5).softmax(2)

    if min(len(q), len(k)) <= count:
        return scores(q, k)
    few_q, few_k = landmarks(q, count, segments), landmarks(k, count, segments)
    a, eye = scores(few_q, few_k), torch.eye(count)
    z = a.mT / (a.sum(1).max() * a.sum(2).max())
    for _ in range(iterations):
        z = z @ (13 * eye - a @ z @ (15 * eye - a @ z @ (7 * eye - a @ z))) / 4
    return scores(q, few_k) @ z @ scores(few_q, k)


def expect(layer, x, memory, **options):
    q, k, v = (
        y.unflatten(1, (2, 4)) for y in (layer.query(x), layer.key(memory), layer.value(memory))
    )
    maps = weights(q, k, **options)
    return layer.output(torch.einsum("hij,jhd->ihd", maps, v).flatten(1)), maps


@pytest.mark.parametrize("segments", ["even", "padded"])
@pytest.mark.parametrize(
    ("lengths", "memory_lengths"),
    [
        ([13], None),
        ([8, 23, 5], None),
        ([3, 0, 17, 4, 1], None),
        ([4, 2], None),
        ([7, 21], [12, 6]),
        ([3, 9, 9, 0, 6], [15, 2, 11, 7, 0]),
    ],
)
def test_each_item_follows_the_paper_and_short_ones_are_exact(lengths, memory_lengths, segments):
    layer = randomized(nystrom(segments=segments, inverse_iterations=4)).double()
    xs = items(*lengths)
    memories = xs if memory_lengths is None else items(*memory_lengths)
    with harken.record(layer) as recording:
        y = layer(harken.pack(xs), memory=memory_lengths and harken.pack(memories)).unbind()
    pairs = zip(xs, memories, strict=True)
    expected, maps = zip(
        *(expect(layer, *pair, iterations=4, segments=segments) for pair in pairs), strict=True
    )
    assert_close(y, expected)
    sources = [*xs, *memories, *layer.parameters()]
    assert_close(gradients(y, sources), gradients(expected, sources))
    for recorded, item in zip(recording.attention[""], maps, strict=True):
        padded = torch.zeros_like(recorded)
        padded[:, : item.shape[1], : item.shape[2]] = item
        assert_close(recorded, padded)


def test_frames_that_are_constant_in_each_segment_get_exact_attention():
    layer = randomized(nystrom(inverse_iterations=30)).double()
    x = items(4)[0].repeat_interleave(5, 0)
    assert_close(layer(x[None])[0], reference.attention(layer, None, x)[0])


def test_the_function_ignores_padding():
    q, k, v = torch.randn(3, 2, 2, 14, 4, dtype=torch.float64)
    for x in (q, k, v):
        x[1, :, 9:] = torch.nan
    y = functional.nystrom_attention(q, k, v, [14, 9], num_landmarks=4)
    maps = weights(q[1, :, :9].transpose(0, 1), k[1, :, :9].transpose(0, 1))
    assert_close(y[1, :, :9], maps @ v[1, :, :9])
    assert not y[1, :, 9:].any()


@pytest.mark.parametrize(
    "kind", [harken.TransformerEncoder, harken.ConformerEncoder, harken.BranchformerEncoder]
)
def test_in_an_encoder_only_long_items_are_approximated(kind):
    build = partial(kind, dim=8, num_layers=2, num_heads=2, positions="rotary")
    exact, ours = randomized(build()), build(attention=nystrom).eval()
    ours.load_state_dict(exact.state_dict())
    x = torch.randn(2, 19, 8)
    y, expected = ours(x, [4, 19]), exact(x, [4, 19])
    assert_close(y[0], expected[0])
    assert not torch.allclose(y[1], expected[1], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": "relative"}, "no relative positions"),
        ({"window": harken.Window.causal()}, "no window"),
        ({"zero_key": True}, "no zero_key"),
        ({"num_landmarks": 0}, "num_landmarks"),
        ({"segments": "odd"}, "'even'"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nystrom(**options)


@pytest.mark.parametrize("length", [3, 9])
@pytest.mark.parametrize("name", ["window", "mask", "bias"])
def test_calls_that_hide_frames_are_refused_at_any_length(name, length):
    pairs = torch.ones(length, length)
    value = {"window": harken.Window.causal(), "mask": pairs.bool(), "bias": pairs}[name]
    with pytest.raises(harken.Unsupported, match=name):
        nystrom()(torch.randn(1, length, 8), **{name: value})


@pytest.mark.parametrize(
    ("kind", "window"), [("nystrom", None), ("exact", None), ("exact", harken.Window.causal())]
)
def test_the_value_convolution_adds_each_heads_nearby_values(kind, window):
    exact = partial(harken.MultiHeadAttention, dim=8, num_heads=2)
    layer = randomized((exact if kind == "exact" else nystrom)(value_kernel_size=5)).double()
    xs, kernels = items(11, 1, 6), layer.value_convolution.weight[[0, 0, 0, 0, 1, 1, 1, 1]]
    for x, y in zip(xs, layer(harken.pack(xs), window=window).unbind(), strict=True):
        plain = reference.attention(layer, None, x, window=window)
        plain = plain if kind == "exact" else expect(layer, x, x)
        nearby = reference.depthwise(layer.value(x), kernels, 0, 2, window)
        assert_close(y, plain[0] + nearby @ layer.output.weight.T)


def test_a_single_head_has_no_output_projection():
    layer = randomized(harken.SingleHeadAttention(dim=8, memory_dim=5, head_dim=4, output_dim=6))
    x, memory = torch.randn(1, 7, 8), torch.randn(1, 12, 5)
    expected = (layer.query(x) @ layer.key(memory).mT / 2).softmax(2) @ layer.value(memory)
    assert_close(layer(x, memory=memory), expected)


def test_hidden_keys_get_no_weight_at_any_magnitude_and_the_mask_is_untouched():
    q, k = torch.full((1, 2, 1), 1e3), torch.tensor([[[1e3], [-1e3]]])
    mask = torch.tensor([[False, True], [False, False]])
    assert functional.attention_scores(q, k, mask=mask).tolist() == [[[0, 1], [0, 0]]]
    assert mask.tolist() == [[False, True], [False, False]]
    with pytest.raises(TypeError, match="boolean"):
        functional.attention_scores(q, k, mask=mask.float())
