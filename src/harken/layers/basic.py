"""PyTorch's frame-wise layers, on harken's tuned routes."""

from torch import Tensor, nn

from harken import ops
from harken.core.checks import check_probabilities


class Linear(nn.Linear):
    """`torch.nn.Linear` on the processor's fastest route. Always call it, so that adapters work.

    >>> Linear(4, 2)(torch.randn(3, 4)).shape
    torch.Size([3, 2])
    """

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.weight, self.bias)


class Dropout(nn.Dropout):
    """`torch.nn.Dropout` with cheap masks on CPU.

    >>> Dropout(1.0)(torch.ones(2))
    tensor([0., 0.])
    """

    def __init__(self, p: float = 0.5) -> None:
        check_probabilities(dropout=p)
        super().__init__(p)

    def forward(self, input: Tensor) -> Tensor:
        return ops.dropout(input, self.p) if self.training else input
