"""A module under test, and the batches to call it with."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.cross import CrossModule
from harken.core.devices import float64_device
from harken.core.module import Module, SequenceModule
from harken.core.packed import Packed, pack

Item = dict[str, Tensor]
MakeInputs = Callable[[int], Tensor | Mapping[str, Tensor]]

# Unsorted; one frame; short items that share a tile; and one long enough for its own.
LENGTHS = (20, 1, 100, 7, 19)


class Subject:
    """Makes copies of a module, items for it, and padded calls from those items."""

    def __init__(self, module: nn.Module, make_inputs: MakeInputs) -> None:
        self._module, self._make_inputs = module, make_inputs
        self.device = next((p.device for p in module.parameters()), torch.device("cpu"))

    @property
    def is_harken(self) -> bool:
        return isinstance(self._module, Module)

    def module(self, dtype: torch.dtype = torch.float32) -> nn.Module:
        """A copy in eval mode. Its weights are shaken, since zeros and ones hide mistakes."""
        module = copy.deepcopy(self._module).eval()
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for weight in filter(Tensor.is_floating_point, module.parameters()):
                noise = torch.randn(weight.shape, generator=generator, device="cpu")
                weight.add_(noise.to(weight), alpha=0.2 / max(weight.shape[1:].numel(), 4) ** 0.5)
        return module.to(self._device_for(dtype)).to(dtype)

    def items(self, lengths: Sequence[int], dtype: torch.dtype = torch.float32) -> list[Item]:
        made = (self._make_inputs(length) for length in lengths)
        return [
            self.cast({"x": item} if isinstance(item, Tensor) else item, dtype) for item in made
        ]

    def cast(self, item: Mapping[str, Tensor], dtype: torch.dtype) -> Item:
        device = self._device_for(dtype)
        return {
            k: x.detach().to(device).to(dtype if x.is_floating_point() else x.dtype)
            for k, x in item.items()
        }

    def _device_for(self, dtype: torch.dtype) -> torch.device:
        return float64_device(self.device) if dtype == torch.float64 else self.device

    def batch(self, items: Sequence[Item], fill: float = 0.0, extra: int = 0) -> dict[str, Any]:
        """The keywords of a padded call, with ``extra`` frames beyond the longest item."""
        call = {}
        for name, first in items[0].items():
            sizes = [len(item[name]) for item in items]
            shape = (len(items), max(sizes) + extra, *first.shape[1:])
            padding = fill if first.is_floating_point() else int(bool(fill))
            call[name] = first.new_full(shape, padding)
            for row, item in enumerate(items):
                call[name][row, : sizes[row]] = item[name]
            call[_lengths_name(name)] = torch.tensor(sizes)
        return call

    def packed(self, call: dict[str, Any]) -> dict[str, Packed]:
        """A padded call's inputs as `Packed`."""
        names = (name for name in call if _lengths_name(name) in call)
        return {name: pack(call[name], call[_lengths_name(name)]) for name in names}

    def different(self, x: Tensor) -> Tensor:
        """Another item as long as ``x``. Each of its frames differs, even among few tokens."""
        other = x
        for _ in range(20):
            same = (other == x).reshape(len(x), -1).all(1)
            if not same.any():
                break
            drawn = self.items([len(x)])[0]["x"]
            other = torch.where(same.view(-1, *[1] * (x.dim() - 1)), drawn, other)
        return other

    def run(self, module: Callable[..., Any], call: dict[str, Any], **options: Any) -> list[Tensor]:
        """Call ``module`` and return each item's output, having checked the zeros behind it."""
        y, lengths = self.output(module, call, **options)
        if not isinstance(y, tuple):
            return list(y) if lengths is None else _items(y, lengths)
        sides = (
            _items(y[0], call["lengths"].tolist()),
            _items(y[1], call["memory_lengths"].tolist()),
        )
        return [torch.cat([a.flatten(), b.flatten()]) for a, b in zip(*sides, strict=True)]

    def output(
        self, module: Callable[..., Any], call: dict[str, Any], **options: Any
    ) -> tuple[Any, list[int] | None]:
        """The padded output and its lengths, which are None for one result per item."""
        y = module(**call, **options)
        if isinstance(y, Packed):
            raise AssertionError("padded input gave Packed output")
        if isinstance(y, tuple):
            # Two-way attention gives frames for x and for the memory.
            return (y, None) if y[1].is_floating_point() else (y[0], y[1].tolist())
        per_frame = isinstance(self._module, SequenceModule | CrossModule) or (
            y.dim() > 1 and y.shape[1] == call["x"].shape[1] and self._grows
        )
        return y, call["lengths"].tolist() if per_frame else None

    @functools.cached_property
    def _grows(self) -> bool:
        """Whether a longer input gives a longer output, unlike one result per item."""
        with torch.random.fork_rng():
            short, long = (self.module()(**self.batch(self.items([n]))) for n in (20, 21))
        return short.shape != long.shape


def _items(y: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    for item, length in zip(y, lengths, strict=True):
        if not bool((item[length:] == 0).all()):
            raise AssertionError("the output is not zero past an item's length")
    return [item[:length] for item, length in zip(y, lengths, strict=True)]


def _lengths_name(name: str) -> str:
    return "lengths" if name == "x" else f"{name}_lengths"


def expect(
    actual: Sequence[Tensor], expected: Sequence[Tensor], what: str, tolerance: float = 2e-5
) -> None:
    for a, b in zip(actual, expected, strict=True):
        if a.shape != b.shape:
            raise AssertionError(f"{what} have shapes {list(a.shape)} and {list(b.shape)}")
        if a.numel():
            a, b = a.detach().cpu().double(), b.detach().cpu().double()
            difference = float((a - b).abs().max())
            if not difference <= tolerance * max(float(b.abs().max()), 1):
                raise AssertionError(f"{what} differ by {difference:.2g}")
