import pytest
import torch
from torch.testing import assert_close

import harken
from tests import reference
from tests.layers.test_attention import frames

KINDS = {
    harken.KeyValueAttention: {},
    harken.ContentAttention: {"sharpening": 2.0},
    harken.LocationAwareAttention: {"sharpening": 2.0, "channels": 3, "kernel_size": 5},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def attention(kind):
    layer = kind(dim=8, memory_dim=6, attention_dim=4, output_dim=5, **KINDS[kind])
    return reference.randomized(layer.double())


def attended(layer, query, memory, previous):
    """One step of Bahdanau et al. (2015), Chorowski et al. (2015) or Vaswani et al. (2017)."""
    previous = [1 / len(memory) for _ in memory] if previous is None else previous
    scores = memory.new_zeros(len(memory))
    for time, frame in enumerate(memory):
        if isinstance(layer, harken.KeyValueAttention):
            scores[time] = layer.query(query) @ layer.key(frame) / 4**0.5
            continue
        total = layer.query(query) + layer.key(frame)
        if isinstance(layer, harken.LocationAwareAttention):
            near = [t for t in range(len(memory)) if abs(t - time) <= 2]
            total += layer.location(
                sum(layer.filters.weight[:, t - time + 2] * previous[t] for t in near)
            )
        scores[time] = 2.0 * layer.score.weight[0] @ total.tanh()
    alignment = scores.softmax(0)
    if isinstance(layer, harken.KeyValueAttention):
        return alignment @ layer.value(memory), alignment
    return layer.output(alignment @ memory), alignment


@each_kind
def test_outputs_and_recorded_alignments_equal_the_papers(kind):
    layer, items, memories = attention(kind), frames(2, 4, 3, 2), frames(7, 3, 1, 0, dim=6)
    with harken.record(layer) as recording:
        y = layer(harken.pack(items), memory=harken.pack(memories)).unbind()
    for item, (x, memory) in enumerate(zip(items, memories, strict=True)):
        alignment = None
        for time, query in enumerate(x):
            expected, alignment = attended(layer, query, memory, alignment)
            assert_close(y[item][time], expected)
            assert_close(recording.attention[""][item, 0, time, : len(memory)], alignment)


@each_kind
def test_steps_on_two_batches_can_take_turns(kind):
    layer, memories = attention(kind), frames(4, 6, dim=6)
    padded = [torch.cat([m, torch.full((2, 6), torch.nan)])[None] for m in memories]
    prepared = [layer.prepare(m, [m.shape[1] - 2]) for m in padded]
    ours, theirs = [None, None], [None, None]
    for turn in (0, 1, 1, 0, 1):
        (query,) = frames(1)
        y, ours[turn] = layer.step(query, prepared[turn], ours[turn])
        expected, theirs[turn] = attended(layer, query[0], memories[turn], theirs[turn])
        assert_close(y[0], expected)
        assert_close(ours[turn][0], torch.cat([theirs[turn], torch.zeros(2)]))


@each_kind
def test_beams_share_their_items_memory(kind):
    layer, memories = attention(kind), frames(5, 3, dim=6)
    queries, previous = torch.randn(2, 3, 8).double(), torch.rand(2, 3, 5).double()
    previous[1, :, 3:] = 0
    y, _ = layer.step(queries, layer.prepare(harken.pack(memories)), previous)
    for item, beam in ((0, 2), (1, 0), (1, 1)):
        expected, _ = attended(layer, queries[item, beam], memories[item], previous[item, beam])
        assert_close(y[item, beam], expected)


@pytest.mark.parametrize("cell", ["gru", "lstm", "rnn"])
def test_the_recurrent_decoder_equals_a_loop(cell):
    layer = attention(harken.LocationAwareAttention)
    decoder = harken.RecurrentDecoder(dim=8, input_dim=3, attention=layer, cell=cell, num_layers=2)
    items, memories = frames(3, 5, 4, dim=3), frames(6, 2, 4, dim=6)
    y = decoder.double()(harken.pack(items), memory=harken.pack(memories)).unbind()
    for item, (x, memory) in enumerate(zip(items, memories, strict=True)):
        summary, alignment, states = x.new_zeros(5), None, [None, None]
        for time, frame in enumerate(x):
            hidden = torch.cat([frame, summary])
            for depth, step in enumerate(decoder.cells):
                states[depth] = step(hidden, states[depth])
                hidden = states[depth][0] if cell == "lstm" else states[depth]
            summary, alignment = attended(layer, hidden, memory, alignment)
            assert_close(y[item][time], decoder.output(torch.cat([summary, hidden])))


def test_a_bad_step_is_named():
    layer, memory = harken.LocationAwareAttention(dim=8), torch.ones(2, 5, 8)
    prepared, query = layer.prepare(memory), torch.ones(2, 8)
    with pytest.raises(TypeError, match=r"attention\.prepare"):
        layer.step(query, memory)
    for bad in (torch.ones(3, 8), torch.ones(2, 7)):
        with pytest.raises(ValueError, match=r"query must be \[batch, 8\]"):
            layer.step(bad, prepared)
    with pytest.raises(ValueError, match=r"previous must be .* \[2, 5\]"):
        layer.step(query, prepared, torch.ones(2, 1))


@pytest.mark.parametrize(
    "call", [{"memory_values": torch.ones(1, 3, 8)}, {"memory_mask": torch.eye(3).bool()}]
)
def test_keywords_that_do_not_apply_are_refused(call):
    layer, x = harken.ContentAttention(dim=8), torch.ones(1, 3, 8)
    for module in (layer, harken.RecurrentDecoder(dim=8, attention=layer)):
        with pytest.raises(harken.Unsupported, match="takes no m"):
            module(x, memory=x, **call)
