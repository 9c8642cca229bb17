"""Look inside a model without changing what it returns."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from harken.core.checks import check_instance
from harken.core.packed import Packed
from harken.core.settings import Shared
from harken.core.torch_internals import may_have_compiled

_TRACKER = ModuleTracker()
# The attribute in which a module's eval view names the module, under whose name it is recorded.
ORIGINAL = "_original"


def original(module: nn.Module) -> nn.Module:
    """The module that this is an eval view of, or else itself."""
    return vars(module).get(ORIGINAL, module)


class Recording:
    """What `record` saw in the latest call of each layer, under the layer's name.

    Attributes:
        attention: Weights before dropout, ``[batch, heads, queries, keys]``, zero on padding.
        hidden: The input of each stack's first block, as ``"input"``, and each block's output.
    """

    def __init__(self, root: nn.Module, *, attention: bool = True) -> None:
        self.attention: dict[str, Tensor] = {}
        self.hidden: dict[str, Packed] = {}
        self._names = {module: name for name, module in root.named_modules()}
        self._maps = attention

    def wants_attention(self, layer: nn.Module) -> bool:
        return self._maps and self._name(layer) is not None

    def add_attention(self, layer: nn.Module, weights: Tensor) -> None:
        if self._accepts(layer):
            self.attention[self._name(layer)] = weights

    def add_hidden(self, owner: nn.Module, name: str, x: Packed | None) -> None:
        """Keep ``x`` as ``name`` of ``owner``. None forgets what an earlier call left there."""
        if self._accepts(owner):
            key = f"{self._name(owner)}.{name}".lstrip(".")
            self.hidden.pop(key, None)
            if x is not None:
                self.hidden[key] = x

    def forget(self, block: nn.Module) -> None:
        """Drop the maps that an earlier call left under a block which this call skips."""
        for layer in filter(self._accepts, block.modules()):
            self.attention.pop(self._name(layer), None)

    def _accepts(self, layer: nn.Module) -> bool:
        # Checkpointing runs layers again in the backward pass, on tensors cut off from the loss.
        return self._name(layer) is not None and not _TRACKER.is_bw

    def _name(self, layer: nn.Module) -> Any:
        return self._names.get(layer, self._names.get(original(layer)))


# Compiled graphs do not record.
_eager = Shared(lambda: torch.compiler.set_stance("force_eager"))
_active: ContextVar[tuple[Recording, ...]] = ContextVar("recordings", default=())


def active_recordings() -> tuple[Recording, ...]:
    return () if torch.compiler.is_compiling() else _active.get()


@contextmanager
def record(module: nn.Module, *, attention: bool = True) -> Iterator[Recording]:
    """Record the attention maps and hidden states of ``module``, with their gradients.

    Maps take memory quadratic in length; ``attention=False`` records hidden states only.

    >>> encoder = harken.TransformerEncoder(dim=8, num_layers=2, num_heads=2)
    >>> with record(encoder) as recording:
    ...     y = encoder(torch.randn(3, 5, 8), [5, 2, 4])
    >>> recording.attention["blocks.1.attention"].shape
    torch.Size([3, 2, 5, 5])
    >>> list(recording.hidden)
    ['input', 'blocks.0', 'blocks.1']
    """
    check_instance("module", module, nn.Module, "an encoder")
    recording = Recording(module, attention=attention)
    with ExitStack() as stack:
        stack.callback(_active.reset, _active.set((*_active.get(), recording)))
        if may_have_compiled():
            stack.enter_context(_eager)
        yield recording
