import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import harken
from harken import ops
from tests import reference, strategies

sizes = st.lists(st.integers(0, 40), min_size=1, max_size=4)


@given(sizes, st.sampled_from([1, 3, 8, 31]), st.booleans(), strategies.windows)
def test_depthwise_equals_the_formula(sizes, taps, causal, window):
    items = [torch.randn(n, 3, dtype=torch.float64) for n in sizes]
    weight, bias = torch.randn(3, 1, taps).double(), torch.randn(3).double()
    past = taps - 1 if causal else taps // 2
    y = ops.convolve(harken.pack(items), weight, bias, past=past, window=window)
    assert_close(y.unbind(), [reference.depthwise(x, weight, bias, past, window) for x in items])


@given(sizes, st.integers(1, 3))
def test_strided_2d_equals_each_item_alone(sizes, stride):
    items = [torch.randn(n + 1, 7, 2) for n in sizes]
    weight = torch.randn(4, 2, 3, 3)
    y = ops.convolve(harken.pack(items), weight, past=1, stride=stride)
    alone = [F.conv2d(x.permute(2, 0, 1), weight, None, stride, 1).permute(1, 2, 0) for x in items]
    assert_close(y.unbind(), alone)


@pytest.mark.parametrize("window", [harken.Window(), harken.Window.chunked(3)])
def test_gradcheck(window):
    x = harken.pack([torch.randn(n, 2).double() for n in (7, 0, 2)])

    def convolve(values, weight):
        return ops.convolve(x.with_values(values), weight, past=2, window=window).values

    weight = torch.randn(2, 1, 5).double()
    assert torch.autograd.gradcheck(convolve, (x.values.requires_grad_(), weight.requires_grad_()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_few_channels_in_half_precision_without_gradients(dtype):
    x, weight = harken.pack(torch.randn(2, 24, 16)), torch.randn(16, 1, 31) / 5
    expected = ops.convolve(x, weight, past=15).values
    actual = ops.convolve(x.to(dtype), weight.to(dtype), past=15).values
    assert_close(actual.float(), expected, atol=0.05, rtol=0.05)


def test_a_line_that_is_cut_for_training_gives_each_items_results_and_gradients():
    items = [torch.randn(n, 5, 2, dtype=torch.float64, requires_grad=True) for n in (301, 0, 410)]
    weight = torch.randn(3, 2, 3, 3, dtype=torch.float64, requires_grad=True)

    def with_gradients(y):
        return y, torch.autograd.grad(y.sin().sum(), [weight, items[0], items[2]])

    alone = (F.conv2d(x.permute(2, 0, 1), weight, None, 2, 1).permute(1, 2, 0) for x in items[::2])
    y = ops.convolve(harken.pack(items), weight, past=1, stride=2)
    assert_close(with_gradients(y.values), with_gradients(torch.cat(list(alone))))


@pytest.mark.parametrize("taps", [(5,), (3, 3)])
def test_a_depthwise_gradient_has_its_weights_strides_as_ddp_expects(taps):
    weight = torch.randn(8, 1, *taps, requires_grad=True)
    ops.convolve(
        harken.pack(torch.randn(2, 20, *taps[1:], 8)), weight, past=1
    ).values.sum().backward()
    assert weight.grad.stride() == weight.stride()


@pytest.mark.parametrize(
    ("frames", "line"),
    [([5.0], [5, 5, 5, 5, 5, 5, 5]), ([1.0, 2.0, 4.0], [2, 4, 2, 1, 2, 4, 2, 1, 2])],
)
def test_one_item_shorter_than_the_kernel_is_reflected_back_and_forth(frames, line):
    weight = torch.randn(1, 1, 7)
    y = ops.convolve(harken.pack([torch.tensor(frames)[:, None]]), weight, past=3, reflect=True)
    assert_close(y.values.T, F.conv1d(torch.tensor([line]).float(), weight))


@pytest.mark.parametrize(("bands", "factor"), [(1, 4), (2, 4), (3, 8), (4, 8)])
def test_bfloat16_gradients_of_a_single_band(bands, factor):
    sizes = {"input_dim": bands, "dim": 32, "factor": factor, "activation": "tanh"}
    layer, x = harken.ConvolutionalSubsampling(**sizes), torch.randn(3, 200, bands)

    def gradient(cast):
        torch.full((1 << 18,), torch.nan)  # For the kernel to find, if it reads freed memory.
        with torch.autocast("cpu", enabled=cast):
            y, _ = layer(x, [200, 90, 33])
        return torch.autograd.grad(y.float().square().sum(), layer.stages[-1].weight)[0]

    expected = gradient(False)
    assert (gradient(True) - expected).norm() < 0.01 * expected.norm()
