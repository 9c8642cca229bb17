import copy

import pytest
import torch
from speechbrain.decoders import S2STransformerBeamSearcher
from speechbrain.lobes.models.transformer.Conformer import ConformerEncoder
from speechbrain.nnet.linear import Linear
from speechbrain.utils.dynamic_chunk_training import DynChunkTrainConfig
from torch.testing import assert_close

import harken
from tests.comparing import CLOSE, future, gradients
from tests.parity.test_speechbrain import KINDS, RECOGNISERS, recogniser, table
from tests.reference import randomized

CONFORMER = {"encoder_module": "conformer", "attention_type": "RelPosMHAXL"}
LENGTHS = [20, 9, 14]
RELATIVE = torch.tensor(LENGTHS) / 20


@pytest.fixture(autouse=True)
def _never_falls_back(monkeypatch):
    monkeypatch.setitem(harken.accelerate.__globals__, "_warn_once", pytest.fail)


def pair(maps=False, **options):
    peer = recogniser(**options)
    return harken.accelerate(copy.deepcopy(peer), attention_maps=maps), peer


@pytest.mark.parametrize("options", RECOGNISERS, ids=str)
def test_a_padded_batch_gives_each_items_own_result_and_gradients(options):
    ours, peer = pair(**options)
    x, targets = torch.randn(3, 20, 10), torch.randint(1, 11, (3, 5))
    memory, y = ours(x, targets, RELATIVE)
    alone = [peer(x[i, None, :n], targets[i, None]) for i, n in enumerate(LENGTHS)]
    assert_close(
        [m[None, :n] for m, n in zip(memory, LENGTHS, strict=True)], [m for m, _ in alone], **CLOSE
    )
    expected = torch.cat([y for _, y in alone])
    assert_close(y, expected, **CLOSE)
    assert_close(ours.encode(x, RELATIVE), memory)
    assert_close(ours.decode(targets, memory, torch.tensor(LENGTHS))[0], expected, **CLOSE)
    assert_close(
        gradients([y], list(ours.parameters())),
        gradients([expected], list(peer.parameters())),
        atol=2e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("left", [None, 0, 1])
def test_chunked_training(kind, left):
    x, results = torch.randn(1, 23, 10), []
    for model in pair(encoder_module="conformer", attention_type=kind, dropout=0.0):
        y = model.train().encode(x, dynchunktrain_config=DynChunkTrainConfig(4, left))
        results.append((y, gradients([y], list(model.encoder.parameters()))))
    assert_close(*results, **CLOSE)


def test_a_mask_does_not_reach_the_convolution_and_a_users_table_is_used():
    peer = randomized(ConformerEncoder(2, 16, 24, 4, 5))
    ours, x = harken.accelerate(copy.deepcopy(peer)), torch.randn(2, 9, 16)
    options = {"src_mask": future(9), "pos_embs": torch.randn_like(table(x))}
    assert_close(ours(x, **options)[0], peer(x, **options)[0], **CLOSE)


def test_speechbrains_beam_search():
    head, x, results = Linear(11, input_size=16), torch.randn(1, 20, 10), []
    for model in pair(**CONFORMER):
        search = S2STransformerBeamSearcher(
            [model, head],
            bos_index=1,
            eos_index=2,
            min_decode_ratio=0.2,
            max_decode_ratio=0.6,
            beam_size=4,
        )
        with torch.no_grad():
            results.append(search(model.encode(x), torch.ones(1)))
    assert results[0][0] == results[1][0]
    assert_close(results[0][2], results[1][2], **CLOSE)


def test_an_earlier_optimizer_trains_it_and_checkpoints_load_both_ways():
    model, x = recogniser(**CONFORMER), torch.randn(1, 12, 10)
    optimizer = torch.optim.SGD(model.encoder.parameters(), 0.1)
    before = copy.deepcopy(model)
    harken.accelerate(model).encode(x).sin().sum().backward()
    optimizer.step()
    for new, old in zip(model.encoder.parameters(), before.encoder.parameters(), strict=True):
        assert not torch.equal(new, old)
    plain = recogniser(**CONFORMER)
    plain.load_state_dict(model.state_dict())
    assert_close(model.encode(x), plain.encode(x), **CLOSE)
    model.load_state_dict(before.state_dict())
    assert_close(model.encode(x), before.encode(x), **CLOSE)


@pytest.mark.parametrize("kind", ["regularMHA", "RelPosMHAXL", "RoPEMHA"])
def test_maps_and_hidden_states_under_layer_drop(kind):
    options = {"num_encoder_layers": 5, "layerdrop_prob": 0.5, "dropout": 0.0}
    x, results = torch.randn(2, 8, 16), []
    for model in pair(True, attention_type=kind, output_hidden_states=True, **options):
        torch.manual_seed(0)
        results.append(model.train().encoder(x, pos_embs=table(x, kind)))
    assert 0 < len(results[1][1]) < 5
    assert_close(*results, **CLOSE)


def test_maps_are_none_by_default_and_streaming_stays_the_peers():
    (ours, peer), x = pair(**CONFORMER), torch.randn(1, 4, 10)
    assert ours(x, None)[1] == [None, None]
    config = DynChunkTrainConfig(4, 1)
    assert_close(*(m.encode_streaming(x, m.make_streaming_context(config)) for m in (ours, peer)))


def test_rotary_attention_reads_zeros_and_ones_as_booleans():
    x, padding = torch.randn(1, 6, 16), torch.tensor([[0.0, 0, 0, 0, 1, 1]])
    assert_close(*(m.encoder(x, None, padding)[0][:, :4] for m in pair(attention_type="RoPEMHA")))
