"""When a tuned CPU route may stand in for the plain one."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from harken.core.devices import to_device
from harken.core.torch_internals import (
    constant_in_graph,
    has_dispatch_mode,
    has_memory,
    is_jit_tracing,
    is_transformed,
)

PLAIN = (Tensor, nn.Parameter)


def is_plain_cpu(*tensors: Tensor, watched: bool = False) -> bool:
    """Whether these are `is_plain` and on the CPU."""
    return tensors[0].is_cpu and is_plain(*tensors, watched=watched)


def is_plain(*tensors: Tensor, watched: bool = False) -> bool:
    """Whether these are ordinary tensors on one kind of device, which no tracer is watching.

    ``watched`` allows a dispatch mode, such as that of selective checkpointing.
    """
    if torch.compiler.is_compiling():
        return False
    for x in tensors:
        if type(x) not in PLAIN or x.is_cpu != tensors[0].is_cpu:
            return False
    return not is_transformed() and (watched or not has_dispatch_mode()) and not is_jit_tracing()


def is_watched() -> bool:
    """Whether a tracer, a transform or a dispatch mode must see each operator."""
    return (
        torch.compiler.is_compiling() or is_transformed() or has_dispatch_mode() or is_jit_tracing()
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def needs_plain_backward(*grads: Tensor | None) -> bool:
    """Whether a backward pass is itself differentiated, or is given a batch of gradients."""
    given = [grad for grad in grads if grad is not None]
    return torch.is_grad_enabled() or not (
        is_plain(*given, watched=True) and all(map(has_memory, given))
    )


def plain_gradients(
    plain: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Any
) -> list[Tensor | None]:
    """The gradients of ``plain(*inputs)`` by autograd, which can differentiate them again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep apart inputs that are the same tensor, or were made from each other.
        inputs = [x.view_as(x) if x is not None and x.requires_grad else x for x in inputs]
        wanted = [x for x in inputs if x is not None and x.requires_grad]
        y = plain(*inputs)
    found = iter(torch.autograd.grad(y, wanted, grads, create_graph=again, allow_unused=True))
    return [next(found) if x is not None and x.requires_grad else None for x in inputs]


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The type in which the CPU would multiply ``x``, which has at most 32 bits."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def no_autocast(device: torch.device) -> AbstractContextManager[None]:
    """Switch autocast off, on a device that has it."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def without_autocast[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run a CPU route in the types that it chooses itself."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not torch.is_autocast_enabled("cpu"):
            return function(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    return call


_tables = WeakTensorKeyDictionary()


def table_like(table: Tensor, like: Tensor) -> Tensor:
    """A constant of the host's, on the device and in the type of ``like``. It is copied once.

    As a buffer it would be rounded by ``half()``, and broadcast by DDP at every step.
    """
    if not is_plain(like):
        return to_device(table, like.device).to(like.dtype)
    if (table.device, table.dtype) == (key := (like.device, like.dtype)):
        return table
    copies = _tables.setdefault(table, {})
    if key not in copies:
        with torch.inference_mode(False):  # Autograd refuses inference tensors.
            copies[key] = to_device(table.to(like.dtype), like.device)
    return copies[key]


@constant_in_graph
def rounds_products(device_type: str) -> bool:
    """Whether products of float32 may be computed in TF32 or bfloat16."""
    backend: Any = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return device_type in ("cuda", "cpu") and backend.matmul.fp32_precision in ("tf32", "bf16")
