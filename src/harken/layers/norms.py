"""Norms over packed frames."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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
