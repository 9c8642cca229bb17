"""A decoder, one step at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from harken.core.cache import Cache
from harken.core.checks import Lengths, check_counts, describe
from harken.core.context import Context
from harken.core.errors import Unsupported
from harken.core.packed import Packed, as_packed, pack


class Decoding:
    """Step ``beams`` hypotheses for each item of a memory, without gradients.

    Keys and values are cached, and the memory is projected once per item. A decoder that needs
    its whole prefix, such as one with a convolution, is run on the whole prefix instead.

    Args:
        decoder: A decoder in eval mode, or `SequenceToSequence.decode`.
        memory: The encoder's output.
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
        memory: Tensor | Packed,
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
        self.memory = as_packed(memory, memory_lengths, "memory", "memory_lengths")
        self.beams, self._decoder = beams, decoder
        self._cache = Cache(len(self.memory), beams, self.memory.values.device) if cache else None
        self._prefixes: Tensor | None = None

    @torch.no_grad()
    def step(self, x: Tensor) -> Tensor:
        """Give each hypothesis its next input, ``[items, beams, ...]``, and return its output."""
        shape = (len(self.memory), self.beams)
        if not isinstance(x, Tensor) or x.shape[:2] != shape:
            raise ValueError(f"x must be [items, beams, ...] = {list(shape)}, got {describe(x)}")
        dim = getattr(self._decoder, "input_dim", None)
        if dim is not None and x.shape[2:] != (dim,):
            raise ValueError(
                f"x must be [items, beams, dim] = {[*shape, dim]}, got {describe(x)}. "
                "To step on tokens, give Decoding a model's decode"
            )
        if self._cache is not None:
            context = Context(cache=self._cache, recordings=())
            try:
                y = self._decoder(self._cache.admit(x), memory=self.memory, context=context)
                return y.values.unflatten(0, shape)
            except Unsupported:
                if self._cache.time:
                    raise
                self._cache = None
        earlier = [] if self._prefixes is None else [self._prefixes]
        self._prefixes = torch.cat([*earlier, x[:, :, None]], dim=2)
        memory = self._memory_of([item for item in range(shape[0]) for _ in range(self.beams)])
        y = self._decoder(pack(self._prefixes.flatten(0, 1)), memory=memory)
        return y.padded()[:, -1].unflatten(0, shape).clone()

    def select(self, parents: Tensor, items: Sequence[int] | None = None) -> None:
        """Keep only ``items``, and let their hypotheses continue those in ``parents``.

        Args:
            parents: For each kept item and beam, the beam that it continues.
            items: Indices into the present items; by default all.
        """
        shape = (len(self.memory) if items is None else len(items), self.beams)
        if not isinstance(parents, Tensor) or parents.shape != shape:
            raise ValueError(
                f"parents must be [items, beams] = {list(shape)}, got {describe(parents)}"
            )
        _check_indices("parents", parents, self.beams)
        kept = None
        if items is not None:
            kept = torch.as_tensor(items, dtype=None if len(items) else torch.long)
            _check_indices("items", kept, len(self.memory))
            self.memory, kept = self._memory_of(kept.tolist()), kept.to(parents.device)
        if self._cache is not None:
            self._cache.select(parents, kept)
        elif self._prefixes is not None:
            rows = torch.arange(shape[0], device=parents.device) if kept is None else kept
            self._prefixes = self._prefixes[rows[:, None], parents]

    def _memory_of(self, items: Sequence[int]) -> Packed:
        every = self.memory.unbind()
        if not len(items):
            return pack(self.memory.values[:0, None])
        return pack([every[item] for item in items])


def _check_indices(name: str, indices: Tensor, count: int) -> None:
    if indices.dtype not in (torch.long, torch.int):
        raise TypeError(f"{name} must hold integer indices, got {describe(indices)}")
    for index in indices.flatten().tolist():
        if not 0 <= index < count:
            raise ValueError(f"{name} must hold indices from 0 to {count - 1}, got {index}")
