"""Run a model for inference, whatever mode it is in."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Switch gradients off, and put these modules in eval mode for a while."""
    # Module.__setattr__ would take a tenth of a stream's step.
    training = [vars(module) for module in modules if module.training]
    for attributes in training:
        attributes["training"] = False
    try:
        with torch.no_grad():
            yield
    finally:
        for attributes in training:
            attributes["training"] = True
