"""Convolution over packed items: one channels-last call on all items, joined with gaps."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.core.window import FULL, Time, Window
from harken.ops.depthwise import convolve_depthwise, suits_depthwise
from harken.ops.dispatch import is_plain_cpu, needs_gradient
from harken.ops.linear import linear
from harken.ops.rounding import round_rows

# The results of each piece of joined 2-D frames. Round numbers of rows are multiples of it.
_PIECE = 16


class _Placement(NamedTuple):
    """Where frames lie once the items are joined, and where their results lie."""

    size: int
    inputs: Tensor
    outputs: Tensor
    strided: Layout | None  # Not the input's own layout, whose cache holds this placement.
    mirror: tuple[Tensor, Tensor] | None  # Places in the gaps, and the places that they reflect.


def convolve(
    x: Packed,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    past: int,
    stride: int = 1,
    dilation: int = 1,
    window: Window = FULL,
    reflect: bool = False,
    valid: bool = False,
) -> Packed:
    """Convolve each item over time, with zeros beyond its ends.

    Args:
        x: Frames of ``[channels]``, or of ``[bands, channels]`` for a 2-D convolution.
        weight: As for `torch.nn.Conv1d`, or `torch.nn.Conv2d` with time first. Its
            shape gives the groups.
        bias: One number per output channel.
        past: How many taps lie before the present frame.
        stride: Keep every ``stride``-th frame, from the first, and every such band.
        dilation: The frames from one tap to the next.
        window: Taps past its right edge read zeros. Its left edge does not apply.
        reflect: Read the item's reflection beyond its ends and its outer bands, unless the window
            hides the future.
        valid: Keep only the results whose taps all lie within the item. It needs ``past=0``.
    """
    if not 0 <= past < weight.shape[2]:
        raise ValueError(f"past must be one of the {weight.shape[2]} taps, got {past}")
    if valid:
        y = _convolve_joined(x, weight, bias, past, stride, dilation)
        taps = (weight.shape[2] - 1) * dilation + 1
        # Half the sum of a number and its magnitude clamps integers and tensors alike.
        kept = x.layout.resized(
            lambda n: (n - taps + stride + abs(n - taps + stride)) // (2 * stride)
        )
        if kept.is_single:
            return Packed(y.values[: kept.total], kept)
        return Packed(y.values.index_select(0, y.layout.offsets[kept.items] + kept.positions), kept)
    if stride == 1 and suits_depthwise(x, weight, bias):
        layout = x.layout

        def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            weights = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
            return _in_window(
                Packed(x, layout), *weights, past, 1, dilation, window, reflect
            ).values

        return convolve_depthwise(x, weight, bias, past, dilation, window, reflect, plain)
    return _in_window(x, weight, bias, past, stride, dilation, window, reflect)


def _in_window(
    x: Packed,
    weight: Tensor,
    bias: Tensor | None,
    past: int,
    stride: int,
    dilation: int,
    window: Window,
    reflect: bool,
) -> Packed:
    if window.right is None:
        return _convolve_joined(x, weight, bias, past, stride, dilation, reflect=reflect)
    if stride != 1:
        raise ValueError("a window counts frames after subsampling, so it needs stride=1")
    seen = past + 1 + window.right // dilation
    y = _convolve_joined(x, weight[:, :, :seen], bias, past, 1, dilation)
    future = min(weight.shape[2] - past, (window.chunk - 1) // dilation + 1)
    if future == 1:
        return y
    # Inside a chunk, the taps on the future are a convolution that takes chunks as its items.
    ahead = F.pad(weight[:, :, past + 1 : past + future], (0, 0) * (weight.dim() - 3) + (1, 0))
    return y + _convolve_joined(x, ahead, None, 0, 1, dilation, chunk=window.chunk)


def _convolve_joined(
    x: Packed,
    weight: Tensor,
    bias: Tensor | None,
    past: int,
    stride: int,
    dilation: int,
    *,
    chunk: int | None = None,
    reflect: bool = False,
) -> Packed:
    # From here on they count frames, those between the taps included.
    taps, past = (weight.shape[2] - 1) * dilation + 1, past * dilation
    if weight.dim() == 4 and reflect:
        x = x.map(lambda frames: _reflect_bands(frames, weight.shape[3] // 2))
    slide = partial(_slide, weight=weight, bias=bias, dilation=dilation, pad_bands=not reflect)
    if x.layout.is_single and chunk is None and x.layout.total:
        frames, size = x.values, x.layout.total
        layout = x.layout if stride == 1 else x.layout.resized(lambda n: (n + stride - 1) // stride)
        # A round number of results or, with a stride, of the rows that `_pieces` cuts.
        rows = round_rows(size) + taps - 1 if stride == 1 else round_rows(size + taps)
        after = rows - size - past
        if reflect:
            times = torch.arange(-past, size + after, device=frames.device)
            alone = frames.index_select(0, _reflected(times, max(2 * size - 2, 1)))
        else:
            alone = F.pad(frames, (0, 0) * (frames.dim() - 1) + (past, after))
        return Packed(slide(alone, stride=stride)[: layout.total], layout)
    shape = (taps, past, stride, chunk, reflect)
    placement = x.layout.cached(("placement", *shape), lambda: _lay_out(x.layout, *shape))
    values = x.values.new_zeros(placement.size, *x.values.shape[1:])
    values.index_put_((placement.inputs,), x.values)
    if placement.mirror is not None:
        values.index_put_(placement.mirror[:1], values.index_select(0, placement.mirror[1]))
    values = slide(values, stride=stride)
    return Packed(values.index_select(0, placement.outputs), placement.strided or x.layout)


def _slide(
    values: Tensor, weight: Tensor, bias: Tensor | None, stride: int, dilation: int, pad_bands: bool
) -> Tensor:
    """Convolve one sequence over time, without padding it."""
    flat, groups = weight.dim() == 3, values.shape[-1] // weight.shape[1]
    span = (weight.shape[2] - 1) * dilation + 1
    if flat and groups == 1 and is_plain_cpu(values):
        # As one product, the weight is not laid out anew on every call.
        patches = values.unfold(0, span, stride)[..., ::dilation]
        return linear(patches.flatten(1), weight.flatten(1), bias)
    training = needs_gradient(weight)
    if training and weight.shape[1] == 1:
        # Otherwise its gradient has another stride on that axis, about which DDP warns.
        weight = weight.flatten().view(weight.shape)
    if flat:
        values, weight = values.unsqueeze(1), weight.unsqueeze(3)
    elif values.shape[1] == 1:
        # The outer taps read padding only, and with them oneDNN's bfloat16 gradient is garbage.
        weight = weight.narrow(3, weight.shape[3] // 2, 1)
    padding = (0, weight.shape[3] // 2 if pad_bands else 0)
    cut = not flat and training and is_plain_cpu(values)
    images = _pieces(values, span, stride) if cut else values[None]
    options = stride, padding, (dilation, 1), groups
    images = F.conv2d(images.permute(0, 3, 1, 2), weight, bias, *options)
    return images.permute(0, 2, 3, 1).flatten(0, 2 if flat else 1)


def _pieces(values: Tensor, taps: int, stride: int) -> Tensor:
    """Cut one sequence into a batch, for which oneDNN finds the weight's gradient much faster."""
    size = _PIECE * stride
    if len(values) % size or len(values) < 4 * size or not 0 < taps - stride <= size:
        return values[None]
    pieces = values.unflatten(0, (-1, size))
    return torch.cat([pieces, pieces[:, : taps - stride].roll(-1, 0)], dim=1)


def _lay_out(
    layout: Layout, taps: int, past: int, stride: int, chunk: int | None, reflect: bool
) -> _Placement:
    """Start each item on a multiple of the stride, with a gap after it or after each chunk."""
    gap = taps - 1 if reflect else max(past, taps - 1 - past)

    def span(length: Time) -> Time:
        gaps = 1 if chunk is None else length // chunk + 1
        return (length + gap * gaps + stride - 1) // stride * stride

    def places(rows: Layout, step: int) -> Tensor:
        frames = rows.positions * step
        return starts[rows.items] + (frames if chunk is None else frames + frames // chunk * gap)

    spans = span(layout.lengths)
    starts = spans.cumsum(0) - spans
    if torch.compiler.is_compiling():
        size = layout.batch_size * span(layout.longest) + 2 * taps
    else:
        size = round_rows(sum(map(span, layout.sizes)) + taps)
    inputs = places(layout, 1)
    mirror = _mirror(starts + past, layout.lengths, past, taps - 1 - past) if reflect else None
    if stride == 1:
        return _Placement(size, inputs + past, inputs, None, mirror)
    strided = layout.resized(lambda length: (length + stride - 1) // stride)
    return _Placement(size, inputs + past, places(strided, stride) // stride, strided, mirror)


def _reflect_bands(frames: Tensor, count: int) -> Tensor:
    bands = frames.shape[1]
    places = torch.arange(-count, bands + count, device=frames.device)
    return frames.index_select(1, _reflected(places, max(2 * bands - 2, 1)))


def _mirror(firsts: Tensor, lengths: Tensor, past: int, future: int) -> tuple[Tensor, Tensor]:
    firsts, lengths = firsts[:, None], lengths[:, None]
    steps = torch.arange(-past, future, device=firsts.device)
    times = torch.where(steps < 0, steps, lengths + steps)
    sources = _reflected(times, (2 * lengths - 2).clamp(min=1))
    return (firsts + times).flatten(), (firsts + sources).flatten()


def _reflected(times: Tensor, period: Tensor | int) -> Tensor:
    """An item that is shorter than the kernel is reflected back and forth."""
    phases = times.abs() % period
    return torch.minimum(phases, period - phases)
