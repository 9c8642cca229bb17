"""A limit on what a file can make harken build."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harken.core.errors import Unsupported

# A model is built and then changed, so it may make several tensors for each that it keeps.
_TENSORS_PER_WEIGHT, _SPARE_TENSORS = 8, 10_000
_MAX_BYTES = 1 << 32
# Without data these change nothing, yet import PyTorch's compiler, which takes seconds.
_SKIPPED = (nn.init.normal_, Tensor.normal_, Tensor.div_)


class BuildBudget(TorchFunctionMode):
    """Stop this thread from building a model far larger than its stored weights."""

    def __init__(self, source: str, weights: int) -> None:
        super().__init__()
        self._source, self._weights = source, weights
        self._tensors, self._bytes = _TENSORS_PER_WEIGHT * weights + _SPARE_TENSORS, _MAX_BYTES

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _SKIPPED and (target := (args or [kwargs["tensor"]])[0]).is_meta:
            return target
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self._tensors -= not any(isinstance(x, Tensor) for x in args[:1]) and not types
            self._bytes -= 0 if result.is_meta else result.nbytes
        if self._tensors < 0 or self._bytes < 0:
            raise Unsupported(
                f"{self._source} describes a model far larger than its {self._weights} stored "
                f"weights. The limit is {_TENSORS_PER_WEIGHT} tensors for each, {_SPARE_TENSORS:,} "
                f"more, and {_MAX_BYTES >> 30} GiB of tables"
            )
        return result
