"""Convolutions that keep every ``stride``-th result."""

from typing import Any

from torch import Tensor, nn

from harken import ops
from harken.core.checks import check_counts
from harken.core.context import Context
from harken.core.module import ResizingModule
from harken.core.packed import Packed
from harken.core.parts import apply, total_stride
from harken.layers.basic import Dropout


class StridedConvolution(ResizingModule):
    """Convolve over time, and keep every ``stride``-th result: ``ceil(n / stride)`` of ``n``.

    It streams, and takes a window, if no result reads past its own ``stride`` frames. That holds
    with ``causal``, and for a centred kernel that is shorter than two strides.

    Args:
        dim: Channels per frame. With 1 it takes samples, ``[batch, time]``, too.
        output_dim: Channels per output frame.
        kernel_size: How many taps.
        stride: Input frames per output frame.
        padded: Centre the taps, which read zeros beyond the item. With False, only the results
            whose taps all lie within it are kept.
        causal: End the taps with a result's own frames, instead of centring them.
        reflect: Read the item's reflection beyond its ends, instead of zeros.
        bias: Whether to add a bias.

    >>> layer = StridedConvolution(dim=1, output_dim=8, kernel_size=10, stride=5, padded=False)
    >>> layer(torch.randn(2, 100), [100, 9])[1]
    tensor([19,  0])
    """

    causal = reflect = False

    def __init__(
        self,
        *,
        dim: int,
        output_dim: int,
        kernel_size: int,
        stride: int,
        padded: bool = True,
        causal: bool = False,
        reflect: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_counts(dim=dim, output_dim=output_dim, kernel_size=kernel_size, stride=stride)
        if sum((not padded, causal, reflect)) > 1:
            raise ValueError("padded=False, causal=True and reflect=True exclude each other")
        self.input_dim, self.dim = None if dim == 1 else dim, output_dim
        self.stride, self.padded, self.causal, self.reflect = stride, padded, causal, reflect
        layer = nn.Conv1d(dim, output_dim, kernel_size, bias=bias)
        self.weight, self.bias = layer.weight, layer.bias

    def compute(self, x: Packed, context: Context) -> Packed:
        taps, stride, name = self.weight.shape[2], self.stride, type(self).__name__
        past = max(taps - stride, 0) if self.causal else taps // 2 if self.padded else 0
        if not self.padded or max(taps - 1 - past, past * self.reflect) >= stride:
            context.require_whole_items(f"{name} without causal=True")
        if x.values.dim() < self.weight.dim() - 1:
            x = x.map(lambda frames: frames[..., None])
        if x.values.shape[-1] != self.weight.shape[1]:
            raise ValueError(
                f"{name} takes {self.weight.shape[1]} channels, got {x.values.shape[-1]}"
            )
        # Whole strides of history keep the results where they are offline.
        frames = context.with_history(self, x, -(-past // stride) * stride)
        edges: dict[str, Any] = {"reflect": self.reflect, "valid": not self.padded}
        y = ops.convolve(frames, self.weight, self.bias, past=past, stride=stride, **edges)
        if context.state is None:
            return y
        return context.without_history(y, x.layout.resized(lambda n: (n + stride - 1) // stride))


class SpectrogramConvolution(StridedConvolution):
    """A centred `StridedConvolution` over time and frequency, on frames of ``[bands, channels]``.

    With one channel it takes frames of ``[bands]`` too.
    """

    def __init__(
        self,
        *,
        channels: int,
        output_channels: int,
        kernel_size: int,
        stride: int,
        reflect: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__(dim=1, output_dim=1, kernel_size=1, stride=stride, reflect=reflect)
        del self.dim
        layer = nn.Conv2d(channels, output_channels, kernel_size, bias=bias)
        self.weight, self.bias = layer.weight, layer.bias


class SpectrogramResidual(ResizingModule):
    """A ``branch`` of `SpectrogramConvolution`s, plus a ``shortcut`` on the cells that it keeps."""

    def __init__(self, *, branch: nn.Module, shortcut: nn.Module, dropout: float = 0.0) -> None:
        super().__init__()
        self.branch, self.shortcut, self.dropout = branch, shortcut, Dropout(dropout)

    def compute(self, x: Packed, context: Context) -> Packed:
        y, stride = apply(self.branch, x, context), total_stride(self.branch)
        rows = x.layout.offsets[y.layout.items] + y.layout.positions * stride
        cells: Tensor = x.values.index_select(0, rows)[:, ::stride]
        cells = cells if cells.dim() == 3 else cells[..., None]
        return (y + apply(self.shortcut, y.with_values(cells), context)).map(self.dropout)
