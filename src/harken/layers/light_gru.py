"""The light gated recurrent unit."""

from functools import partial

import torch
from torch import Tensor, nn

from harken import ops
from harken.core.checks import check_counts
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.layers.activations import Activation, make_activation
from harken.layers.basic import Dropout, Linear


class LightGRU(SequenceModule):
    """One layer of a GRU without a reset gate, on normalised inputs (Ravanelli et al., 2018).

    Args:
        input_dim: Features per input frame.
        hidden_dim: The width of each direction.
        bidirectional: Read each item backwards too, with the same weights.
        activation: Gives the candidate for the next state.
        dropout: Drops channels of the candidates, the same ones throughout an item.
        stabilised: Normalise the recurrent term too (Moumen and Parcollet, 2023).

    >>> LightGRU(input_dim=3, hidden_dim=8)(torch.randn(2, 5, 3), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    obeys_left_edge = False

    def __init__(
        self,
        *,
        input_dim: int,
        hidden_dim: int,
        bidirectional: bool = False,
        activation: Activation = "relu",
        dropout: float = 0.0,
        stabilised: bool = False,
    ) -> None:
        super().__init__()
        check_counts(input_dim=input_dim, hidden_dim=hidden_dim)
        self.input_dim, self.hidden_dim, self.bidirectional = input_dim, hidden_dim, bidirectional
        self.dim = hidden_dim * (2 if bidirectional else 1)
        self.project = Linear(input_dim, 2 * hidden_dim, bias=False)
        self.norm = nn.LayerNorm(2 * hidden_dim)
        self.recurrent = Linear(hidden_dim, 2 * hidden_dim, bias=False)
        self.recurrent_norm = nn.LayerNorm(2 * hidden_dim) if stabilised else nn.Identity()
        self.activation, self.dropout = make_activation(activation), Dropout(dropout)

    def compute(self, x: Packed, context: Context) -> Packed:
        if self.bidirectional:
            context.require_whole_items("a bidirectional LightGRU")
        context.require_no_masks("LightGRU")
        state, inputs = context.state, self.norm(self.project(x.values))
        layout = x.layout if state is None else state.sequences(x.layout)
        zeros = inputs.new_zeros(layout.batch_size, self.hidden_dim)
        if state is not None:
            return x.with_values(
                state.carry(self, zeros, partial(self._run, Packed(inputs, layout)))
            )
        y, _ = self._run(Packed(inputs, layout), zeros)
        if self.bidirectional:
            rows = layout.reversed_rows
            y = torch.cat([y, self._run(Packed(inputs[rows], layout), zeros)[0][rows]], dim=1)
        return x.with_values(y)

    def _run(self, inputs: Packed, first: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's state, and each item's last."""
        (y,) = ops.scan(self._step, inputs, (first,), (self.dropout(torch.ones_like(first)),))
        return y.values, torch.where(inputs.lengths[:, None] > 0, ops.pool(y, "last"), first)

    def _step(self, x: Tensor, state: ops.State, kept: ops.State) -> tuple[ops.State, ops.State]:
        candidate, update = (x + self.recurrent_norm(self.recurrent(state[0]))).chunk(2, 1)
        candidate = self.activation(candidate) * kept[0]
        new = (candidate + update.sigmoid() * (state[0] - candidate),)
        return new, new
