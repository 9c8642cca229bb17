"""Run a causal model of tokens on hypotheses that do not all grow at the same step."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from harken.core.devices import integers
from harken.core.errors import Unsupported
from harken.core.packed import pack
from harken.runtime.modes import eval_view
from harken.runtime.stream_state import ItemState
from harken.runtime.streaming import stream


class Prefix(NamedTuple):
    """What a model gave for its last token, and the state to go on from. Neither ever changes."""

    output: Tensor
    state: ItemState | None


class Prefixes:
    """Each hypothesis is a stream of its own."""

    def __init__(self, model: nn.Module) -> None:
        self.stream, self._device = stream(eval_view(model)), next(model.parameters()).device
        if self.stream.chunk != 1:
            raise Unsupported(
                f"a model of tokens must give an output for each, but this one waits for "
                f"{self.stream.chunk}. Give it Window.causal(), and leave out subsampling and "
                "Downsampled"
            )

    def extend(self, prefixes: Sequence[Prefix | None], tokens: Sequence[int]) -> list[Prefix]:
        """Append a token to each. None is the empty prefix."""
        if not tokens:
            return []
        x = pack(integers(tokens, self._device)[:, None])
        y, states = self.stream.step(x, [None if p is None else p.state for p in prefixes])
        return [Prefix(*parts) for parts in zip(y.values, states, strict=True)]
