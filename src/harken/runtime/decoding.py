"""A decoder, one step at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.checks import Lengths, check_counts, describe
from harken.core.context import Context
from harken.core.devices import integers, to_device
from harken.core.errors import Unsupported
from harken.core.groups import take_items
from harken.core.packed import Packed, as_packed, pack
from harken.core.parts import total_stride
from harken.runtime.grouped import in_groups
from harken.runtime.search_state import SearchState


class Decoding:
    """Step ``beams`` hypotheses for each item, without gradients.

    Attention, convolutions and recurrent layers remember their past, and the memory is projected
    once per item. A decoder with a block that reads whole items is run on each whole prefix.

    Args:
        decoder: A decoder or a causal encoder in eval mode, or `SequenceToSequence.decode`.
        memory: The encoder's output, if the decoder reads one.
        memory_lengths: Its lengths, if it is padded.
        beams: Hypotheses per item.
        cache: With False, always run the whole prefix.

    >>> decoder = harken.TransformerDecoder(dim=8, num_layers=2, num_heads=2).eval()
    >>> decoding = Decoding(decoder, torch.randn(2, 9, 8), [9, 4], beams=3)
    >>> decoding.step(torch.randn(2, 3, 8)).shape
    torch.Size([2, 3, 8])
    >>> decoding.select(torch.tensor([[2, 2, 0]]), items=[1])
    >>> decoding.step(torch.randn(1, 3, 8)).shape
    torch.Size([1, 3, 8])
    """

    def __init__(
        self,
        decoder: Callable[..., Packed],
        memory: Tensor | Packed | None = None,
        memory_lengths: Lengths | None = None,
        *,
        beams: int = 1,
        cache: bool = True,
    ) -> None:
        check_counts(beams=beams)
        module = getattr(decoder, "__self__", decoder)
        if isinstance(module, nn.Module) and module.training:
            raise ValueError(
                "decoder is in training mode, where dropout and layer drop would spoil each "
                "step's keys and values. Call .eval() first"
            )
        if isinstance(decoder, nn.Module) and total_stride(decoder) != 1:
            raise ValueError(
                "decoder subsamples its input, so a step has no output. Use harken.stream"
            )
        self.beams, self._decoder = beams, decoder
        self._memory = (
            None
            if memory is None
            else as_packed(memory, memory_lengths, "memory", "memory_lengths")
        )
        self._kept = None if self._memory is None else list(range(len(self._memory)))
        self._steps = in_groups(self._memory, lambda part: _Steps(decoder, part, beams, cache))

    @property
    def memory(self) -> Any:
        """That of the present items, as `Packed`; or None."""
        if (
            self._memory is None
            or self._kept is None
            or self._kept == list(range(len(self._memory)))
        ):
            return self._memory
        return take_items(self._memory, (tuple(self._kept),))[0]

    @torch.no_grad()
    def step(self, x: Tensor) -> Tensor:
        """Give each hypothesis its next input, ``[items, beams, ...]``, and return its output."""
        # Without a memory, the first step says how many items there are.
        first = self._kept is None and isinstance(x, Tensor) and x.dim()
        shape = len(x) if first else len(self._kept or ()), self.beams
        if not isinstance(x, Tensor) or x.shape[:2] != shape:
            raise ValueError(f"x must be [items, beams, ...] = {list(shape)}, got {describe(x)}")
        dim = getattr(self._decoder, "input_dim", None)
        if dim is not None and x.shape[2:] != (dim,):
            raise ValueError(
                f"x must be [items, beams, dim] = {[*shape, dim]}, got {describe(x)}. "
                "To step on tokens, give Decoding a model's decode"
            )
        self._kept = list(range(len(x))) if first else self._kept
        return self._steps.step(x)

    def select(self, parents: Tensor, items: Sequence[int] | None = None) -> None:
        """Keep only ``items``, and let their hypotheses continue those in ``parents``.

        Args:
            parents: For each kept item and beam, the beam that it continues. It is read on the
                host, so from there it costs no wait for the device.
            items: Indices into the present items; by default all.
        """
        present = self._kept or []
        shape = (len(present if items is None else items), self.beams)
        if not isinstance(parents, Tensor) or parents.shape != shape:
            raise ValueError(
                f"parents must be [items, beams] = {list(shape)}, got {describe(parents)}"
            )
        _check_indices("parents", parents := parents.cpu(), self.beams)
        if items is not None:
            kept = torch.as_tensor(items, dtype=None if len(items) else torch.long, device="cpu")
            _check_indices("items", kept, len(present))
            items = kept.tolist()
            self._kept = [present[item] for item in items]
        self._steps.select(parents, items)


class _Steps:
    """One length group's hypotheses: on a state or, where that is refused, on whole prefixes."""

    def __init__(
        self, decoder: Callable[..., Packed], memory: Packed | None, beams: int, cache: bool
    ) -> None:
        self._decoder, self._memory = decoder, memory
        self._state = SearchState(beams) if cache else None
        self._prefixes: Tensor | None = None

    def step(self, x: Tensor) -> Tensor:
        if self._state is not None:
            context = Context(state=self._state, recordings=())
            try:
                y = self._decode(self._state.begin(x), self._memory, context=context)
                return y.values.unflatten(0, x.shape[:2])
            except Unsupported:
                if self._state.time:
                    raise
                self._state = None
        earlier = [] if self._prefixes is None else [self._prefixes]
        self._prefixes = torch.cat([*earlier, x[:, :, None]], dim=2)
        memory = self._memory_of([item for item in range(len(x)) for _ in range(x.shape[1])])
        y = self._decode(pack(self._prefixes.flatten(0, 1)), memory)
        return y.padded()[:, -1].unflatten(0, x.shape[:2]).clone()

    def select(self, parents: Tensor, items: Sequence[int] | None = None) -> None:
        self._memory = self._memory if items is None else self._memory_of(items)
        if self._state is not None:
            self._state.select(parents, items)
        elif self._prefixes is not None:
            device = self._prefixes.device
            rows = integers(range(len(parents)) if items is None else items, device)
            self._prefixes = self._prefixes[rows[:, None], to_device(parents, device)]

    def _decode(self, x: Packed, memory: Packed | None, **options: Any) -> Packed:
        return (
            self._decoder(x, **options)
            if memory is None
            else self._decoder(x, memory=memory, **options)
        )

    def _memory_of(self, items: Sequence[int]) -> Packed | None:
        return None if self._memory is None else take_items(self._memory, (tuple(items),))[0]


def _check_indices(name: str, indices: Tensor, count: int) -> None:
    if indices.dtype not in (torch.long, torch.int):
        raise TypeError(f"{name} must hold integer indices, got {describe(indices)}")
    for index in indices.flatten().tolist():
        if not 0 <= index < count:
            raise ValueError(f"{name} must hold indices from 0 to {count - 1}, got {index}")
