"""Norms over packed frames."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harken.core.checks import check_counts
from harken.core.context import Context
from harken.core.groups import length_groups, map_groups
from harken.core.module import Layer, SequenceModule
from harken.core.packed import Packed, pack
from harken.ops.dispatch import at_least_float32


class BatchNorm(nn.BatchNorm1d):
    """Batch normalisation over ``[frames, channels]``, so that its statistics never see padding.

    Fewer than two frames have no variance: they use the running statistics and leave them alone.

    >>> BatchNorm(4)(torch.zeros(1, 4))
    tensor([[0., 0., 0., 0.]], grad_fn=<NativeBatchNormBackward0>)
    """

    def forward(self, input: Tensor) -> Tensor:
        if not self.training and torch.compiler.is_compiling():
            # The operator asks whether there are rows, which a traced graph cannot know.
            return super().forward(F.pad(input, (0, 0, 1, 0)))[1:]
        if self.training and input.shape[0] < 2:
            return F.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return super().forward(input)


class FixedBatchNorm(BatchNorm):
    """A `BatchNorm` that uses and keeps its running statistics in training too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.training = False

    def train(self, mode: bool = True) -> Self:
        return self


class ScaleNorm(Layer):
    """Scale each frame to one learned length (Nguyen and Salazar, 2019).

    ``eps`` is added to a frame's squared length, which then counts as at least ``min_length``.

    >>> ScaleNorm(4)(torch.tensor([3.0, 4.0, 0.0, 0.0])).detach()
    tensor([1.2000, 1.6000, 0.0000, 0.0000])
    """

    def __init__(self, dim: int, *, eps: float = 1e-5, min_length: float = 0.0) -> None:
        super().__init__()
        check_counts(dim=dim)
        self.arguments["dim"], self.eps, self.min_length = dim, eps, min_length
        self.gain = nn.Parameter(torch.tensor(dim**0.5))

    def forward(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=at_least_float32(x.dtype))
        squared = length.square() + self.eps
        if self.min_length**2 > self.eps:
            squared = squared.clamp(min=self.min_length**2)
        return (x * (self.gain * squared.rsqrt())).to(x.dtype)


class FeatureNorm(Layer):
    """Standardise each feature by a fixed ``mean`` and ``deviation``, such as the training set's.

    >>> norm = FeatureNorm(dim=1)
    >>> norm.mean += 3
    >>> norm(torch.tensor([5.0]))
    tensor([2.])
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, *, dim: int) -> None:
        super().__init__()
        check_counts(dim=dim)
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("deviation", torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


class ItemNorm(SequenceModule):
    """Normalise over all frames and channels of each item: a group norm with one group.

    >>> ItemNorm(dim=2)(torch.tensor([[[1.0, 1.0], [3.0, 3.0]]])).detach().round()
    tensor([[[-1., -1.],
             [ 1.,  1.]]])
    """

    def __init__(self, *, dim: int, eps: float = 1e-5) -> None:
        super().__init__()
        check_counts(dim=dim)
        self.input_dim, self.eps = dim, eps
        self.weight, self.bias = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.zeros(dim))

    def compute(self, x: Packed, context: Context) -> Packed:
        context.require_whole_items("ItemNorm")
        layout = x.layout

        def sums(x: Packed) -> list[Packed]:
            return [pack(x.layout.pad(x.values).sum(1, keepdim=True))]

        def mean(values: Tensor) -> Tensor:
            (totals,) = map_groups(sums, length_groups(layout), x.with_values(values.mean(1)))
            return (totals / layout.lengths.clamp(min=1))[layout.items, None]

        values = x.values.to(at_least_float32(x.values.dtype))
        centred = values - mean(values)
        normed = centred * (mean(centred.square()) + self.eps).rsqrt()
        return x.with_values(torch.addcmul(self.bias, normed, self.weight).to(x.values.dtype))


class UtteranceNorm(SequenceModule):
    """Give each feature, or the samples, a mean of zero and a variance of one within each item.

    >>> UtteranceNorm()(torch.tensor([[1.0, 3.0, 9.0]]), [2]).round()
    tensor([[-1.,  1.,  0.]])
    """

    def __init__(self, *, eps: float = 1e-5, unbiased: bool = False) -> None:
        super().__init__()
        self.eps, self.unbiased = eps, unbiased

    def example_input(self, length: int) -> Tensor:
        return torch.zeros(length)

    def compute(self, x: Packed, context: Context) -> Packed:
        context.require_whole_items("UtteranceNorm")
        return x.with_values(*map_groups(self._normalise, length_groups(x.layout), x))

    def _normalise(self, x: Packed) -> list[Packed]:
        layout = x.layout
        grid = layout.pad(x.values.to(at_least_float32(x.values.dtype)))
        real = layout.real if grid.dim() == 2 else layout.real[..., None]
        counts = real.sum(1, keepdim=True)
        centred = (grid - grid.sum(1, keepdim=True) / counts.clamp(min=1)) * real
        degrees = (counts - int(self.unbiased)).clamp(min=1)
        variance = centred.square().sum(1, keepdim=True) / degrees
        normed = layout.unpad(centred * (variance + self.eps).rsqrt())
        return [x.with_values(normed.to(x.values.dtype))]
