"""Each kernel against float64, at awkward sizes and strides."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import harken
from harken import Window, ops
from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.ops import cpu, frozen, recurrent
from harken.ops.attention import operator
from harken.ops.dropout_masks import draw_mask, draw_seeds, dropout_rule
from harken.ops.pointwise import ACTIVATIONS
from tests import strategies
from tests.ops.cpu.guards import assert_like_float64, guarded, poisoned

widths = st.sampled_from([1, 2, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 130])
rows = st.sampled_from([1, 2, 3, 5, 7, 13, 33, 65, 131])
gaps = st.sampled_from([0, 1, 19])
dtypes = st.sampled_from([torch.float32, torch.float32, torch.bfloat16])
rates = st.sampled_from([0.0, 0.3, 1.0])
activations = st.sampled_from(list(ACTIVATIONS))
lengths = st.lists(strategies.lengths, min_size=1, max_size=5).filter(any)
some = settings(max_examples=30)


def random(*shape, dtype=torch.float32, gap=0, scale=1.0):
    return poisoned(torch.randn(shape) * scale, dtype, gap)


def layout_of(sizes):
    return Layout.from_sizes(sizes, torch.device("cpu"))


@some
@given(rows, widths, gaps, dtypes, activations, st.booleans(), rates)
def test_activations(rows, width, gap, dtype, name, gated, p):
    x = random(rows, width * (1 + gated), dtype=dtype, gap=gap, scale=3)
    kernels = ["activate", "activate_backward"] if gated or p or name != "identity" else []
    assert_like_float64(
        lambda x: ops.activate(x, name, gated=gated, dropout=p),
        [x],
        *kernels,
        reference=lambda x: draw_mask(rows, width, p).apply(ops.activate(x, name, gated=gated)),
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_at_the_ends_of_the_range(name):
    x = torch.tensor([[-1e30, -1e4, -89.0, -20, -1e-30, 0, 1e-30, 20, 89, 1e4, 1e30, torch.nan]])
    assert_close(ops.activate(x, name), ACTIVATIONS[name](x.double()).float(), equal_nan=True)


@some
@given(rows, widths.filter(lambda n: n > 2), gaps, dtypes, activations, st.booleans())
def test_norms(rows, width, gap, dtype, name, biased):
    x = poisoned(torch.randn(rows, width) + 5, dtype, gap)
    assert_like_float64(
        lambda x, weight, bias: ops.normalize(x, ops.LayerNorm(weight, bias, 1e-2), name),
        [x, random(width), random(width) if biased else None],
        "add_norm",
        "add_norm_backward",
    )


@some
@given(rows, widths.filter(lambda n: n > 2), gaps, dtypes, rates)
def test_residual_sums(rows, width, gap, dtype, p):
    def fused(x, branch, *affine, p=p, weight=0.5):
        return ops.add_and_normalize(x, branch, ops.LayerNorm(*affine, 1e-2), p, weight)

    def reference(x, branch, *affine):
        return fused(x, draw_mask(rows, width, p, 0.5).apply(branch), *affine, p=0, weight=1)

    inputs = [random(rows, width, dtype=t, gap=gap) for t in (torch.float32, dtype)]
    inputs += [random(width), random(width)]
    assert_like_float64(fused, inputs, "add_norm", "add_norm_backward", reference=reference)


@some
@given(rows, st.integers(1, 3), widths, gaps, dtypes)
def test_rotation(rows, heads, pairs, gap, dtype):
    table = ops.sinusoids(torch.arange(rows), 2 * pairs)[:, None]
    table = poisoned(table, gap=gap).detach()
    x = random(rows, heads, 2 * pairs, dtype=dtype, gap=gap)
    assert_like_float64(lambda x: ops.rotate(x, table), [x], "rotate")


@some
@given(
    lengths, widths, gaps, dtypes, st.sampled_from([1, 3, 17, 31]), strategies.windows, st.data()
)
def test_depthwise_convolutions(sizes, width, gap, dtype, taps, window, data):
    past = data.draw(st.sampled_from([taps // 2, taps - 1]))
    reflect, biased = data.draw(st.booleans()), data.draw(st.booleans())

    def convolve(x, weight, bias):
        options = {"past": past, "window": window, "reflect": reflect}
        return ops.convolve(Packed(x, layout_of(sizes)), weight, bias, **options).values

    x = random(sum(sizes), width, dtype=dtype, gap=gap)
    inputs = [x, random(width, 1, taps, gap=gap), random(width) if biased else None]
    assert_like_float64(convolve, inputs, "convolve", "convolve_backward")


@some
@given(rows, widths, widths, gaps, st.booleans())
@example(300, 270, 140, 1, True)
def test_products(rows, inputs, outputs, gap, biased):
    def products(x, weight, grad, bias):
        return (
            cpu.products.few_rows(x, weight, bias),
            cpu.products.few_rows_back(grad, weight),
            cpu.products.outer_sum(grad, x),
        )

    def reference(x, weight, grad, bias):
        return F.linear(x, weight, bias), grad @ weight, grad.T @ x

    shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
    operands = [*(random(*shape, gap=gap) for shape in shapes), random(outputs) if biased else None]
    assert_like_float64(products, operands, reference=reference, gradients=False)


@some
@given(rows, widths, widths, gaps, st.sampled_from(list(frozen.FUSED)), st.booleans())
def test_int8_products_on_both_layouts(rows, inputs, outputs, gap, name, biased):
    codes, scale = frozen.quantize_rows(torch.randn(outputs, 4 * inputs))
    if not (weight := frozen.prepack(codes)).is_mkldnn:
        pytest.skip("this processor has no int8 products")
    x, scale = random(rows, 4 * inputs, gap=gap).detach(), poisoned(scale).detach()
    bias = random(outputs).detach() if biased else None
    step = x.abs().amax(1, keepdim=True) / frozen._levels()
    rounded = (x / step).round().double() * step
    expected = F.linear(rounded, codes * scale.double()[:, None]) + (bias if biased else 0)
    with guarded("round_to_codes", "scale_sums"):
        first = frozen.frozen_linear(x, weight, scale, bias, name)
    if frozen.can_wait(codes):
        with guarded("project_bytes"):
            assert frozen.frozen_linear(x, codes, scale, bias, name).equal(first)
    # A number half way between two codes may take either.
    tipped = 2 * float(step.max() * scale.max()) * 127
    errors = (first - ACTIVATIONS[name or "identity"](expected)).abs()
    assert errors.max() <= tipped
    assert errors.median() <= 1e-5 * max(expected.abs().max(), 1)


@some
@given(lengths, widths, gaps, st.booleans(), st.integers(1, 2), st.sampled_from([1, 3]))
def test_recurrences(sizes, hidden, gap, lstm, sides, threads):
    def run(route):
        def call(x, state, *weights):
            y, final = route(Packed(x, layout_of(sizes)), list(weights), state)
            return y.values, final

        return call

    gates = (3 + lstm) * hidden
    shapes = [(gates, 5), (gates, hidden), (gates,), (gates,)] * sides
    inputs = [random(sum(sizes), 5, gap=gap), random(1 + lstm, sides, len(sizes), hidden)]
    inputs += [random(*shape, gap=gap, scale=0.5 / hidden**0.5) for shape in shapes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        assert_like_float64(
            run(lambda *operands: recurrent.recur_fused(*operands, None, torch.float32)),
            inputs,
            "recur",
            "recur_backward",
            reference=run(recurrent._recur_plain),
        )


@given(
    sizes=st.lists(st.tuples(strategies.lengths, strategies.lengths), min_size=1, max_size=4),
    window=strategies.windows,
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    head=st.tuples(widths, widths),
    gap=gaps,
    dtype=dtypes,
)
@example([(600, 600), (3, 3)], Window(), (False, True, True, True), (9, 16), 1, torch.float32)
@example([(300, 600), (2, 300)], Window(), (True, True, True, False), (9, 7), 1, torch.bfloat16)
@example([(2, 600)], Window(300, 0), (True, True, True, False), (33, 32), 1, torch.float32)
@example([(450, 0)], Window(70, 9), (False, True, True, True), (8, 8), 0, torch.float32)
def test_attention(sizes, window, flags, head, gap, dtype):
    (cross, align_end, relative, gradients), (width, value_width) = flags, head
    queries = layout_of([n for n, _ in sizes])
    keys = layout_of([n for _, n in sizes]) if cross else queries
    reach = max(queries.longest, keys.longest, 1)

    def attend(q, k, v, *term):
        term = ops.Relative(*term, reach - 1) if term else None
        task = ops.Task(width**-0.5, window, align_end, term)
        return ops.attend(Packed(q, queries), Packed(k, keys), Packed(v, keys), task).values

    shapes = [(queries.total, width), (keys.total, width), (keys.total, value_width)]
    shapes += [(queries.total, width), (2 * reach - 1, width)] * relative
    inputs = [random(rows, 2, width, dtype=dtype, gap=gap) for rows, width in shapes]
    kernels = ["attend", "attend_backward"][: 1 + gradients]
    assert_like_float64(attend, inputs, *kernels, gradients=gradients)


@pytest.mark.parametrize("length", [5, 300])
def test_both_passes_of_attention_drop_the_same_weights(length, monkeypatch):
    seeds, layout = draw_seeds(length, 2, 1), layout_of([length])
    monkeypatch.setattr(operator, "draw_seeds", lambda *shape, device: seeds)

    def attend(*x):
        return ops.attend(*(Packed(t, layout) for t in x), ops.Task(0.5, dropout=0.3)).values

    def reference(q, k, v):
        threshold, factor = dropout_rule(0.3)
        kept = seeds.permute(1, 0, 2) * seeds.permute(1, 2, 0) >= threshold
        weights = (torch.einsum("ihd,jhd->hij", q, k) * 0.5).softmax(2) * kept * factor
        return torch.einsum("hij,jhd->ihd", weights, v)

    inputs = [random(length, 2, 9, gap=1) for _ in range(3)]
    assert_like_float64(attend, inputs, "attend", "attend_backward", reference=reference)


@pytest.mark.parametrize("shape", [(300, 300), (2, 1, 300), (2, 2, 300, 300), (1, 2, 300, 1)])
def test_attention_reads_a_mask_in_inference(shape):
    layout, mask = layout_of([300, 4]), torch.rand(shape) > 0.5

    def attend(*x):
        return ops.attend(*(Packed(t, layout) for t in x), ops.Task(0.5, mask=mask)).values

    inputs = [random(304, 2, 16, gap=1) for _ in range(3)]
    assert_like_float64(attend, inputs, "attend", gradients=False)


@pytest.mark.parametrize("positions", ["relative", "rotary"])
def test_a_quantized_encoder_gives_an_item_the_same_bits_alone_and_batched(positions):
    encoder = harken.ConformerEncoder(dim=80, num_layers=2, num_heads=4, positions=positions)
    encoder, items = harken.quantize(encoder), [torch.randn(n, 80) for n in (301, 1, 37, 5, 200)]
    for _ in range(2):  # The first batch changes the weights' layout.
        alone = torch.cat([encoder(x[None])[0] for x in items])
        assert encoder(harken.pack(items)).values.equal(alone)
