"""The recurrent attention decoder (Chan et al., 2016)."""

from typing import Literal

import torch
from torch import Tensor, nn

from harken import ops
from harken.core.checks import check_choice, check_counts, check_depth, check_instance
from harken.core.context import Context
from harken.core.cross import CrossModule
from harken.core.errors import Unsupported
from harken.core.packed import Packed
from harken.layers.alignment import Prepared, StepAttention
from harken.layers.basic import Dropout, Linear

_CELLS = {"gru": nn.GRUCell, "lstm": nn.LSTMCell, "rnn": nn.RNNCell}


class RecurrentDecoder(CrossModule):
    """At each step, read the input and the last summary, attend, and project both results.

    Args:
        dim: The width of the cells and of the output.
        attention: A `ContentAttention`, `LocationAwareAttention` or `KeyValueAttention`.
        input_dim: Features per input frame; by default ``dim``.
        cell: ``"gru"``, ``"lstm"`` or ``"rnn"``.
        num_layers: How many cells are stacked.
        dropout: Applied to each cell's input.

    >>> decoder = RecurrentDecoder(dim=8, attention=harken.LocationAwareAttention(dim=8))
    >>> decoder(torch.randn(2, 5, 8), [5, 3], memory=torch.randn(2, 9, 8)).shape
    torch.Size([2, 5, 8])
    """

    obeys_left_edge = False

    def __init__(
        self,
        *,
        dim: int,
        attention: StepAttention,
        input_dim: int | None = None,
        cell: Literal["gru", "lstm", "rnn"] = "gru",
        num_layers: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        input_dim = dim if input_dim is None else input_dim
        check_counts(dim=dim, input_dim=input_dim)
        check_depth(num_layers)
        check_choice("cell", cell, _CELLS)
        check_instance("attention", attention, StepAttention, "harken.ContentAttention(dim=dim)")
        if attention.input_dim != dim:
            raise ValueError(f"attention must have dim={dim} too, got {attention.input_dim}")
        self.dim, self.input_dim, self.memory_dim = dim, input_dim, attention.memory_dim
        self._states_per_cell = 2 if cell == "lstm" else 1
        self.cells = nn.ModuleList(
            _CELLS[cell](dim if layer else input_dim + attention.output_dim, dim)
            for layer in range(num_layers)
        )
        self.attention = attention
        self.dropout = Dropout(dropout)
        self.output = Linear(attention.output_dim + dim, dim)

    def compute(self, x: Packed, memory: Packed, context: Context) -> Packed:
        if any(part is not None for part in (*context.visibility[1:], *context.memory_visibility)):
            raise Unsupported("RecurrentDecoder takes no mask or bias. Pass lengths")
        if context.memory_values is not None:
            raise Unsupported("RecurrentDecoder takes no memory_values")
        widths = [self.attention.output_dim] + [self.dim] * self._states_per_cell * len(self.cells)
        return self.attention.scan(self._step, widths, x, memory, context).map(self.output)

    def _step(self, x: Tensor, state: ops.State, memory: ops.State) -> tuple[Tensor, ops.State]:
        """Advance ``[items, beams, ...]``. The state is the alignment, summary and cells'."""
        alignment, summary, *rest = state
        old, new = (t.flatten(0, 1) for t in rest), []
        y = torch.cat([x, summary], dim=-1).flatten(0, 1)
        for cell in self.cells:
            if self._states_per_cell == 2:
                y, carry = cell(self.dropout(y), (next(old), next(old)))
                new += [y, carry]
            else:
                y = cell(self.dropout(y), next(old))
                new.append(y)
        y = y.unflatten(0, x.shape[:2])
        summary, alignment = self.attention.step(y, Prepared(*memory), alignment)
        hidden = (t.unflatten(0, x.shape[:2]) for t in new)
        return torch.cat([summary, y], dim=-1), (alignment, summary, *hidden)
