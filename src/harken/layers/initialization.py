"""Another way to start a model's weights."""

import torch
from torch import nn

from harken.core.checks import check_instance


def init_xavier[M: nn.Module](module: M, *, gain: float = 1.0) -> M:
    """Draw each trainable weight matrix anew (Glorot and Bengio, 2010), and zero its biases.

    Norms and frozen weights stay. Nguyen and Salazar (2019) lower the gain for deep Transformers.

    >>> init_xavier(harken.FeedForward(dim=8), gain=0.5).expand.bias.any()
    tensor(False)
    """
    check_instance("module", module, nn.Module, "an encoder")
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, nn.LayerNorm | nn.RMSNorm):  # Their gains can be matrices.
                continue
            own = {k: p for k, p in layer.named_parameters(recurse=False) if p.requires_grad}
            matrices = [p for name, p in own.items() if "weight" in name and p.dim() > 1]
            for weight in matrices:
                nn.init.xavier_normal_(weight, gain)
            for name in own if matrices else ():
                if "bias" in name:
                    own[name].zero_()
    return module
