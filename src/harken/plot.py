"""Pictures of attention. Each function returns a Matplotlib figure, and opens no window."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from harken.core.checks import check_counts, check_instance, describe
from harken.core.extras import require
from harken.core.recorder import Recording
from harken.core.window import Window

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["alignment", "attention", "window"]


def attention(maps: Recording | Mapping[str, Tensor], *, item: int = 0, title: str = "") -> Figure:
    """One item's maps without their padding: a row for each layer, and a column for each head."""
    maps = maps.attention if isinstance(maps, Recording) else maps
    check_instance("maps", maps, Mapping, "recording.attention")
    if not maps:
        raise ValueError("there are no maps. Call the model inside harken.record(model)")
    if item not in range(batch_size := len(next(iter(maps.values())))):
        raise ValueError(f"item must index the {batch_size} items of the batch, got {item}")
    heads = max(weights.shape[1] for weights in maps.values())
    figure = _figure(2.2 * heads + 0.8, 2.2 * len(maps) + 0.7, title)
    figure.supxlabel("key")
    figure.supylabel("query")
    rows = figure.subplots(len(maps), heads, squeeze=False, sharex="row", sharey="row")
    for row, (name, weights) in zip(rows, maps.items(), strict=True):
        row[0].set_ylabel(name, parse_math=False, fontsize="small")
        for head, (axes, grid) in enumerate(zip(row, _real(weights[item]), strict=False)):
            axes.imshow(grid, aspect="auto", vmin=0)
            axes.set_title(f"head {head}", fontsize="small")
        for axes in row[weights.shape[1] :]:
            axes.set_axis_off()
    return figure


def alignment(
    weights: Tensor,
    *,
    queries: Sequence[str] | None = None,
    keys: Sequence[str] | None = None,
    title: str = "",
) -> Figure:
    """One item's ``[queries, keys]`` weights, or the mean of its heads, with each token's label."""
    if not isinstance(weights, Tensor) or weights.dim() not in (2, 3):
        raise ValueError(
            f"weights must be one item's [(heads,) queries, keys], got {describe(weights)}"
        )
    sizes = [None if labels is None else len(labels) for labels in (queries, keys)]
    grid = _real(weights if weights.dim() == 3 else weights[None], sizes).mean(0)
    height, width = (min(max(0.28 * size + 1, 3), 14) for size in grid.shape)
    figure = _figure(width + 1, height, title)
    axes = figure.subplots()
    figure.colorbar(axes.imshow(grid, aspect="auto", vmin=0), label="weight")
    for axis, labels in ((axes.yaxis, queries), (axes.xaxis, keys)):
        if labels is not None:
            turn = 90 if axis is axes.xaxis and any(len(str(text)) > 2 for text in labels) else 0
            axis.set_ticks(range(len(labels)), list(labels), parse_math=False, rotation=turn)
    axes.set(xlabel="key", ylabel="query")
    return figure


def window(window: Window, length: int = 32) -> Figure:
    """The keys that each of ``length`` queries sees."""
    check_instance("window", window, Window, "harken.Window.causal()")
    check_counts(length=length)
    figure, times = _figure(4.2, 4.2, str(window)), torch.arange(length)
    axes = figure.subplots()
    axes.imshow(window.visible(times[:, None], times), cmap="Blues", vmin=0, vmax=1.3)
    axes.set(xlabel="key", ylabel="query")
    return figure


def _figure(width: float, height: float, title: str) -> Figure:
    figure = require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
    if title:
        figure.suptitle(title, parse_math=False)
    return figure


def _real(weights: Tensor, sizes: Sequence[int | None] = (None, None)) -> Tensor:
    """Crop ``[heads, queries, keys]`` to ``sizes``, or else to where its zeros begin."""
    weights = weights.detach().float().cpu()
    for axis, size in enumerate(sizes, 1):
        used = max([0, *weights.nonzero()[:, axis].unique().add(1).tolist()])
        if size is not None and not used <= size <= weights.shape[axis]:
            raise ValueError(f"{('queries', 'keys')[axis - 1]} must hold {used} labels, got {size}")
        weights = weights.narrow(axis, 0, max(used, 1) if size is None else size)
    return weights
