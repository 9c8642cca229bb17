"""CPU kernels, written in Python and compiled by Numba.

Each module pairs its kernels with functions on tensors that launch them. Those trust the shapes
that they are given, so the operations in `harken.ops` check them first. A module is imported, and
Numba with it, when it is first used as an attribute of this package.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from harken.core.torch_internals import has_memory, parallel_for
from harken.ops.dispatch import PLAIN, is_watched

if TYPE_CHECKING:
    from harken.ops.cpu import (
        attention,
        convolution,
        norm,
        pointwise,
        products,
        recurrence,
        vectors,
    )

__all__ = ["attention", "convolution", "norm", "pointwise", "products", "recurrence", "vectors"]

ENABLED = parallel_for is not None and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"
DTYPES = (torch.float32, torch.bfloat16)


def takes(*tensors: Tensor | None) -> bool:
    """Whether kernels may read these: plain tensors on the CPU, of a type that they know."""
    if not ENABLED or is_watched():
        return False
    for x in tensors:
        if not (
            x is None or (type(x) in PLAIN and x.dtype in DTYPES and x.is_cpu and has_memory(x))
        ):
            return False
    return True


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
