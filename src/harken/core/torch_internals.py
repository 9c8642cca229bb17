"""Every private name of PyTorch that harken uses, since any release may drop one.

Where a name is missing, the answer given here switches its fast route off, and the plain route
runs. The few that tracing cannot do without raise an error when they are called.
"""

import ctypes
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from harken.core.errors import Unsupported


def _find(module: str, name: str) -> Any:
    """A name of PyTorch, or None if this version lacks it."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def _required(module: str, name: str) -> Any:
    def refuse(*args: Any) -> None:
        raise Unsupported(
            f"tracing this module needs {module}.{name}, which torch {torch.__version__} lacks"
        )

    return _find(module, name) or refuse


# What is running the code.

_dispatch_modes = _find("torch._C", "_len_torch_dispatch_stack")
_transforms_active = _find("torch._C", "_are_functorch_transforms_active")
_forward_ad = torch.autograd.forward_ad
_KNOWS_TRANSFORMS = _transforms_active is not None and hasattr(_forward_ad, "_current_level")
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")

is_jit_tracing: Callable[[], bool] = _find("torch.jit", "is_tracing") or (lambda: False)


def is_exporting() -> bool:
    """As `torch.compiler.is_exporting`, which in PyTorch 2.11 holds under ``torch.compile`` too."""
    compiler: Any = torch.compiler
    return compiler._is_exporting_flag if _HAS_EXPORT_FLAG else compiler.is_exporting()


def has_dispatch_mode() -> bool:
    """Whether a mode may be watching the operators, as that of selective checkpointing does."""
    return _dispatch_modes is None or _dispatch_modes() > 0


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation may be at work."""
    return not _KNOWS_TRANSFORMS or _transforms_active() or _forward_ad._current_level >= 0


def may_have_compiled() -> bool:
    """Whether the compiler has been imported, which is slow, and so may hold graphs."""
    return "torch._dynamo" in sys.modules


# Tracing.

assert_in_graph = _required("torch", "_assert_async")
assume_in_graph = _required("torch", "_check")
pytree = _find("torch.utils", "_pytree")


def constant_in_graph[F: Callable[..., Any]](function: F) -> F:
    """As `torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def scan_in_graph(*arguments: Any) -> Any:
    return _required("torch._higher_order_ops.scan", "scan")(*arguments)


# Kernels. Each of oneDNN's is None if it, or one that it works with, is missing.


def _onednn(namespace: Any, *names: str) -> list[Any]:
    found = [getattr(namespace, name, None) for name in names]
    return found if all(found) and torch.backends.mkldnn.is_available() else [None] * len(names)


float_product, float_prepack = _onednn(
    torch.ops.mkldnn, "_linear_pointwise", "_reorder_linear_weight"
)
int8_product, int8_prepack = _onednn(torch.ops.onednn, "qlinear_pointwise", "qlinear_prepack")

has_memory: Callable[[Tensor], bool] = _find("torch._C", "_has_storage") or (lambda x: False)


def _parallel_for() -> Any:
    """``torch_parallel_for(begin, end, grain, function, context)`` of the stable C interface."""
    # Windows finds a loaded library by name. Elsewhere a library's symbols include those it links.
    library = "torch_cpu.dll" if sys.platform == "win32" else _find("torch._C", "__file__")
    try:
        function = ctypes.CDLL(library).torch_parallel_for
    except AttributeError, OSError:
        return None
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
    return function


parallel_for = _parallel_for()


# The insides of a module.

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [_find("torch.nn.modules.module", f"_global{name}") for name in _HOOKS]
_KNOWS_HOOKS = None not in _GLOBAL_HOOKS and all(hasattr(nn.Module(), name) for name in _HOOKS)

BatchNormBase: type[nn.Module] = nn.BatchNorm1d.__base__  # type: ignore[assignment]
COMPILED_PREFIX = "_orig_mod."


def has_hooks(module: nn.Module, *, backward: bool = False) -> bool:
    """Whether a hook may watch the module's forward pass or, if asked, its backward pass."""
    return not _KNOWS_HOOKS or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or any(_GLOBAL_HOOKS)
        or (backward and module._backward_hooks)
    )


def is_stock(module: nn.Module) -> bool:
    """Whether a call would run its class's ``forward`` and nothing else, so it may be left out."""
    own = module.__dict__
    return _KNOWS_HOOKS and not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or any(_GLOBAL_HOOKS)
    )


def child_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own table of children. Unlike ``named_children`` it has repeats and None."""
    return module._modules


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def uncompiled(module: Any) -> Any:
    """The module within the wrapper of ``torch.compile``, or the module itself."""
    return vars(module).get("_modules", {}).get("_orig_mod", module)


def shallow_copy(module: nn.Module) -> Any:
    """A module with the same weights, hooks and children, which runs uncompiled."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules=dict(module._modules), _compiled_call_impl=None)
    return copy


class OpaqueWeight(nn.Module):
    """A module whose ``weight`` buffer is in a kernel's own layout, except when saved or moved."""

    weight: Tensor

    def to_opaque(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def to_plain(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    @contextmanager
    def _plain_weight(self) -> Iterator[None]:
        self.weight = self.to_plain(self.weight)
        try:
            yield
        finally:
            self.weight = self.to_opaque(self.weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._plain_weight():
            return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with self._plain_weight():
            super()._load_from_state_dict(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, True)
        destination[f"{prefix}weight"] = self.to_plain(self.weight)

    def __getstate__(self) -> dict[str, Any]:
        buffers = self._buffers | {"weight": self.to_plain(self.weight)}
        return super().__getstate__() | {"_buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.weight = self.to_opaque(self.weight)
