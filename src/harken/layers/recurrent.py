"""Recurrent encoders."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from harken import ops
from harken.core.checks import Lengths, check_choice, check_counts, check_depth
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.core.parts import apply, check_part
from harken.core.widths import declared_dim
from harken.layers.basic import Dropout

_CELLS: dict[str, Callable[..., nn.Module]] = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn_tanh": nn.RNN,
    "rnn_relu": partial(nn.RNN, nonlinearity="relu"),
}


class FinalStates(NamedTuple):
    """Each layer's state after each item's end, ``[layers * directions, batch, hidden_dim]``.

    Only an LSTM has a ``cell``.
    """

    hidden: Tensor
    cell: Tensor | None


class RecurrentEncoder(SequenceModule):
    """Stacked recurrent layers. Each direction starts at its own end of each item.

    Args:
        hidden_dim: The width of each direction.
        input_dim: Features per input frame; by default the embedding's, or else ``hidden_dim``.
        num_layers: How many layers.
        cell: ``"lstm"``, ``"gru"``, or Elman's ``"rnn_tanh"`` or ``"rnn_relu"``.
        bidirectional: Read each item backwards too. Then it takes no window.
        merge: ``"concat"`` or ``"sum"`` joins the last layer's directions.
        dropout: Applied between the layers.
        output_dropout: Applied to the last layer's output.
        bias: Whether the layers have biases.
        embedding: Makes it an encoder of tokens.

    Attributes:
        dim: Features per output frame.

    >>> encoder = RecurrentEncoder(input_dim=3, hidden_dim=8, num_layers=2, bidirectional=True)
    >>> y, states = encoder.with_states(torch.randn(2, 5, 3), [5, 3])
    >>> y.shape, states.hidden.shape
    (torch.Size([2, 5, 16]), torch.Size([4, 2, 8]))
    """

    obeys_left_edge = False

    def __init__(
        self,
        *,
        hidden_dim: int,
        input_dim: int | None = None,
        num_layers: int = 1,
        cell: Literal["lstm", "gru", "rnn_tanh", "rnn_relu"] = "lstm",
        bidirectional: bool = False,
        merge: Literal["concat", "sum"] = "concat",
        dropout: float = 0.0,
        output_dropout: float = 0.0,
        bias: bool = True,
        embedding: nn.Module | None = None,
    ) -> None:
        super().__init__()
        embedded = declared_dim(check_part("embedding", embedding))
        input_dim = embedded or hidden_dim if input_dim is None else input_dim
        check_counts(hidden_dim=hidden_dim, input_dim=input_dim)
        check_depth(num_layers)
        check_choice("cell", cell, _CELLS)
        check_choice("merge", merge, ("concat", "sum") if bidirectional else ("concat",))
        if dropout and num_layers == 1:
            raise ValueError("dropout applies between layers, and there is one. Use output_dropout")
        if embedded not in (None, input_dim):
            raise ValueError(f"embedding gives {embedded} features, but input_dim is {input_dim}")
        width = hidden_dim * (2 if bidirectional else 1)
        self.input_dim = input_dim if embedding is None else None
        self.dim = hidden_dim if merge == "sum" else width
        self.bidirectional, self.merge, self.embedding = bidirectional, merge, embedding
        options = {"batch_first": True, "bidirectional": bidirectional, "bias": bias}
        self.layers = nn.ModuleList(
            _CELLS[cell](width if layer else input_dim, hidden_dim, **options)
            for layer in range(num_layers)
        )
        self.dropout, self.output_dropout = Dropout(dropout), Dropout(output_dropout)

    def compute(self, x: Packed, context: Context) -> Packed:
        return self._run(x, context)[0]

    def with_states(
        self, x: Tensor | Packed, lengths: Lengths | None = None
    ) -> tuple[Any, FinalStates]:
        """Return what a call does, and the final states. Those of an empty item are zeros."""
        frames, context = self._enter(x, lengths, None, None, None, None)
        y, finals = self._run(frames, context)
        hidden, *cell = map(torch.cat, zip(*finals, strict=True))
        return self._leave(y, frames, x), FinalStates(hidden, cell[0] if cell else None)

    def _run(self, x: Packed, context: Context) -> tuple[Packed, list[Tensor]]:
        if self.bidirectional:
            context.require_whole_items("a bidirectional RecurrentEncoder")
        context.require_no_masks("RecurrentEncoder")
        x, state, finals = apply(self.embedding, x, context), context.state, []
        layer: Any
        for index, layer in enumerate(self.layers):
            x = x.map(self.dropout) if index else x
            if state is None:
                x, final = ops.recur(x, layer)
                finals.append(final)
            else:
                frames, parts = (
                    Packed(x.values, state.sequences(x.layout)),
                    1 + isinstance(layer, nn.LSTM),
                )
                first = x.values.new_zeros(frames.layout.batch_size, parts, 1, layer.hidden_size)
                x = x.with_values(state.carry(layer, first, partial(_resume, frames, layer)).values)
        x = x.map(self.output_dropout)
        return x.map(lambda y: torch.add(*y.chunk(2, 1))) if self.merge == "sum" else x, finals


def _resume(x: Packed, layer: Any, state: Tensor) -> tuple[Packed, Tensor]:
    y, final = ops.recur(x, layer, state.movedim(0, 2))
    return y, final.movedim(2, 0)
