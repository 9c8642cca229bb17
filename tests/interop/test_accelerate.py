import copy
import logging
import pickle

import pytest
import torch
from hypothesis import given
from torch import nn
from torch.testing import assert_close

import harken
from harken.interop.peer_masks import as_window
from tests.comparing import CLOSE, future, gradients
from tests.reference import randomized
from tests.strategies import windows

PADDING = torch.arange(9) >= torch.tensor([[9], [4], [6]])
HOLES = PADDING | (torch.arange(9) == 2)


def pair(batch_first=True):
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=batch_first)
    peer = randomized(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    return harken.accelerate(copy.deepcopy(peer)), peer


def additive(hidden):
    return torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)


@pytest.mark.parametrize(
    ("mask", "padding"),
    [
        (None, PADDING),
        (None, HOLES),
        (None, additive(PADDING)),
        (future(9), PADDING),
        (additive(future(9)), additive(HOLES)),
        ((torch.arange(81).view(9, 9) % 4 == 1) & (torch.arange(9) > 0), PADDING),
        (torch.arange(12 * 81.0).sin().view(12, 9, 9), additive(PADDING) + torch.arange(9.0) / 9),
    ],
)
def test_masks_mean_what_they_meant(mask, padding):
    x, results = torch.randn(3, 9, 16, requires_grad=True), []
    for model in pair():
        y = model(x, mask, padding)[~PADDING]
        results.append((y, gradients([y], [x, *model.parameters()])))
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("padding", [PADDING, HOLES])
def test_padding_is_not_read(padding):
    x = torch.randn(3, 9, 16).masked_fill(PADDING[..., None], torch.nan)
    assert pair()[0](x, src_key_padding_mask=padding).isfinite().all()


def test_time_first_and_unbatched_input():
    (ours, peer), x = pair(batch_first=False), torch.randn(9, 3, 16)
    assert_close(ours(x), peer(x), check_stride=True, **CLOSE)
    assert_close(ours(x[:, 0], future(9), is_causal=True), peer(x[:, 0], future(9)), **CLOSE)


@given(windows)
def test_a_windows_mask_is_recognised(window):
    times = torch.arange(200)
    visible = window.visible(times[:, None], times)
    found = as_window(visible, harken.Window())
    assert (found.visible(times[:, None], times) == visible).all()


def test_follows_changes_to_weights_types_and_modes():
    models, x = pair(), torch.randn(2, 5, 16).double()
    models[0](x.float())
    for model in models:
        model.double().layers[0].self_attn.in_proj_weight.data.mul_(2)
    assert_close(models[0](x), models[1](x))
    for name, value in (("activation", torch.tanh), ("norm_first", True)):
        for model in models:
            setattr(model.layers[1], name, value)
        assert_close(models[0](x), models[1](x))
    assert not torch.allclose(models[0].train()(x), models[1](x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate):
    (ours, peer), x = pair(), torch.randn(3, 9, 16)
    ours(x)
    copied = duplicate(ours)
    randomized(ours)
    y = copied(x, src_key_padding_mask=PADDING)
    assert_close(y, peer(x, src_key_padding_mask=PADDING) * ~PADDING[..., None], **CLOSE)


def test_a_hook_is_still_called(caplog):
    ours, seen = pair()[0], []
    ours.layers[0].linear1.register_forward_hook(lambda *call: seen.append(call))
    ours(torch.randn(1, 4, 16))
    assert len(seen) == 1
    assert "a hook watches" in caplog.text


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_scripts_as_the_peer():
    (ours, peer), x = pair(), torch.randn(2, 4, 16)
    assert_close(torch.jit.script(ours)(x), peer(x))


def test_no_reference_to_a_weight_outlives_a_call():
    ours = pair()[0]
    ours(torch.randn(2, 4, 16)).sum().backward()
    weight = ours.layers[0].self_attn.in_proj_weight
    torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros_like(weight)))
    assert not weight.any()


def test_compiles_and_converts():
    (ours, peer), x = pair(), torch.randn(3, 9, 16)
    assert_close(torch.compile(ours, backend="eager")(x, None, PADDING), ours(x, None, PADDING))
    assert_close(harken.convert(harken.accelerate(ours))(x), peer(x), **CLOSE)


def test_logs_what_it_took_and_left(caplog):
    class Own(nn.TransformerEncoder):
        def forward(self, x):
            return x

    model = nn.Transformer(16, 4, 1, 1, batch_first=True)
    model.own = Own(model.encoder.layers[0], 1)
    with caplog.at_level(logging.INFO, "harken"):
        harken.accelerate(model)
    assert [message.split(",")[0].split(":")[0] for message in caplog.messages] == [
        "took over encoder",
        "left decoder as it is",
        "left own as it is",
    ]
