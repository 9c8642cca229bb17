"""Multi-head attention."""

from collections.abc import Collection, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from harken import ops
from harken.core.checks import check_choice, check_counts, check_heads, check_probabilities
from harken.core.context import Context, check_window
from harken.core.cross import CrossModule
from harken.core.errors import Unsupported
from harken.core.layout import Layout
from harken.core.packed import Packed
from harken.core.window import FULL, Window
from harken.layers.basic import Linear
from harken.layers.convolution import HeadConvolution
from harken.layers.frozen import is_quantized
from harken.layers.positions import Positions, PositionsName, make_positions

_PROJECTIONS = ("query", "key", "value", "output")


class MultiHeadAttention(CrossModule):
    """Attention within ``x``, or from ``x`` to a memory (Vaswani et al., 2017).

    Args:
        dim: Features per frame.
        num_heads: How many heads.
        num_kv_heads: How many heads of keys and values; by default ``num_heads``. With fewer,
            neighbouring heads share them (Ainslie et al., 2023), and a cache is that much smaller.
        dropout: Applied to the attention weights.
        positions: ``"relative"``, ``"rotary"``, ``"alibi"``, ``"sinusoidal"``, ``"learned"``,
            None, or a `Positions` module. Absolute schemes reach queries and keys, not values.
        max_length: The limit of learned positions; by default 2,048.
        window: What each frame sees, unless a call says otherwise.
        memory_dim: Features per frame of the memory; by default ``dim``.
        memory_values_dim: Those of a call's ``memory_values``; by default ``memory_dim``.
        head_dim: The width of a head's queries and keys; by default ``dim // num_heads``.
        value_head_dim: The width of its values; by default ``head_dim``.
        output_dim: Features per output frame; by default ``dim``.
        value_kernel_size: Add each head's values, convolved over this many frames, to its result.
        scale: Multiplies the scores; by default ``head_dim ** -0.5``.
        bias: Whether the projections have biases, or the names of those that do.
        learned_key: Add a learned key and value, which every query sees.
        zero_key: Add a key and value of zeros, which every query sees.
        align: Whether the queries ``"start"`` or ``"end"`` together with a memory. Under a window
            they always end with it, as with cached keys.

    >>> attention = MultiHeadAttention(dim=8, num_heads=2, positions="rotary")
    >>> x, memory = torch.randn(2, 5, 8), torch.randn(2, 9, 8)
    >>> attention(x, [5, 3]).shape
    torch.Size([2, 5, 8])
    >>> attention(x, [5, 3], memory=memory, memory_lengths=[4, 9]).shape
    torch.Size([2, 5, 8])
    """

    single_attention = attends_to_itself = obeys_left_edge = True
    _heads_per_key = 1

    def __init__(
        self,
        *,
        dim: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        dropout: float = 0.0,
        positions: PositionsName | Positions = None,
        max_length: int | None = None,
        window: Window | None = None,
        memory_dim: int | None = None,
        memory_values_dim: int | None = None,
        head_dim: int | None = None,
        value_head_dim: int | None = None,
        output_dim: int | None = None,
        value_kernel_size: int | None = None,
        scale: float | None = None,
        bias: bool | Collection[str] = True,
        learned_key: bool = False,
        zero_key: bool = False,
        align: Literal["start", "end"] = "start",
    ) -> None:
        super().__init__()
        if head_dim is None:
            check_heads(num_heads, dim=dim)
            head_dim = dim // num_heads
        memory_dim = dim if memory_dim is None else memory_dim
        values_dim = memory_dim if memory_values_dim is None else memory_values_dim
        value_head_dim = head_dim if value_head_dim is None else value_head_dim
        check_counts(dim=dim, num_heads=num_heads, head_dim=head_dim, value_head_dim=value_head_dim)
        kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_counts(num_kv_heads=kv_heads)
        if num_heads % kv_heads:
            raise ValueError(f"num_kv_heads={kv_heads} must divide num_heads={num_heads}")
        self._heads_per_key = num_heads // kv_heads
        self.dim = dim if output_dim is None else output_dim
        check_counts(memory_dim=memory_dim, memory_values_dim=values_dim, output_dim=self.dim)
        check_probabilities(dropout=dropout)
        check_choice("align", align, ("start", "end"))
        if not isinstance(bias, bool | tuple | list | set):
            raise TypeError(f"bias must be True, False or names such as ('output',), got {bias!r}")
        if scale is not None and not isinstance(scale, int | float):
            raise TypeError(f"scale must be a number, got {scale!r}")
        biased = (_PROJECTIONS if bias else ()) if isinstance(bias, bool) else bias
        for name in biased:
            check_choice("each name in bias", name, _PROJECTIONS)
        if positions == "learned" and memory_dim != dim:
            raise ValueError("positions='learned' shares one table, so memory_dim must equal dim")
        self.input_dim, self.memory_dim, self.memory_values_dim = dim, memory_dim, values_dim
        self.num_heads, self.dropout, self.window = num_heads, dropout, check_window(window)
        self.zero_key, self.align = zero_key, align
        self.scale = head_dim**-0.5 if scale is None else scale
        self.query = Linear(dim, num_heads * head_dim, "query" in biased)
        self.key = Linear(memory_dim, kv_heads * head_dim, "key" in biased)
        self.value = Linear(values_dim, kv_heads * value_head_dim, "value" in biased)
        self.output: nn.Module = Linear(num_heads * value_head_dim, self.dim, "output" in biased)
        self.value_convolution = None
        if value_kernel_size is not None:
            self.value_convolution = HeadConvolution(
                num_heads=num_heads, kernel_size=value_kernel_size
            )
        for name in biased:
            nn.init.zeros_(getattr(self, name).bias)
        self.learned_key, self.learned_value = (
            nn.Parameter(0.02 * torch.randn(1, kv_heads, width)) if learned_key else None
            for width in (head_dim, value_head_dim)
        )
        self.positions = make_positions(
            positions, dim=dim, num_heads=num_heads, head_dim=head_dim, max_length=max_length
        )

    @property
    def num_kv_heads(self) -> int:
        return self.num_heads // self._heads_per_key

    def compute(self, x: Packed, memory: Packed | None, context: Context) -> Packed:
        window, layout, state = context.window, x.layout, context.state
        align_end = memory is None or self.align == "end" or not window.is_full
        if memory is None:
            context.require_steps("attention")
            queries, keys, values = self._project_self(x)
        else:
            if align_end and (self.positions or not window.is_full):
                x = _ending_with(memory, x, context)
            queries = self._project_queries(x)
            keys, values = context.once(self, lambda: self._project_memory(memory, context))
        nearby = None if self.value_convolution is None else self._nearby(values, layout, context)
        _, mask, bias = context.visibility
        if state is not None and memory is None:
            keys, values = (state.append(self, t, window.left) for t in (keys, values))
        past, future = (keys, queries) if align_end else (queries, keys)
        reach, distances = (past.layout.longest, future.layout.longest), None
        if state is not None and (
            beams := state.visibility(keys.layout, window.left, own=memory is None)
        ):
            if mask is not None or (bias is not None and memory is None):
                raise Unsupported("attention with a mask or a bias needs the whole prefix")
            assert layout.time_range is not None
            (mask, distances), window = beams, FULL
            reach = layout.time_range[0], 0 if memory is None else keys.layout.longest
        elif (
            state is not None
            and memory is None
            and not is_compiling()
            and layout.longest <= window.chunk
        ):
            window = FULL  # The one new chunk sees all that is remembered.
        relative = None
        if self.positions is not None:
            queries, relative = self.positions.on_scores(queries, *reach)
            if relative is not None and not self.positions.scaled:
                relative = relative._replace(table=relative.table / self.scale)
        if context.visibility.mask is not None or bias is not None:
            context.visibility.check_shapes(queries.layout, keys.layout, num_heads=self.num_heads)
        dropout, observe = self.dropout if self.training else 0.0, context.observer(self)
        extra = self._extra(keys.values, values.values)
        task = ops.Task(
            self.scale,
            window,
            align_end,
            relative,
            dropout,
            mask,
            bias,
            observe,
            extra,
            distances if relative else None,
            is_quantized(self.output),
        )
        y = self._attend(queries, keys, values, task).values.flatten(1)
        return Packed(self.output(y if nearby is None else y + nearby), layout)

    def _attend(self, queries: Packed, keys: Packed, values: Packed, task: ops.Task) -> Packed:
        return ops.attend(queries, keys, values, task)

    def _nearby(self, values: Packed, queries: Layout, context: Context) -> Tensor:
        keys = values.layout
        if keys is not queries:
            context.require_offline("attention to a memory with value_kernel_size")
        if keys is not queries and not is_compiling() and keys.sizes != queries.sizes:
            raise ValueError(
                "value_kernel_size adds each value to the query of its time, so x and memory need "
                f"the same lengths, got {queries.sizes} and {keys.sizes}"
            )
        assert self.value_convolution is not None
        each_head = values.map(lambda v: v.repeat_interleave(self._heads_per_key, 1).flatten(1))
        return self.value_convolution(each_head, context=context).values

    def project_together(self, positioned: Tensor, plain: Tensor) -> Sequence[Tensor]:
        """Self-attention's queries, keys and values, from frames with and without positions."""
        return self.query(positioned), self.key(positioned), self.value(plain)

    def _project_self(self, x: Packed) -> tuple[Packed, Packed, Packed]:
        self._check_widths(x, x)
        queries, keys, values = self.project_together(self._add_positions(x), x.values)
        return (
            self._rotate(_split_heads(queries, x, self.num_heads)),
            self._rotate(_split_heads(keys, x, self.num_kv_heads)),
            _split_heads(values, x, self.num_kv_heads),
        )

    def _project_queries(self, x: Packed) -> Packed:
        return self._rotate(_split_heads(self.query(self._add_positions(x)), x, self.num_heads))

    def _project_memory(self, memory: Packed, context: Context) -> tuple[Packed, Packed]:
        values = memory if context.memory_values is None else context.memory_values
        self._check_widths(memory, values)
        keys = _split_heads(self.key(self._add_positions(memory)), memory, self.num_kv_heads)
        return self._rotate(keys), _split_heads(
            self.value(values.values), values, self.num_kv_heads
        )

    def _check_widths(self, keys: Packed, values: Packed) -> None:
        widths = keys.values.shape[1], values.values.shape[1]
        if widths != (self.memory_dim, self.memory_values_dim):
            raise ValueError(
                f"this attention needs memory= of {self.memory_dim} features and values of "
                f"{self.memory_values_dim}, got {widths}. Separate values go in memory_values="
            )

    def _add_positions(self, x: Packed) -> Tensor:
        return (x if self.positions is None else self.positions.before_projection(x)).values

    def _rotate(self, heads: Packed) -> Packed:
        return heads if self.positions is None else self.positions.on_heads(heads)

    def _extra(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
        def extra(learned: Tensor | None, like: Tensor) -> Tensor:
            zeros = like.new_zeros(int(self.zero_key), *like.shape[1:])
            return zeros if learned is None else torch.cat([learned.to(like.dtype), zeros])

        if self.learned_key is None and not self.zero_key:
            return None
        return extra(self.learned_key, keys), extra(self.learned_value, values)


def _split_heads(projected: Tensor, x: Packed, heads: int) -> Packed:
    rows, width = projected.shape
    return Packed(projected.view(rows, heads, width // heads), x.layout)


def _ending_with(memory: Packed, x: Packed, context: Context) -> Packed:
    """Give each item's last query the time of its last key."""
    if context.state is not None and not context.state.whole_chunks:
        raise Unsupported("attention that ends with its memory needs the whole prefix at each step")
    if is_compiling():
        return Packed(x.values, x.layout.starting_at(memory.lengths - x.lengths))
    starts = [
        keys - queries for keys, queries in zip(memory.layout.sizes, x.layout.sizes, strict=True)
    ]
    return Packed(x.values, x.layout.starting_at(starts))
