import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import harken
from tests.comparing import assert_matches, frames, future, sweep
from tests.reference import randomized

BOTH = [False, True]
LAYERS = sweep(6, norm_first=BOTH, bias=BOTH, activation=["relu", F.gelu, nn.LeakyReLU(0.3)])


def encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, **options)
    return randomized(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


@pytest.mark.parametrize(
    "options",
    sweep(8, bias=BOTH, add_bias_kv=BOTH, add_zero_attn=BOTH, kdim=[16, 6], vdim=[16, 10]),
    ids=str,
)
def test_attention(options):
    peer = randomized(nn.MultiheadAttention(16, 4, batch_first=True, **options))
    assert_matches(
        harken.convert(peer),
        lambda *inputs: peer(*inputs)[0],
        x=frames(7, 3),
        memory=frames(5, 12, dim=options["kdim"]),
        memory_values=frames(5, 12, dim=options["vdim"]),
    )


@pytest.mark.parametrize("options", LAYERS, ids=str)
def test_encoder(options):
    peer = encoder(layer_norm_eps=0.1, **options)
    assert_matches(harken.convert(peer), peer, x=frames(9, 1, 20))


@pytest.mark.parametrize("options", LAYERS, ids=str)
def test_a_time_first_transformer_becomes_a_causal_model(options):
    peer = randomized(nn.Transformer(16, 4, 2, 2, 24, **options))

    def call(x, targets):
        mask = future(targets.shape[1])
        return peer(x.transpose(0, 1), targets.transpose(0, 1), tgt_mask=mask).transpose(0, 1)

    assert_matches(harken.convert(peer), call, x=frames(9, 4), targets=frames(3, 6))


def test_keeps_dtype_modes_and_frozen_flags_and_leaves_the_original():
    peer = encoder().double().train()
    peer.layers[0].eval().self_attn.requires_grad_(False)
    before = copy.deepcopy(peer.state_dict())
    state = torch.get_rng_state()
    ours = harken.convert(peer)
    assert torch.equal(state, torch.get_rng_state())
    assert {p.dtype for p in ours.parameters()} == {torch.float64}
    assert {m.training for m in ours.blocks[0].modules()} == {False}
    assert {m.training for m in (ours, *ours.blocks[1].modules())} == {True}
    frozen = {name for name, p in ours.named_parameters() if not p.requires_grad}
    assert frozen == {f"blocks.0.attention.{n}" for n in ours.blocks[0].attention.state_dict()}
    randomized(ours)
    assert_close(peer.state_dict(), before)


def test_keeps_the_device():
    assert all(p.is_meta for p in harken.convert(encoder().to("meta")).parameters())


def test_keeps_shared_layers_and_weights():
    peer = encoder()
    peer.layers[1].linear1.weight = peer.layers[0].linear1.weight
    peer.layers[1].self_attn.in_proj_weight = peer.layers[0].self_attn.in_proj_weight
    peer.layers.append(peer.layers[0])
    count = [sum(p.numel() for p in m.parameters()) for m in (peer, harken.convert(peer))]
    assert count[0] == count[1]


def test_the_result_is_an_ordinary_module():
    ours, x = harken.convert(encoder()), torch.randn(2, 5, 16)
    assert_close(pickle.loads(pickle.dumps(ours))(x), ours(x))
    assert not harken.testing.check(ours, dim=16).skipped


def test_a_subclass_converts_unless_it_computes_differently():
    class Named(nn.TransformerEncoderLayer):
        name = "same"

    class Doubling(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return 2 * super()._ff_block(x)

    assert isinstance(harken.convert(Named(16, 4)), harken.TransformerBlock)
    peer = encoder()
    peer.layers[1] = Doubling(16, 4)
    with pytest.raises(harken.Unsupported, match=r"Doubling at layers\.1.*Convert its parts"):
        harken.convert(peer)


def test_no_weight_is_silently_dropped():
    peer = encoder()
    peer.layers[0].gate = nn.Parameter(torch.ones(1))
    with pytest.raises(harken.Unsupported, match=r"no place for layers\.0\.gate"):
        harken.convert(peer)


@pytest.mark.parametrize(
    ("peer", "message"),
    [
        (nn.Conv2d(1, 1, 1), "Conv2d"),
        (nn.TransformerEncoderLayer(16, 4, activation=lambda x: x), "Make that a module"),
        (nn.LayerNorm((4, 4)), "more than each frame"),
        ({"weight": torch.ones(1)}, "module must be"),
    ],
)
def test_refusals_name_the_cause(peer, message):
    with pytest.raises((ValueError, TypeError), match=message):
        harken.convert(peer)


@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "bias": False}])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")])
def test_recurrent_layers(kind, options, tmp_path):
    peer = kind(16, 5, num_layers=2, batch_first=True, **options)
    harken.save(harken.convert(peer), tmp_path)
    assert_matches(harken.load(tmp_path), lambda x: peer(x)[0], x=frames(9, 1, 4))


def test_annotations_of_a_subclass_are_no_overridden_method():
    class Tagged(nn.Linear):
        tag: str

    peer, x = Tagged(4, 4), torch.randn(2, 4)
    torch.testing.assert_close(harken.convert(peer)(x), peer(x))
