import sys

import pytest
import torch
import torch.nn.functional as F
import torch.utils.flop_counter
from torch.testing import assert_close

import harken
from harken import ops
from harken.core import torch_internals
from harken.ops.rounding import round_rows

routes = sys.modules["harken.ops.linear"]
TOLERANCE = {"atol": 2e-3, "rtol": 1e-4}


@pytest.fixture
def onednn_rows(monkeypatch):
    """Take the oneDNN route on any processor, and list the row counts that reach it."""
    if torch_internals.float_product is None:
        pytest.skip("this build of PyTorch has no oneDNN")
    monkeypatch.setattr(routes, "_FEW_ROWS_ON_AMD", 0)
    monkeypatch.setattr(routes, "_onednn_wins", lambda: True)
    rows, operator = [], torch_internals.float_product

    def spy(x, *arguments):
        rows.append(len(x))
        return operator(x, *arguments)

    monkeypatch.setattr(torch_internals, "float_product", spy)
    return rows


@pytest.mark.parametrize(("inputs", "outputs"), [(128, 256), (256, 128)])
@pytest.mark.parametrize("rows", [256, 301])
def test_onednn_gives_values_and_two_derivatives_in_float32(onednn_rows, rows, inputs, outputs):
    shapes = (rows, 2 * inputs), (outputs, 2 * inputs), (2 * outputs,)
    leaves = [(torch.randn(shape) / 8).requires_grad_() for shape in shapes]

    def results(linear):
        y = linear(*(x[..., ::2] for x in leaves))
        first = torch.autograd.grad(y.sin().mean(0).sum(), leaves, create_graph=True)
        return y, first, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    assert_close(results(ops.linear), results(F.linear), atol=1e-5, rtol=1e-4)
    assert onednn_rows[0] == round_rows(rows)


def test_onednn_leaves_alone_what_it_cannot_do(onednn_rows, monkeypatch):
    x, weight = torch.randn(300, 128), torch.randn(256, 128)
    assert ops.linear(x[:0], weight).shape == (0, 256)
    assert ops.linear(x.double(), weight.double()).dtype == torch.float64
    with torch.autocast("cpu"):
        assert ops.linear(x, weight).dtype == torch.bfloat16
    mapped = torch.vmap(ops.linear, (0, None))(x[None], weight)
    assert_close(mapped[0], x @ weight.T, **TOLERANCE)
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        ops.linear(x, weight)
    assert counter.get_total_flops() == 2 * 300 * 128 * 256
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    ops.linear(x, weight)
    assert onednn_rows == []


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("bias", [None, torch.arange(2048.0)[::2]])
def test_few_rows_take_the_kernel(monkeypatch, rows, bias):
    x, weight = torch.randn(rows, 256), torch.randn(1024, 256)
    expected = F.linear(x, weight, bias)
    monkeypatch.delattr(F, "linear")
    assert_close(ops.linear(x, weight, bias), expected, **TOLERANCE)


def test_new_lengths_meet_few_shapes_and_few_spare_rows():
    sizes = {rows: round_rows(rows) for rows in range(128, 8193)}
    fixed = set(range(500, 4001, 500))
    assert len(set(sizes.values()) - fixed) < 50
    assert all(rows <= size <= 1.125 * rows for rows, size in sizes.items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("training", [False, True])
def test_what_lies_behind_the_rows_reaches_no_result(onednn_rows, dtype, training):
    weight = (torch.randn(128, 512) / 16).to(dtype).requires_grad_(training)
    x = F.pad(torch.randn(301, 512), (0, 0, 0, 99), value=torch.nan).to(dtype)[:301]

    def results(linear):
        y = linear(x, weight)
        return y, torch.autograd.grad(y.square().mean(), weight) if training else ()

    assert_close(results(ops.linear), results(F.linear), atol=2e-5, rtol=2e-2)


@pytest.mark.parametrize("training", [False, True])
def test_half_precision_meets_few_shapes_too(monkeypatch, training):
    rows, linear = set(), F.linear
    monkeypatch.setattr(F, "linear", lambda x, *rest: rows.add(len(x)) or linear(x, *rest))
    weight = torch.randn(8, 8, requires_grad=training)
    with torch.autocast("cpu"):
        for size in range(257, 321):
            assert ops.linear(torch.randn(size, 8), weight).shape == (size, 8)
    assert rows == {288, 320}


@pytest.mark.parametrize("prepare", [harken.Linear.bfloat16, harken.freeze, harken.quantize])
def test_a_result_can_be_changed_in_place_whatever_its_rows(prepare):
    layer = prepare(harken.Linear(64, 64))
    x = torch.randn(37, 64, dtype=layer.bias.dtype)
    with torch.no_grad():
        y = layer(x)
    y += torch.zeros_like(y, requires_grad=True)
    assert_close(y.detach(), layer(x).detach_())


@pytest.mark.parametrize("way", ["infer", "train", "bfloat16", "frozen", "int8"])
def test_one_items_padding_may_serve_as_spare_rows_and_hold_nan(onednn_rows, way):
    # Post-norm and without positions, the first projections read the caller's own tensor.
    sizes = {"dim": 256, "num_layers": 1, "num_heads": 4, "dropout": 0.0}
    encoder = harken.TransformerEncoder(**sizes, positions=None, norm_first=False)
    prepare = {"frozen": harken.freeze, "int8": harken.quantize}.get(way, lambda model: model)
    encoder, x = prepare(encoder), torch.randn(1, 301, 256)

    def results(fill):
        with (
            torch.set_grad_enabled(way == "train"),
            torch.autocast("cpu", enabled=way == "bfloat16"),
        ):
            y = encoder(F.pad(x, (0, 0, 0, 99), value=fill), [301])
        return y, torch.autograd.grad(y.sin().sum(), encoder.parameters()) if way == "train" else ()

    assert_close(results(torch.nan), results(0.0), atol=0, rtol=0)
