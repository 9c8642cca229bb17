import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import harken
from harken.ops.attention import task
from tests.comparing import frames
from tests.reference import randomized

SLOPES = {4: [2**-2, 2**-4, 2**-6, 2**-8], 6: [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]}


def reference(layer, x, slopes, scale):
    q, k, v = (
        part(x).unflatten(1, (-1, 4)).transpose(0, 1)[None]
        for part in (layer.query, layer.key, layer.value)
    )
    times = torch.arange(len(x))
    bias = -torch.tensor(slopes)[:, None, None] * (times[:, None] - times).abs()
    y = F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    return layer.output(y[0].transpose(0, 1).flatten(1))


@pytest.mark.parametrize("route", ["fused", "grid"], indirect=True)
@pytest.mark.parametrize(("heads", "kv_heads", "scale"), [(4, 1, None), (6, 2, 0.2), (4, 4, None)])
def test_outputs_and_gradients_follow_the_papers(route, heads, kv_heads, scale):
    sizes = {"dim": 4 * heads, "num_heads": heads, "num_kv_heads": kv_heads}
    layer = randomized(harken.MultiHeadAttention(**sizes, positions="alibi", scale=scale))
    items = frames(300, 1, 37, dim=4 * heads)
    expected = torch.cat([reference(layer, x, SLOPES[heads], scale) for x in items])
    with torch.no_grad():
        assert_close(layer(harken.pack(items)).values, expected, atol=1e-4, rtol=1e-4)
    gradients = (
        torch.autograd.grad(y.square().mean(), list(layer.parameters()))
        for y in (layer(harken.pack(items)).values, expected)
    )
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_stream_keeps_and_reads_only_the_shared_heads(monkeypatch):
    monkeypatch.setattr(harken.ops.attention, task.repeat_heads.__name__, None)
    layer = harken.MultiHeadAttention(dim=16, num_heads=4, num_kv_heads=1)
    live = harken.stream(layer, window=harken.Window.causal())
    live.push(torch.randn(1, 5, 16))
    assert [x.shape for x in live.states[0].values() if x.dim() == 3] == [(5, 1, 4)] * 2


def test_a_cached_search_agrees_with_whole_prefixes():
    def attention(**sizes):
        return harken.MultiHeadAttention(**sizes, num_kv_heads=2)

    sizes = {"dim": 16, "num_layers": 1, "num_heads": 4}
    decoder = harken.TransformerDecoder(
        **sizes, positions="alibi", attention=attention, cross_attention=attention
    )
    model = harken.SequenceToSequence(
        encoder=harken.TransformerEncoder(**sizes), decoder=decoder, vocab_size=9
    )
    model, x = randomized(model), harken.pack(frames(9, 4))
    cached, whole = (
        [best.score for (best,) in model.generate(x, bos=0, eos=1, beams=3, min_length=6, cache=c)]
        for c in (True, False)
    )
    assert cached == pytest.approx(whole, abs=1e-4)


def test_heads_that_cannot_be_shared_evenly_are_refused():
    with pytest.raises(ValueError, match="num_kv_heads=3 must divide num_heads=4"):
        harken.MultiHeadAttention(dim=16, num_heads=4, num_kv_heads=3)
