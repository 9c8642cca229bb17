"""Multi-head attention."""

from collections.abc import Callable, Collection

from torch import Tensor, nn

from harken import ops
from harken.core.checks import check_choice, check_counts, check_heads, check_probabilities
from harken.core.context import Context, check_window
from harken.core.module import CrossModule
from harken.core.packed import Packed
from harken.core.window import Window
from harken.layers.basic import Linear
from harken.layers.positions import Positions, PositionsName, make_positions

_PROJECTIONS = ("query", "key", "value", "output")


class MultiHeadAttention(CrossModule):
    """Attention within ``x``, or from ``x`` to a memory (Vaswani et al., 2017).

    Positions count from the first query and the first key. Under a window, a memory is taken as
    cached keys instead: the queries are its last frames.

    Args:
        dim: Features per frame.
        num_heads: How many heads.
        dropout: Applied to the attention weights.
        positions: ``"relative"``, ``"rotary"``, ``"sinusoidal"``, ``"learned"``, None, or a
            `Positions` module. Absolute schemes reach queries and keys, not values.
        max_length: The limit of learned positions; by default 2,048.
        window: What each frame sees, unless a call says otherwise.
        memory_dim: Features per frame of the memory; by default ``dim``.
        head_dim: The width of a head; by default ``dim // num_heads``.
        scale: Multiplies the scores; by default ``head_dim ** -0.5``.
        bias: Whether the projections have biases, or the names of those that do.

    >>> attention = MultiHeadAttention(dim=8, num_heads=2, positions="rotary")
    >>> x, memory = torch.randn(2, 5, 8), torch.randn(2, 9, 8)
    >>> attention(x, [5, 3]).shape
    torch.Size([2, 5, 8])
    >>> attention(x, [5, 3], memory=memory, memory_lengths=[4, 9]).shape
    torch.Size([2, 5, 8])
    """

    single_attention = True

    def __init__(
        self,
        *,
        dim: int,
        num_heads: int,
        dropout: float = 0.0,
        positions: PositionsName | Positions = None,
        max_length: int | None = None,
        window: Window | None = None,
        memory_dim: int | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
        bias: bool | Collection[str] = True,
    ) -> None:
        super().__init__()
        if head_dim is None:
            check_heads(num_heads, dim=dim)
            head_dim = dim // num_heads
        memory_dim = dim if memory_dim is None else memory_dim
        check_counts(dim=dim, num_heads=num_heads, head_dim=head_dim, memory_dim=memory_dim)
        check_probabilities(dropout=dropout)
        biased = (_PROJECTIONS if bias else ()) if isinstance(bias, bool) else bias
        for name in biased:
            check_choice("each name in bias", name, _PROJECTIONS)
        self.input_dim, self.memory_dim, self.window = dim, memory_dim, check_window(window)
        self.num_heads, self.dropout = num_heads, dropout
        self.scale = head_dim**-0.5 if scale is None else scale
        inner_dim = num_heads * head_dim
        self.query = Linear(dim, inner_dim, "query" in biased)
        self.key = Linear(memory_dim, inner_dim, "key" in biased)
        self.value = Linear(memory_dim, inner_dim, "value" in biased)
        self.output = Linear(inner_dim, dim, "output" in biased)
        for name in biased:
            nn.init.zeros_(getattr(self, name).bias)
        if positions == "learned" and memory_dim != dim:
            raise ValueError("positions='learned' shares one table, so memory_dim must equal dim")
        self.positions = make_positions(
            positions, dim=dim, num_heads=num_heads, head_dim=head_dim, max_length=max_length
        )

    def compute(self, x: Packed, memory: Packed | None, context: Context) -> Packed:
        window = context.window
        align_end = memory is None or not window.is_full
        if memory is None:
            keys, values = self._own_keys_and_values(x, context)
            queries = self._heads(x, self.query, self.positions)
        else:
            keys = self._heads(memory, self.key, self.positions)
            values = self._heads(memory, self.value, None)
            layout = x.layout.starting_at(memory.lengths - x.lengths) if align_end else x.layout
            queries = self._heads(Packed(x.values, layout), self.query, self.positions)
        relative = None
        if self.positions is not None:
            past, future = (keys, queries) if align_end else (queries, keys)
            queries, relative = self.positions.on_scores(
                queries, past.layout.longest, future.layout.longest
            )
        _, mask, bias = context.visibility
        if mask is not None or bias is not None:
            context.visibility.check_shapes(queries.layout, keys.layout, num_heads=self.num_heads)
        dropout = self.dropout if self.training else 0.0
        task = ops.Task(
            self.scale, window, align_end, relative, dropout, mask, bias, self._observer(context)
        )
        y = ops.attend(queries, keys, values, task)
        return Packed(self.output(y.values.flatten(1)), x.layout)

    def _own_keys_and_values(self, x: Packed, context: Context) -> tuple[Packed, Packed]:
        if self.memory_dim != self.input_dim:
            raise TypeError(f"this attention has memory_dim={self.memory_dim}, so it needs memory=")
        keys, values = self._heads(x, self.key, self.positions), self._heads(x, self.value, None)
        if context.history is None:
            return keys, values
        context.window.check_streams("attention")
        frames = context.window.left
        return context.with_history(self, keys, frames), context.with_history(self, values, frames)

    def _heads(self, x: Packed, project: nn.Module, positions: Positions | None) -> Packed:
        if positions is not None:
            x = positions.before_projection(x)
        x = Packed(project(x.values).unflatten(1, (self.num_heads, -1)), x.layout)
        return x if positions is None else positions.on_heads(x)

    def _observer(self, context: Context) -> Callable[[Tensor], None] | None:
        recordings = [r for r in context.recordings if r.wants_attention(self)]
        if not recordings:
            return None

        def observe(weights: Tensor) -> None:
            for recording in recordings:
                recording.add_attention(self, weights)

        return observe
