"""The sum over all paths through transducer lattices, one diagonal at a time."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harken.core.devices import float64_device, integers
from harken.core.layout import Layout


class _Graph(NamedTuple):
    """The pairs of all items, sorted by their frame plus their tokens, so that arcs lead onward.

    Attributes:
        order: Each sorted pair's row in the scores.
        counts: The pairs on each diagonal.
        targets: Where each arc leads. After the last pair come the end, and then a dead end.
        starts: Each item's first pair.
    """

    order: Tensor
    counts: list[int]
    targets: Tensor
    starts: Tensor


def sum_paths(
    scores: Tensor, frames: Sequence[int], tokens: Sequence[int], arcs: Sequence[tuple[int, int]]
) -> Tensor:
    """Each item's log of the summed probability of its paths, which is summed in float64.

    A path begins at the first frame, before any token. It ends with an arc that emits nothing and
    leads just past the last frame, after all tokens.

    Args:
        scores: The log-probability of each arc from each pair, ``[pairs, arcs]``. An item has a
            pair for each frame and each count of tokens from none to all, the frames outermost.
        frames, tokens: How many each item has.
        arcs: The frames and the tokens by which each advances.
    """
    device = float64_device(scores.device)
    totals = _SumPaths.apply(scores.to(device).double(), _graph(frames, tokens, arcs, device))
    return totals.to(scores.dtype).to(scores.device)


def _graph(
    frames: Sequence[int],
    tokens: Sequence[int],
    arcs: Sequence[tuple[int, int]],
    device: torch.device,
) -> _Graph:
    widths = [count + 1 for count in tokens]
    pairs = Layout.from_sizes([a * b for a, b in zip(frames, widths, strict=True)], device)
    length, width = (integers(sizes, device)[pairs.items, None] for sizes in (frames, widths))
    frame, token = pairs.positions[:, None] // width, pairs.positions[:, None] % width
    order = (frame + token)[:, 0].argsort(stable=True)
    end, dead_end = pairs.total, pairs.total + 1
    rows = torch.arange(pairs.total + 2, device=device)
    places = rows.scatter(0, order, rows[:end])
    skipped, emitted = (integers(steps, device) for steps in zip(*arcs, strict=True))
    frame, token = frame + skipped, token + emitted
    targets = rows[:end, None] + skipped * width + emitted
    targets = targets.masked_fill((frame >= length) | (token >= width), dead_end)
    targets = targets.masked_fill((frame == length) & (token == width - 1) & (emitted == 0), end)
    no_pairs = torch.where(integers(tokens, device) == 0, end, dead_end)
    starts = torch.where(pairs.lengths > 0, pairs.offsets, no_pairs)
    counts = _diagonals(frames, widths)
    return _Graph(order, counts, places[targets[order]], places[starts])


def _diagonals(frames: Sequence[int], widths: Sequence[int]) -> list[int]:
    """A rectangle's diagonals grow, stay level and shrink, so their counts have four bends."""
    bends = [0] * (max(frames, default=0) + max(widths, default=0) + 1)
    for length, width in zip(frames, widths, strict=True):
        for place, change in ((0, 1), (length, -1), (width, -1), (length + width, 1)):
            bends[place] += change
    return [count for count in accumulate(accumulate(bends)) if count]


class _SumPaths(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, graph: _Graph) -> Tensor:
        # The log-probability of reaching the end from each pair.
        remaining = scores.new_full((len(scores) + 2,), -torch.inf)
        remaining[-2:-1] = 0
        through = scores[graph.order]
        parts = (x.split_with_sizes(graph.counts) for x in (through, graph.targets, remaining[:-2]))
        for arcs, targets, own in reversed(list(zip(*parts, strict=True))):
            torch.logsumexp(arcs.add_(remaining.take(targets)), 1, out=own)
        ctx.graph = graph
        ctx.save_for_backward(through, remaining)
        return remaining[graph.starts]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """An arc's gradient is the share of the paths that take it, which flows from the start."""
        if torch.is_grad_enabled():
            raise RuntimeError("the transducer loss has no second derivative")
        graph, (through, remaining) = ctx.graph, ctx.saved_tensors
        flows = (through - remaining[:-2, None]).exp_().masked_fill_(through == -torch.inf, 0)
        arrived = torch.zeros_like(remaining).index_add_(0, graph.starts, grad)
        parts = (x.split_with_sizes(graph.counts) for x in (flows, graph.targets, arrived[:-2]))
        for arcs, targets, own in zip(*parts, strict=True):
            arrived.index_add_(0, targets.flatten(), arcs.mul_(own[:, None]).flatten())
        return torch.empty_like(flows).index_copy_(0, graph.order, flows), None
