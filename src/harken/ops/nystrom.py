"""Nyström attention (Xiong et al., 2021): two thin attentions, joined by a small inverse."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from harken.core.checks import check_choice, check_counts
from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.ops.attention import Task, attend
from harken.ops.dispatch import at_least_float32, no_autocast

Segments = Literal["even", "padded"]


@dataclass(frozen=True)
class Nystrom:
    """The approximation's settings, which `NystromAttention` describes."""

    num_landmarks: int
    iterations: int
    segments: Segments

    def __post_init__(self) -> None:
        check_counts(num_landmarks=self.num_landmarks, inverse_iterations=self.iterations)
        check_choice("segments", self.segments, get_args(Segments))


def attend_nystrom(
    queries: Packed, keys: Packed, values: Packed, task: Task, nystrom: Nystrom
) -> Packed:
    """Approximate `attend`. An item with no more queries or keys than landmarks is exact."""
    rows, columns, count = queries.layout, keys.layout, nystrom.num_landmarks
    known = not torch.compiler.is_compiling()
    if known and all(min(pair) <= count for pair in zip(rows.sizes, columns.sizes, strict=True)):
        return attend(queries, keys, values, task)
    if task.observe:
        task.observe(_weights(queries, keys, task, nystrom))
    task = task._replace(observe=None)
    few_queries, few_keys = _landmarks(queries, nystrom), _landmarks(keys, nystrom)
    summaries = attend(few_queries, keys, values, task)
    q, k, v = (x.layout.pad(x.values, count) for x in (few_queries, few_keys, summaries))
    mixed = _solve(q, k, v, task.scale, nystrom.iterations)
    # The landmarks of a short item are its own frames.
    if not known or min(columns.sizes) <= count:
        own = few_keys.layout.pad(_landmarks(values, nystrom).values, count)
        mixed = torch.where((columns.lengths <= count)[:, None, None, None], own, mixed)
    y = attend(queries, few_keys, few_keys.with_values(few_keys.layout.unpad(mixed)), task)
    if known and min(rows.sizes) > count:
        return y
    exact = v[rows.items, rows.positions.clamp(max=count - 1)]
    return y.with_values(
        torch.where((rows.lengths <= count)[rows.items, None, None], exact, y.values)
    )


def _landmarks(x: Packed, nystrom: Nystrom) -> Packed:
    """The means of each item's segments, or its frames if it has no more than that."""
    layout, count = x.layout, nystrom.num_landmarks

    def plan() -> tuple[Layout, Tensor, Tensor]:
        if torch.compiler.is_compiling():
            few = Layout.from_lengths(layout.lengths.clamp(max=count), count)
        else:
            few = Layout.from_sizes([min(size, count) for size in layout.sizes], layout.device)
        lengths, places = layout.lengths[layout.items], layout.positions
        if nystrom.segments == "even":
            segments = places * count // lengths
        else:
            size = (lengths + count - 1) // count
            segments = (places + size * count - lengths) // size
        rows = few.offsets[layout.items] + torch.where(lengths > count, segments, places)
        sizes = rows.new_zeros(few.total).index_add(0, rows, torch.ones_like(rows))
        return few, rows, sizes.clamp(min=1)[:, None, None]

    few, rows, sizes = layout.cached(("landmarks", count, nystrom.segments), plan)
    frames = x.values.to(at_least_float32(x.values.dtype))
    sums = frames.new_zeros(few.total, *frames.shape[1:]).index_add_(0, rows, frames)
    return Packed((sums / sizes).to(x.values.dtype), few)


def _solve(q: Tensor, k: Tensor, v: Tensor, scale: float, iterations: int) -> Tensor:
    """``pinv(softmax(q k)) v`` on ``[batch, landmarks, heads, width]`` (Razavi et al., 2014)."""
    dtype = v.dtype
    q, k, v = (x.transpose(1, 2).to(at_least_float32(dtype)) for x in (q, k, v))
    with no_autocast(q.device):
        weights = (q * scale @ k.mT).softmax(-1)
        # Rows sum to one, so the largest column sum bounds the spectrum of all of an item's heads.
        inverse = weights.mT / weights.sum(2, keepdim=True).amax((1, 3), keepdim=True)
        weights, inverse = weights.flatten(0, 1), inverse.flatten(0, 1)
        eye = torch.eye(q.shape[2], dtype=q.dtype, device=q.device)
        for _ in range(iterations):
            product = torch.bmm(weights, inverse)
            factor = torch.baddbmm(eye, product, 7 * eye - product, beta=15, alpha=-1)
            factor = torch.baddbmm(eye, product, factor, beta=13 / 4, alpha=-1 / 4)
            inverse = torch.bmm(inverse, factor)
        return (inverse.unflatten(0, q.shape[:2]) @ v).transpose(1, 2).to(dtype)


def _weights(queries: Packed, keys: Packed, task: Task, nystrom: Nystrom) -> Tensor:
    """The output is linear in the values, so the weights are the output for an identity."""
    layout, like = keys.layout, keys.values
    eye = torch.eye(layout.longest, dtype=like.dtype, device=like.device)
    identity = keys.with_values(eye[layout.positions, None].repeat(1, like.shape[1], 1))
    y = attend_nystrom(queries, keys, identity, Task(task.scale), nystrom)
    return y.layout.pad(y.values).transpose(1, 2)
