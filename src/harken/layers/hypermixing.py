"""HyperMixing, which mixes frames in linear time (Mai et al., 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken.core.checks import check_heads
from harken.core.context import Context
from harken.core.groups import length_groups, map_groups
from harken.core.module import SequenceModule
from harken.core.packed import Packed
from harken.layers.positions import SinusoidalPositions
from harken.ops.dispatch import no_autocast


class HyperMixing(SequenceModule):
    """A two-layer network over time, whose weights each item generates from its own frames.

    It stands in for attention, adds its own sinusoids, and ends with a norm. Every frame sees the
    whole item, so it takes no window, mask or bias.

    Args:
        dim: Features per frame.
        num_heads: Groups of features that are mixed separately.
        hidden_dim: The network's width, over all heads; by default ``4 * dim``.
        tied: Generate both of its layers with the same weights.

    >>> HyperMixing(dim=8, num_heads=2)(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(
        self, *, dim: int, num_heads: int = 1, hidden_dim: int | None = None, tied: bool = False
    ) -> None:
        super().__init__()
        check_heads(num_heads, dim=dim)
        hidden_dim = 4 * dim if hidden_dim is None else hidden_dim
        check_heads(num_heads, hidden_dim=hidden_dim)
        self.input_dim, self.num_heads = dim, num_heads
        self.positions = SinusoidalPositions()
        sizes = num_heads, dim // num_heads, hidden_dim // num_heads
        self.first = _Generator(*sizes)
        self.second = None if tied else _Generator(*sizes)
        self.norm = nn.LayerNorm(dim)

    def compute(self, x: Packed, context: Context) -> Packed:
        context.require_whole_items("HyperMixing", masks=True)
        timed = self.positions.before_projection(x).map(self._heads)
        first = timed.map(self.first)
        second = first if self.second is None else timed.map(self.second)
        mix = _mix_float16 if first.values.dtype == torch.float16 else _mix

        def mix_group(*inputs: Packed) -> list[Packed]:
            layout = inputs[0].layout
            return [Packed(layout.unpad(mix(*(layout.pad(t.values) for t in inputs))), layout)]

        groups = length_groups(x.layout, slack=1.02, overhead=16 if x.values.is_cpu else 4096)
        (y,) = map_groups(mix_group, groups, x.map(self._heads), first, second)
        return x.with_values(self.norm(y.flatten(1)))

    def _heads(self, frames: Tensor) -> Tensor:
        return frames.unflatten(1, (self.num_heads, -1))


class _Generator(nn.Module):
    """A two-layer network for each head, on ``[frames, heads, width]``."""

    def __init__(self, heads: int, width: int, output_width: int) -> None:
        super().__init__()

        def uniform(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(heads, *shape).uniform_(-1, 1) * width**-0.5)

        self.hidden_weight, self.hidden_bias = uniform(width, width), uniform(width)
        self.output_weight, self.output_bias = uniform(output_width, width), uniform(output_width)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.baddbmm(self.hidden_bias[:, None], x.transpose(0, 1), self.hidden_weight.mT)
        x = torch.baddbmm(self.output_bias[:, None], F.gelu(x), self.output_weight.mT)
        return x.transpose(0, 1)


def _mix(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    hidden = F.gelu(first.permute(0, 2, 3, 1) @ x.transpose(1, 2))
    return (second.transpose(1, 2) @ hidden).transpose(1, 2)


def _mix_float16(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Sums over a long item overflow, so shrink large frames. The norm does not see their scale."""
    with no_autocast(x.device):
        y = _mix(x.float(), first.float(), second.float())
    excess = y.detach().abs().amax((2, 3), keepdim=True) / 128
    return (y / excess.clamp(min=1)).to(x.dtype)
