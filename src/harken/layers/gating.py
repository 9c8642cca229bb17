"""The Branchformer's convolutional branch."""

from torch import nn

from harken.core.checks import check_counts
from harken.core.context import Context
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.layers.activations import Activation, make_activation
from harken.layers.basic import Dropout, Linear
from harken.layers.convolution import DepthwiseConvolution, Padding
from harken.layers.fused import normalize, project_and_activate


class ConvolutionalGating(SequenceModule):
    """Expand, then gate one half by a convolution of the other (Sakuma et al., 2021).

    Args:
        dim: Features per frame.
        gating_dim: Both halves together; by default ``6 * dim``.
        kernel_size: The taps of the depthwise convolution.
        activation: Follows the expansion.
        gate_activation: Applied to the gate.
        gate_projection: Project the gate after its convolution.
        dropout: Applied to the gated half.
        causal, padding: As for `Convolution`.

    >>> ConvolutionalGating(dim=8, kernel_size=3)(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        *,
        dim: int,
        gating_dim: int | None = None,
        kernel_size: int = 31,
        activation: Activation = "gelu",
        gate_activation: Activation = "identity",
        gate_projection: bool = False,
        dropout: float = 0.0,
        causal: bool = False,
        padding: Padding = "zeros",
    ) -> None:
        super().__init__()
        check_counts(dim=dim)
        gating_dim = 6 * dim if gating_dim is None else gating_dim
        check_counts(gating_dim=gating_dim)
        if gating_dim % 2:
            raise ValueError(f"gating_dim must be even to split in halves, got {gating_dim}")
        self.input_dim, half = dim, gating_dim // 2
        self.expand = Linear(dim, gating_dim)
        self.activation = make_activation(activation)
        self.norm = nn.LayerNorm(half)
        self.depthwise = DepthwiseConvolution(
            dim=half, kernel_size=kernel_size, causal=causal, padding=padding
        )
        self.gate_projection = Linear(half, half) if gate_projection else nn.Identity()
        self.gate_activation = make_activation(gate_activation, "gate_activation")
        self.dropout = Dropout(dropout)
        self.project = Linear(half, dim)
        # A gate that starts as all ones keeps early training stable.
        for layer in (self.depthwise, self.gate_projection):
            for name, weight in layer.named_parameters():
                nn.init.normal_(weight, mean=float(name == "bias"), std=1e-6)

    def compute(self, x: Packed, context: Context) -> Packed:
        content, gate = project_and_activate(x.values, self.expand, self.activation).chunk(2, 1)
        gates = self.depthwise(x.with_values(normalize(gate, self.norm)), context=context)
        gates = gates.map(self.gate_projection, self.gate_activation)
        return x.with_values(content * gates.values).map(self.dropout, self.project)
