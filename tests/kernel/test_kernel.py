"""The Triton route against attention in float64, spelled out item by item."""

import os
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import harken
from harken import Window, ops
from harken.ops.attention import kernel
from harken.ops.dropout_masks import draw_seeds, dropout_rule
from tests import reference, strategies

pytestmark = pytest.mark.kernel

ON_GPU = not os.environ.get("TRITON_INTERPRET")
# The interpreter runs on NumPy, which has no bfloat16.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2} | ({torch.bfloat16: 0.15} if ON_GPU else {})
LENGTHS = st.sampled_from([0, 1, 5, 32, 33, 70])


def expected(q, k, v, task, seeds):
    outputs, firsts = [], [0, 0]
    for queries, keys, values in zip(q.unbind(), k.unbind(), v.unbind(), strict=True):
        rows, columns = (slice(a, a + len(x)) for a, x in zip(firsts, (queries, keys), strict=True))
        firsts, shift = [rows.stop, columns.stop], (len(keys) - len(queries)) * task.align_end
        times, places = range(shift, shift + len(queries)), range(len(keys))
        scores = torch.einsum("ihd,jhd->hij", queries.double(), keys.double())
        if task.relative:
            relative_queries, table, zero = task.relative
            index = torch.tensor([zero + j - i for i in times for j in places], dtype=torch.long)
            by_pair = table.double()[index].view(len(queries), len(keys), *table.shape[1:])
            scores = scores + torch.einsum(
                "ihd,ijhd->hij", relative_queries[rows].double(), by_pair
            )
        visible = torch.tensor([reference.sees(task.window, i, j) for i in times for j in places])
        weights = (scores * task.scale).exp() * visible.view(len(queries), len(keys)).to(
            scores.device
        )
        weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-150)
        if task.dropout:
            pair = seeds[0][rows].T[:, :, None], seeds[1][columns].T[:, None]
            threshold, factor = dropout_rule(task.dropout)
            weights = weights * (pair[0] * pair[1] >= threshold) * factor
        outputs.append(torch.einsum("hij,jhd->ihd", weights, values.double()))
    return torch.cat(outputs)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3),
    window=strategies.windows,
    align_end=st.booleans(),
    relative=st.booleans(),
    dropout=st.sampled_from([0.0, 0.3]),
    widths=st.sampled_from([(16, 16), (36, 36), (64, 20), (128, 128)]),
    dtype=st.sampled_from(list(TOLERANCES)),
)
@example([(70, 70), (0, 0), (1, 1)], Window(), True, True, 0.3, (36, 36), torch.float32)
@example([(70, 9), (5, 0)], Window.chunked(4, 1), True, True, 0.0, (16, 16), torch.float32)
@example([(150, 150)], Window(20, 3), True, True, 0.3, (64, 64), torch.float16)
def test_outputs_and_gradients(device, sizes, window, align_end, relative, dropout, widths, dtype):
    def heads(lengths, width):
        items = [torch.randn(n, 2, width, dtype=dtype).to(device) for n in lengths]
        return harken.pack(items).map(torch.Tensor.requires_grad_)

    rows, columns = zip(*sizes, strict=True)
    q, k, v = heads(rows, widths[0]), heads(columns, widths[0]), heads(columns, widths[1])
    sources, term = [q.values, k.values, v.values], None
    if relative:
        reach = max(rows + columns)
        sources += heads(rows, widths[0]).values, heads([2 * reach + 1], widths[0]).values
        term = ops.Relative(*sources[3:], reach)
    task = ops.Task(widths[0] ** -0.5, window, align_end, term, dropout)
    torch.manual_seed(1)
    seeds = [draw_seeds(sum(lengths), 2, device=q.values.device) for lengths in (rows, columns)]
    torch.manual_seed(1)
    with harken.attention_route("kernel"), mock.patch.object(ops.attention.grid, "run", None):
        results = ops.attend(q, k, v, task).values, expected(q, k, v, task, seeds).to(dtype)
    grad = torch.randn_like(results[0])
    results = [(y, torch.autograd.grad(y, sources, grad, materialize_grads=True)) for y in results]
    assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def encoder_results(encoder, x, lengths, route):
    with harken.attention_route(route):
        y = encoder(x, lengths)
        return y, torch.autograd.grad(y.sin().sum(), list(encoder.parameters()))


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], kernel._launch

    def watched(name, side, x, *rest):
        seen.append((name, x[0].dtype))
        launch(name, side, x, *rest)

    monkeypatch.setattr(kernel, "_launch", watched)
    return seen


def test_an_encoder_compiles_once_around_the_kernel(launches, device):
    encoder = reference.randomized(harken.ConformerEncoder(dim=32, num_layers=1, num_heads=2))
    compiled = torch.compile(encoder.to(device), dynamic=True, fullgraph=True, backend="aot_eager")
    for size, stance in ((40, "default"), (23, "fail_on_recompile")):
        x, lengths = torch.randn(3, size, 32).to(device), torch.tensor([size, 0, 7], device="cpu")
        with torch.compiler.set_stance(stance):
            actual = encoder_results(compiled, x, lengths, "kernel")
        assert_close(actual, encoder_results(encoder, x, lengths, "grid"), atol=1e-3, rtol=1e-3)
    assert len(launches) == 6


def test_autocast_reaches_the_kernel_in_half_precision(launches, device):
    layer, x = (
        harken.MultiHeadAttention(dim=32, num_heads=2, positions="relative").to(device),
        torch.randn(2, 9, 32).to(device),
    )
    with torch.autocast(x.device.type, torch.float16):
        actual = encoder_results(layer, x, [9, 4], "kernel")
    wanted = encoder_results(layer, x, [9, 4], "grid")
    assert_close(actual, wanted, atol=0.05, rtol=0.05, check_dtype=False)
    assert {dtype for _, dtype in launches} == {torch.float16}


@pytest.mark.skipif(not ON_GPU, reason="PyTorch's flash attention needs CUDA")
@pytest.mark.parametrize("window", [Window(), Window.causal(), Window(9, 3), Window(left=5)])
@pytest.mark.parametrize("keys", [[90, 4, 33], [120, 2, 70]])
def test_flash_attention_for_packed_items(window, keys, device):
    q, k, v = (
        harken.pack([torch.randn(n, 2, 64).to(device).half() for n in sizes]).map(
            torch.Tensor.requires_grad_
        )
        for sizes in ([90, 4, 33], keys, keys)
    )
    task, sources = ops.Task(0.1, window, align_end=True), (q.values, k.values, v.values)
    with harken.attention_route("varlen"), mock.patch.object(ops.attention.grid, "run", None):
        results = ops.attend(q, k, v, task).values, expected(q, k, v, task, None).half()
    results = [(y, torch.autograd.grad(y.sin().sum(), sources)) for y in results]
    assert_close(*results, atol=0.05, rtol=0.02)


def test_a_streams_keys_are_read_in_place(launches, device):
    window = Window.chunked(4, 2)
    layer = harken.MultiHeadAttention(dim=32, num_heads=2, positions="relative", window=window)
    live, x = (
        harken.stream(reference.randomized(layer).to(device)),
        torch.randn(2, 20, 32).to(device),
    )
    with harken.attention_route("kernel"):
        y = torch.cat([live.push(piece) for piece in x.split(4, 1)], 1)
    assert len(launches) == 5
    assert_close(y, layer(x), atol=1e-3, rtol=1e-3)
