"""Feed-forward layers."""

from harken.core.checks import check_counts
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.layers.basic import Activation, Dropout, Linear, make_activation, project_and_activate


class FeedForward(SequenceModule):
    """Two projections around an activation, on each frame alone (Vaswani et al., 2017).

    Args:
        dim: Features per frame.
        ffn_dim: Features between the projections; by default ``4 * dim``.
        activation: ``"relu"``, ``"gelu"``, ``"silu"`` or a module's class.
        dropout: Applied after the activation.
        bias: Whether the projections have biases.

    >>> FeedForward(dim=8)(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        ffn_dim: int | None = None,
        activation: Activation = "relu",
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_counts(dim=dim)
        ffn_dim = 4 * dim if ffn_dim is None else ffn_dim
        check_counts(ffn_dim=ffn_dim)
        self.input_dim = dim
        self.expand = Linear(dim, ffn_dim, bias)
        self.activation = make_activation(activation)
        self.dropout = Dropout(dropout)
        self.project = Linear(ffn_dim, dim, bias)

    def compute(self, x: Packed, context: Context) -> Packed:
        hidden = project_and_activate(x.values, self.expand, self.activation)
        return x.with_values(self.project(self.dropout(hidden)))
