"""Position schemes: how attention learns where frames are."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken import ops
from harken.core.checks import check_choice, check_counts, check_heads, describe
from harken.core.context import Context
from harken.core.devices import to_device
from harken.core.errors import Unsupported
from harken.core.module import Module, SequenceModule
from harken.core.packed import Packed
from harken.core.recorder import original
from harken.layers.basic import Linear
from harken.ops.dispatch import at_least_float32

PositionsName = Literal["relative", "rotary", "alibi", "sinusoidal", "learned"] | None

ABSOLUTE = ("sinusoidal", "learned")
_MOST_PENALTY = 1000.0


class Positions(Module):
    """A position scheme. It overrides the hooks that it needs; this one adds nothing.

    Attributes:
        scaled: Whether attention's scale applies to the term of `on_scores` too.
    """

    scaled = True

    def before_projection(self, x: Packed) -> Packed:
        """Change the frames, ``[dim]`` each, that queries or keys are projected from."""
        return x

    def on_heads(self, x: Packed) -> Packed:
        """Change projected queries or keys, ``[heads, width]`` each."""
        return x

    def on_scores(
        self, queries: Packed, past: int, future: int
    ) -> tuple[Packed, ops.Relative | None]:
        """Give the queries to use, and a term for keys up to ``past`` and ``future`` away."""
        return queries, None


class AddedPositions(Positions, SequenceModule):
    """A scheme that adds to the frames, and so is a layer by itself too."""

    def compute(self, x: Packed, context: Context) -> Packed:
        if x.values.dim() != 2 or not x.values.is_floating_point():
            raise ValueError(
                "positions are added to floating-point frames, [batch, time, dim], but each is "
                f"{describe(x.values[:1])}. For one item pass x[None], and embed tokens first"
            )
        return self.before_projection(x)


class SinusoidalPositions(AddedPositions):
    """Add fixed sinusoids to the frames (Vaswani et al., 2017).

    >>> SinusoidalPositions()(torch.zeros(1, 2, 2))[0]
    tensor([[0.0000, 1.0000],
            [0.8415, 0.5403]])
    """

    def before_projection(self, x: Packed) -> Packed:
        table = _sinusoid_rows(x, 10_000.0, x.values.dtype)
        return x.with_values(x.values + table)


class LearnedPositions(AddedPositions):
    """Add a learned vector for each of the first ``max_length`` times (Gehring et al., 2017).

    >>> LearnedPositions(dim=8, max_length=100).embedding
    Embedding(100, 8)
    """

    def __init__(self, *, dim: int, max_length: int = 2048) -> None:
        super().__init__()
        check_counts(dim=dim, max_length=max_length)
        self.input_dim, self.max_length = dim, max_length
        self.embedding = nn.Embedding(max_length, dim)
        nn.init.normal_(self.embedding.weight, std=0.02)

    def before_projection(self, x: Packed) -> Packed:
        layout = x.layout
        # In a traced graph, the embedding's own bounds check refuses.
        if not torch.compiler.is_compiling() and layout.total:
            earliest, length = layout.time_range or (0, layout.longest)
            if earliest < 0:
                raise ValueError("x is longer than the memory that it must end with")
            if length > self.max_length:
                raise Unsupported(
                    f"an item has {length} frames, but learned positions end at max_length="
                    f"{self.max_length}. Raise max_length, or use positions without a limit"
                )
        return x.with_values(x.values + self.embedding(layout.times))


class RotaryPositions(Positions):
    """Turn queries and keys by an angle that grows with time (Su et al., 2021).

    >>> RotaryPositions().on_heads(harken.pack([torch.ones(2, 1, 2)])).values[:, 0]
    tensor([[ 1.0000,  1.0000],
            [-0.3012,  1.3818]])
    """

    def __init__(self, *, base: float = 10_000.0) -> None:
        super().__init__()
        if not base > 0:
            raise ValueError(f"base must be positive, got {base}")
        self.base = base

    def on_heads(self, x: Packed) -> Packed:
        dtype = at_least_float32(x.values.dtype)
        table = _sinusoid_rows(x, self.base, dtype)
        return x.with_values(ops.rotate(x.values, table[:, None]))


class RelativePositions(Positions):
    """Score each pair by its signed distance, as Transformer-XL does (Dai et al., 2019).

    Args:
        dim: The width of the sinusoids.
        num_heads: The attention's heads.
        head_dim: Their width; by default ``dim // num_heads``.
        signed: With False, keys to the left and to the right look alike.
        table: Stands in for the sinusoids. It maps distances, the query's time less the key's, to
            ``[distances, dim]``. It is also asked for one distance more on each side than occurs.

    >>> RelativePositions(dim=8, num_heads=2).content_bias.shape
    torch.Size([2, 4])
    """

    def __init__(
        self,
        *,
        dim: int,
        num_heads: int,
        head_dim: int | None = None,
        signed: bool = True,
        table: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        if head_dim is None:
            check_heads(num_heads, dim=dim)
            head_dim = dim // num_heads
        if table is not None and not callable(table):
            raise TypeError(
                "table must be a function from distances to rows, such as "
                f"lambda distances: rows[distances + zero], got {describe(table)}"
            )
        self.dim, self.signed, self.table = dim, signed, table
        self.project = Linear(dim, num_heads * head_dim, bias=False)
        self.content_bias = nn.Parameter(torch.zeros(num_heads, head_dim))
        self.position_bias = nn.Parameter(torch.zeros(num_heads, head_dim))

    def on_scores(
        self, queries: Packed, past: int, future: int
    ) -> tuple[Packed, ops.Relative | None]:
        q, layout = queries.values, queries.layout

        def embed(past: int, future: int) -> Tensor:
            if self.table is None and self.signed:
                return ops.sinusoid_range(-future, past + 1, self.dim, 10_000.0, q, q.dtype).flip(0)
            distances = past - torch.arange(past + future + 1, device=q.device)
            distances = distances if self.signed else distances.abs()
            if self.table is None:
                most: Any = torch.sym_max(past, future)
                return ops.sinusoid_range(0, most + 1, self.dim, 10_000.0, q, q.dtype)[distances]
            rows = self.table(distances)
            if rows.dim() != 2 or rows.shape[1] != self.dim:
                raise ValueError(f"table must give [distances, {self.dim}], got {describe(rows)}")
            return rows.to(q.dtype)

        def project(past: int, future: int) -> Tensor:
            key = ("distances", past, future, self.dim, self.signed, q.dtype)
            build = partial(embed, past, future)
            rows = layout.cached(key, build) if self.table is None else build()
            return self.project(rows).unflatten(1, q.shape[1:])

        if layout.constants is None or torch.compiler.is_compiling():
            table = project(past, future)
        else:
            zero, table = layout.constants.get(key := (original(self), q.dtype), (-1, q))
            if zero < past or len(table) - zero <= future:
                # Doubling makes this rare. A user's table is not asked for more than it must be.
                zero = past if self.table is not None else 1 << past.bit_length()
                table = project(zero, future)
                layout.constants[key] = zero, table
            table = table[zero - past : zero + future + 1]
        term = ops.Relative(q + self.position_bias.to(q.dtype), table, zero=past)
        return queries.with_values(q + self.content_bias.to(q.dtype)), term


class AlibiPositions(Positions):
    """Lower each score in proportion to its distance, at a slope per head (Press et al., 2022).

    It has no weights, and treats keys to the left and to the right alike.

    >>> AlibiPositions.slopes(4)
    [0.25, 0.0625, 0.015625, 0.00390625]
    """

    scaled = False

    @staticmethod
    def slopes(num_heads: int) -> list[float]:
        """A geometric series down to 1/256. Heads past a power of two take the steps between."""
        whole = 1 << (num_heads.bit_length() - 1)
        steps = [*range(1, whole + 1), *(n + 0.5 for n in range(num_heads - whole))]
        return [2 ** (-8 * step / whole) for step in steps]

    def on_scores(
        self, queries: Packed, past: int, future: int
    ) -> tuple[Packed, ops.Relative | None]:
        """As a relative term with constant queries, which every back end computes."""
        q = queries.values
        heads, width = q.shape[1:]

        def table() -> Tensor:
            dtype = at_least_float32(q.dtype)
            distances = (torch.arange(past + future + 1, device=q.device) - past).abs()
            slopes = to_device(torch.tensor(self.slopes(heads), dtype=dtype), q.device)
            # Keys this far down have no weight, and float16 still holds the number when scaled.
            penalties = (distances[:, None] * slopes).clamp(max=_MOST_PENALTY)
            return F.pad(-penalties[..., None].to(q.dtype), (0, width - 1))

        key = "alibi", past, future, heads, width, q.dtype
        return queries, ops.Relative(torch.ones_like(q), queries.layout.cached(key, table), past)


def check_positions(positions: PositionsName | Positions, max_length: int | None) -> None:
    """Require a scheme or its name, and a limit only where there is one."""
    if not isinstance(positions, Positions):
        check_choice("positions", positions, ("relative", "rotary", "alibi", *ABSOLUTE, None))
    if max_length is not None and positions != "learned":
        raise ValueError(
            f"max_length applies to positions='learned' only, and {positions!r} has no limit. "
            "Leave it out"
        )


def make_positions(
    positions: PositionsName | Positions,
    *,
    dim: int,
    num_heads: int,
    head_dim: int,
    max_length: int | None = None,
) -> Positions | None:
    """Build a scheme from its name."""
    check_positions(positions, max_length)
    if isinstance(positions, RelativePositions):
        heads = tuple(positions.content_bias.shape)
        if heads != (num_heads, head_dim):
            raise ValueError(f"positions has heads of {heads}, not of {(num_heads, head_dim)}")
    if head_dim % 2 and (positions == "rotary" or isinstance(positions, RotaryPositions)):
        raise ValueError(
            f"rotary positions turn pairs of channels, but dim={dim} with num_heads={num_heads} "
            f"gives heads of {head_dim}. Choose an even width per head"
        )
    if positions is None or isinstance(positions, Positions):
        return positions
    if positions == "relative":
        return RelativePositions(dim=dim, num_heads=num_heads, head_dim=head_dim)
    if positions == "alibi":
        return AlibiPositions()
    if positions == "sinusoidal":
        return SinusoidalPositions()
    if positions == "learned":
        if max_length is None:
            return LearnedPositions(dim=dim)
        return LearnedPositions(dim=dim, max_length=max_length)
    return RotaryPositions()


def _sinusoid_rows(x: Packed, base: float, dtype: torch.dtype) -> Tensor:
    layout, dim = x.layout, x.values.shape[-1]

    def build() -> Tensor:
        if layout.starts is not None:
            return ops.sinusoids(layout.times, dim, base=base, dtype=dtype)
        table = ops.sinusoid_range(0, layout.longest, dim, base, x.values, dtype)
        return table if layout.is_single else table.index_select(0, layout.positions)

    return layout.cached(("sinusoids", dim, base, dtype), build)
