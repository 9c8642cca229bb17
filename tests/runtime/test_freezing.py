import copy
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from harken.layers.frozen import FrozenLinear
from harken.ops import frozen
from tests.reference import randomized

SIZES = {"dim": 64, "num_layers": 2, "num_heads": 2}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
LENGTHS = [20, 0, 1, 37]
both = pytest.mark.parametrize("prepare", [harken.freeze, harken.quantize])


def conformer():
    """With BatchNorms whose statistics have moved."""
    model = harken.Stack(
        [harken.ConformerEncoder(**SIZES), harken.ConformerConvolution(dim=64, norm="batch")]
    )
    model(3 * torch.randn(2, 30, 64))
    return randomized(model)


MODELS = {
    "conformer": conformer,
    "transformer": lambda: harken.TransformerEncoder(**SIZES, activation="relu"),
    "branchformer": lambda: harken.BranchformerEncoder(**SIZES),
    "gelu": lambda: harken.FeedForward(dim=64, activation="gelu"),
    "unfusable": lambda: harken.FeedForward(dim=64, activation=lambda: nn.GELU("tanh")),
    "recurrent": lambda: harken.Classifier(
        encoder=harken.RecurrentEncoder(hidden_dim=64), num_classes=64
    ),
}


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", MODELS)
def test_frozen_equals_eager_and_int8_is_close(name):
    model, x = randomized(MODELS[name]()), torch.randn(4, 37, 64)
    expected, fast = model(x, LENGTHS), harken.freeze(model)
    assert any(isinstance(part, FrozenLinear) for part in fast.modules())
    assert_close(fast(x, LENGTHS), expected, **CLOSE)
    assert 0 < error(harken.quantize(model)(x, LENGTHS), expected) < 0.08


@both
def test_the_original_is_untouched_and_shares_nothing(prepare):
    model, x = conformer().train(), torch.randn(1, 9, 64)
    state, description = copy.deepcopy(model.state_dict()), repr(model)
    fast = prepare(model)
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert repr(model) == description
    assert all(m.training for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())
    assert not any(m.training for m in fast.modules())
    assert not any(p.requires_grad for p in fast.parameters())
    expected = fast(x)
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(fast(x), expected)


@both
def test_a_loud_neighbour_changes_nothing(prepare):
    fast, x = prepare(MODELS["gelu"]()), torch.randn(9, 64)
    beside = fast(harken.pack([1e4 * torch.randn(30, 64), x])).unbind()[1]
    assert_close(beside, fast(x[None])[0], **CLOSE)


def test_quantized_items_are_independent_in_an_encoder():
    fast, x = harken.quantize(conformer()), torch.randn(2, 20, 64)
    louder = torch.stack([x[0], 100 * x[1]])
    assert torch.equal(fast(louder, [9, 20])[0], fast(x, [9, 20])[0])


@both
def test_copies_give_the_same_numbers(prepare):
    fast, other, x = prepare(conformer()), prepare(conformer()), torch.randn(2, 9, 64)
    expected = fast(x)
    assert not any(weight.is_mkldnn for weight in fast.state_dict().values())
    other.load_state_dict(fast.state_dict())
    for same in (other, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), prepare(fast)):
        assert torch.equal(same(x), expected)
    assert torch.equal(fast.to(x.device)(x), expected)


@both
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes(prepare, dtype):
    model, x = conformer(), torch.randn(2, 9, 64)
    for fast in (prepare(model).to(dtype), prepare(copy.deepcopy(model).to(dtype))):
        y = fast(x.to(dtype))
        assert y.dtype == dtype
        assert error(y, model(x)) < 0.1


def test_quantizing_a_frozen_model_keeps_its_fused_activation():
    model, x = MODELS["gelu"](), torch.randn(1, 9, 64)
    assert torch.equal(harken.quantize(harken.freeze(model))(x), harken.quantize(model)(x))


def test_seven_bits_are_close_and_exact_at_full_scale(monkeypatch):
    monkeypatch.setattr(frozen, "_levels", lambda: 63)
    layer, x = nn.Linear(128, 64), torch.randn(50, 128)
    assert error(harken.quantize(layer)(x), layer(x)) < 0.02
    layer.weight.fill_(1)
    x = torch.tensor([[1.0], [-1.0], [0.0]]).expand(-1, 128)
    assert_close(harken.quantize(layer)(x), layer(x), **CLOSE)


@both
@pytest.mark.parametrize("shape", [(0, 5, 64), (2, 0, 64)])
def test_empty_input(prepare, shape):
    assert prepare(conformer())(torch.zeros(shape)).shape == shape


@pytest.mark.parametrize(("prepare", "tolerance"), [(harken.freeze, 1e-5), (harken.quantize, 0.02)])
def test_streamed_equals_offline(prepare, tolerance):
    fast, x, window = prepare(conformer()), torch.randn(1, 30, 64), harken.Window.chunked(4, 2)
    stream = harken.stream(fast, window=window)
    pieces = [*map(stream.push, x.split(7, dim=1)), stream.flush()]
    assert error(torch.cat(pieces, 1), fast(x, window=window)) < tolerance


def test_a_frozen_model_generates_the_same_tokens():
    parts = {"encoder": conformer(), "decoder": harken.TransformerDecoder(**SIZES)}
    model = randomized(harken.SequenceToSequence(**parts, vocab_size=70, tie_embeddings=True))
    x, options = torch.randn(2, 9, 64), {"bos": 0, "eos": 1, "beams": 2, "max_length": 6}
    expected, actual = (m.generate(x, [9, 4], **options) for m in (model, harken.freeze(model)))
    assert [best.tokens for (best,) in actual] == [best.tokens for (best,) in expected]


def test_a_projections_hook_still_runs():
    model, x = MODELS["gelu"]().eval(), torch.randn(1, 9, 64)
    model.expand.register_forward_hook(lambda _, args, y: 2 * y)
    assert_close(harken.freeze(model)(x), model(x), **CLOSE)


def test_smoothing_saves_quiet_channels_from_a_loud_one():
    block = harken.TransformerEncoder(dim=64, num_layers=1, num_heads=2).eval().blocks[0]
    with torch.no_grad():
        block.feed_forward_norm.weight[0] = 300
        block.feed_forward.expand.weight[:, 0] /= 300
    x = torch.randn(1, 40, 64)
    # Without VNNI the inputs have seven bits, and twice the error.
    assert (harken.quantize(block)(x) - block(x)).norm() < 0.025 * block(x).norm()


def test_int8_is_close_when_onednn_is_kept_from_vnni():
    code = """
import torch, harken
layer, x = torch.nn.Linear(256, 256), torch.randn(50, 256)
assert (harken.quantize(layer)(x) - layer(x)).norm() < 0.02 * layer(x).norm()
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
