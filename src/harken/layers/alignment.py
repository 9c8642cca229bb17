"""Attention for recurrent decoders: one query at a time, with its alignment."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from harken import ops
from harken.core.checks import Lengths, check_counts, check_instance, describe
from harken.core.context import Context
from harken.core.cross import CrossModule
from harken.core.errors import Unsupported
from harken.core.groups import length_groups, map_groups
from harken.core.packed import Packed, as_packed
from harken.layers.basic import Linear
from harken.ops.dispatch import at_least_float32

Step = Callable[[Tensor, ops.State, ops.State], tuple[Tensor, ops.State]]


class Prepared(NamedTuple):
    """A memory, projected once for all steps. Each tensor is ``[batch, time, ...]``."""

    keys: Tensor
    values: Tensor
    real: Tensor


class StepAttention(CrossModule):
    """What the three kinds share. They keep no state: `prepare` once, then `step`.

    Called like any cross-attention, they step through all of ``x``, and `record` gives the
    alignments.

    >>> attention = LocationAwareAttention(dim=8, memory_dim=6, kernel_size=3)
    >>> prepared = attention.prepare(torch.randn(2, 9, 6), [9, 4])
    >>> y, alignment = attention.step(torch.randn(2, 8), prepared)
    >>> y, alignment = attention.step(y, prepared, alignment)
    >>> y.shape, alignment.shape
    (torch.Size([2, 8]), torch.Size([2, 9]))
    """

    single_attention = True
    attends_to_itself = False

    def __init__(
        self, dim: int, memory_dim: int | None, attention_dim: int | None, output_dim: int | None
    ) -> None:
        super().__init__()
        self.input_dim = dim
        self.memory_dim: int = dim if memory_dim is None else memory_dim
        self.attention_dim = dim if attention_dim is None else attention_dim
        self.output_dim = dim if output_dim is None else output_dim
        check_counts(dim=dim, memory_dim=self.memory_dim)
        check_counts(attention_dim=self.attention_dim, output_dim=self.output_dim)
        self.query = Linear(dim, self.attention_dim)
        self.key = Linear(self.memory_dim, self.attention_dim)

    def prepare(self, memory: Tensor | Packed, lengths: Lengths | None = None) -> Prepared:
        """Project the memory. Alignments will be as long as its padded time axis."""
        self._check_frames("memory", memory, self.memory_dim)
        frames = as_packed(memory, lengths, "memory")
        layout = frames.layout
        length = layout.longest if isinstance(memory, Packed) else layout.padded_length
        real = torch.arange(length, device=layout.device) < layout.lengths[:, None]
        keys, values = self.key(frames.values), self._values(frames.values)
        return Prepared(layout.pad(keys, length), layout.pad(values, length), real)

    def step(
        self, query: Tensor, prepared: Prepared, previous: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the alignment for ``[batch, dim]`` or ``[batch, beams, dim]``.

        ``previous`` is the alignment of the step before; at first it is uniform.
        """
        self._check_step(query, prepared, previous)
        single = query.dim() == 2
        if single:
            query, previous = query[:, None], None if previous is None else previous[:, None]
        scores = self._scores(self.query(query), prepared, previous)
        scores = scores.to(at_least_float32(scores.dtype))
        alignment = ops.masked_softmax(scores, prepared.real[:, None]).to(prepared.values.dtype)
        y = self._output(torch.bmm(alignment, prepared.values))
        return (y[:, 0], alignment[:, 0]) if single else (y, alignment)

    def first_alignment(self, prepared: Prepared) -> Tensor:
        """Equal weights on each item's frames, ``[batch, 1, time]``."""
        real = prepared.real[:, None]
        return real.to(prepared.values.dtype) / real.sum(-1, keepdim=True).clamp(min=1)

    def compute(self, x: Packed, memory: Packed, context: Context) -> Packed:
        context.replace(state=None).require_whole_items(type(self).__name__, masks=True)
        if context.memory_values is not None:
            raise Unsupported(f"{type(self).__name__} takes no memory_values")

        def step(x: Tensor, state: ops.State, prepared: ops.State) -> tuple[Tensor, ops.State]:
            y, alignment = self.step(x, Prepared(*prepared), state[0])
            return y, (alignment,)

        return self.scan(step, (), x, memory, context)

    def scan(
        self, step: Step, widths: Sequence[int], x: Packed, memory: Packed, context: Context
    ) -> Packed:
        """Run ``y, state = step(frames, state, prepared)`` over time, on ``[items, beams, ...]``.

        The state is the alignment, and then tensors of ``widths`` that start as zeros.
        """

        def first_state(prepared: Prepared, beams: int) -> ops.State:
            alignment = self.first_alignment(prepared).repeat(1, beams, 1)
            return alignment, *(alignment.new_zeros(*alignment.shape[:2], n) for n in widths)

        if context.state is not None:
            if context.state.whole_chunks:
                raise Unsupported(
                    f"{type(self).__name__} cannot stream. Step it with harken.Decoding"
                )
            prepared = Prepared(*context.once(self, lambda: self.prepare(memory)))
            frames, sizes = x.layout.pad(x.values), [prepared.real.shape[1], *widths]

            def resume(old: Tensor) -> tuple[Tensor, Tensor]:
                y, new = step(frames, old.unflatten(0, frames.shape[:2]).split(sizes, 2), prepared)
                return y.flatten(0, 1), torch.cat(new, 2).flatten(0, 1)

            first = torch.cat(first_state(prepared, frames.shape[1]), 2).flatten(0, 1)
            return x.with_values(context.state.carry(self, first, resume))

        observe, length = context.observer(self), memory.layout.longest

        def advance(
            x: Tensor, state: ops.State, prepared: ops.State
        ) -> tuple[ops.State, ops.State]:
            y, state = step(x[:, None], state, prepared)
            alignments = (F.pad(state[0], (0, length - state[0].shape[2])),) if observe else ()
            return (y[:, 0], *alignments), state

        def run(x: Packed, memory: Packed) -> list[Packed]:
            prepared = self.prepare(memory)
            return ops.scan(advance, x, first_state(prepared, 1), prepared)

        y, *alignments = map_groups(run, length_groups(x.layout, memory.layout, slack=4), x, memory)
        if observe is not None:
            observe(x.layout.pad(alignments[0]).transpose(1, 2))
        return x.with_values(y)

    def _check_step(self, query: Tensor, prepared: Prepared, previous: Tensor | None) -> None:
        check_instance("prepared", prepared, Prepared, "attention.prepare(memory, lengths)")
        (batch, time), dim = prepared.real.shape, self.input_dim
        if query.dim() not in (2, 3) or query.shape[0] != batch or query.shape[-1] != dim:
            raise ValueError(
                f"query must be [batch, {dim}] or [batch, beams, {dim}] for the {batch} items "
                f"that were prepared, got {describe(query)}"
            )
        if previous is not None and previous.shape != (*query.shape[:-1], time):
            raise ValueError(
                f"previous must be the last step's alignment, {[*query.shape[:-1], time]}, "
                f"got {describe(previous)}"
            )

    def _scores(self, queries: Tensor, prepared: Prepared, previous: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _values(self, memory: Tensor) -> Tensor:
        return memory

    def _output(self, summary: Tensor) -> Tensor:
        return summary


class KeyValueAttention(StepAttention):
    """Single-head scaled dot-product attention, as a `StepAttention`.

    Args:
        dim: Features per query.
        memory_dim: Features per frame of the memory. This and the next two default to ``dim``.
        attention_dim: The width of projected queries and keys.
        output_dim: The width of the output.

    >>> KeyValueAttention(dim=8)(torch.randn(2, 3, 8), memory=torch.randn(2, 9, 8)).shape
    torch.Size([2, 3, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        memory_dim: int | None = None,
        attention_dim: int | None = None,
        output_dim: int | None = None,
    ) -> None:
        super().__init__(dim, memory_dim, attention_dim, output_dim)
        self.value = Linear(self.memory_dim, self.output_dim)

    def _scores(self, queries: Tensor, prepared: Prepared, previous: Tensor | None) -> Tensor:
        return torch.bmm(queries * self.attention_dim**-0.5, prepared.keys.mT)

    def _values(self, memory: Tensor) -> Tensor:
        return self.value(memory)


class ContentAttention(StepAttention):
    """Additive attention (Bahdanau et al., 2015), with the sizes of `KeyValueAttention`.

    ``sharpening`` multiplies the scores (Chorowski et al., 2015).

    >>> ContentAttention(dim=8)(torch.randn(2, 3, 8), memory=torch.randn(2, 9, 8)).shape
    torch.Size([2, 3, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        memory_dim: int | None = None,
        attention_dim: int | None = None,
        output_dim: int | None = None,
        sharpening: float = 1.0,
    ) -> None:
        super().__init__(dim, memory_dim, attention_dim, output_dim)
        if not sharpening > 0:
            raise ValueError(f"sharpening must be positive, got {sharpening}")
        self.sharpening = sharpening
        self.score = Linear(self.attention_dim, 1, bias=False)
        self.output = Linear(self.memory_dim, self.output_dim)

    def _scores(self, queries: Tensor, prepared: Prepared, previous: Tensor | None) -> Tensor:
        # tanh(x) is 2 sigmoid(2x) - 1, which is cheaper, and softmax does not see the constant.
        gates = self._sums(queries, prepared, previous).mul_(2).sigmoid_()
        return self.score(gates)[..., 0] * (2 * self.sharpening)

    def _sums(self, queries: Tensor, prepared: Prepared, previous: Tensor | None) -> Tensor:
        return prepared.keys[:, None] + queries[:, :, None]

    def _output(self, summary: Tensor) -> Tensor:
        return self.output(summary)


class LocationAwareAttention(ContentAttention):
    """`ContentAttention` that also sees the previous alignment (Chorowski et al., 2015).

    ``channels`` filters of ``kernel_size`` taps read it. No gradient flows back through it.

    >>> LocationAwareAttention(dim=8)(torch.randn(2, 3, 8), memory=torch.randn(2, 9, 8)).shape
    torch.Size([2, 3, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        memory_dim: int | None = None,
        attention_dim: int | None = None,
        output_dim: int | None = None,
        sharpening: float = 1.0,
        channels: int = 10,
        kernel_size: int = 31,
    ) -> None:
        super().__init__(
            dim=dim,
            memory_dim=memory_dim,
            attention_dim=attention_dim,
            output_dim=output_dim,
            sharpening=sharpening,
        )
        check_counts(channels=channels, kernel_size=kernel_size)
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd to have a centre, got {kernel_size}")
        self.kernel_size = kernel_size
        # A projection of each neighbourhood: a convolution would build a kernel for each length.
        self.filters = Linear(kernel_size, channels, bias=False)
        self.location = Linear(channels, self.attention_dim)

    def _sums(self, queries: Tensor, prepared: Prepared, previous: Tensor | None) -> Tensor:
        previous = self.first_alignment(prepared) if previous is None else previous.detach()
        # One more zero than needed gives an empty memory a neighbourhood to cut away.
        padded = F.pad(previous, (self.kernel_size // 2, self.kernel_size // 2 + 1))
        neighbourhoods = padded.unfold(-1, self.kernel_size, 1)[:, :, :-1]
        locations = self.location(self.filters(neighbourhoods))
        return super()._sums(queries, prepared, previous).add_(locations)
