"""Blocks in a row."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.checks import check_instance, check_probabilities
from harken.core.context import Context, check_window
from harken.core.cross import CrossModule
from harken.core.module import Module, ResizingModule, SequenceModule
from harken.core.packed import Packed
from harken.core.parts import apply, check_part, resizes
from harken.core.widths import declared_dim, input_dim
from harken.core.window import Window
from harken.layers.fused import normalize
from harken.layers.positions import Positions


class StackBase(Module):
    """What stacks with and without a memory share."""

    def __init__(
        self,
        blocks: Iterable[nn.Module],
        *,
        positions: Positions | None = None,
        norm: nn.Module | None = None,
        window: Window | None = None,
        layer_drop: float = 0.0,
    ) -> None:
        super().__init__()
        check_probabilities(layer_drop=layer_drop)
        if positions is not None:
            check_instance("positions", positions, Positions, "harken.SinusoidalPositions()")
            if type(positions).before_projection is Positions.before_projection:
                raise ValueError(
                    f"positions must add to a stack's input, which {type(positions).__name__} "
                    "does not. Give it to each block's attention"
                )
        self.positions = positions
        self.blocks = nn.ModuleList(blocks)
        for block in self.blocks:
            check_part("each of blocks", block)
            if resizes(block) and not isinstance(self, ResizingModule):
                raise TypeError(
                    f"blocks must keep the lengths, which {type(block).__name__} may change. "
                    "Make it a model's front end, or call it from a ResizingModule"
                )
        self.norm = norm
        self.window, self.layer_drop = check_window(window), layer_drop
        self.input_dim = input_dim(nn.Sequential(*self.blocks))
        last = self.blocks[-1] if self.blocks else None
        self.dim = None if last is None else declared_dim(last, input_dim(last))
        self.memory_dim: Any = next(
            (b.memory_dim for b in self.blocks if hasattr(b, "memory_dim")), None
        )
        # They may have come from a generator, and are at hand as self.blocks.
        self.arguments.pop("blocks", None)

    def _run(self, x: Packed, context: Context, **inputs: Any) -> Packed:
        if self.positions is not None:
            x = self.positions.before_projection(x)
        for recording in context.recordings:
            recording.add_hidden(self, "input", x)
        for index, (block, dropped) in enumerate(zip(self.blocks, self._draw(), strict=True)):
            x = _skip(block, x, inputs) if dropped else apply(block, x, context, **inputs)
            for recording in context.recordings:
                recording.add_hidden(self, f"blocks.{index}", x)
                if dropped:
                    recording.forget(block)
        return x if self.norm is None else x.with_values(normalize(x.values, self.norm))

    def _draw(self) -> list[bool]:
        if not (self.training and self.layer_drop):
            return [False] * len(self.blocks)
        return (torch.rand(len(self.blocks), device="cpu") < self.layer_drop).tolist()


class Stack(StackBase, SequenceModule):
    """Run blocks one after another.

    Args:
        blocks: `SequenceModule`s, or layers that treat each frame alone.
        positions: An absolute scheme, added to the input once.
        norm: Applied to the last block's output.
        window: What each frame sees, unless a call says otherwise.
        layer_drop: The probability of skipping each block in training (Fan et al., 2020).

    >>> stack = Stack([harken.FeedForward(dim=8), harken.MultiHeadAttention(dim=8, num_heads=2)])
    >>> stack(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def compute(self, x: Packed, context: Context) -> Packed:
        return self._run(x, context)


class ResizingStack(StackBase, ResizingModule):
    """A `Stack` whose blocks may change the lengths, as those of a front end do.

    >>> stack = ResizingStack([harken.LogMel(), harken.Linear(80, 8)])
    >>> stack(torch.randn(2, 1600), [1600, 800])[1]
    tensor([10,  5])
    """

    def __init__(self, blocks: Iterable[nn.Module], *, window: Window | None = None) -> None:
        super().__init__(blocks, window=window)

    def example_input(self, length: int) -> Tensor | None:
        first = self.blocks[0] if self.blocks else None
        if self.input_dim is None and isinstance(first, Module):
            return first.example_input(length)
        return super().example_input(length)

    def compute(self, x: Packed, context: Context) -> Packed:
        return self._run(x, context)


class CrossStack(StackBase, CrossModule):
    """A `Stack` of `CrossModule`s, which all read the same memory. Other blocks pass it by.

    >>> stack = CrossStack([harken.MultiHeadAttention(dim=8, num_heads=2) for _ in range(2)])
    >>> stack(torch.randn(2, 5, 8), [5, 3], memory=torch.randn(2, 9, 8)).shape
    torch.Size([2, 5, 8])
    """

    def compute(self, x: Packed, memory: Packed, context: Context) -> Packed:
        return self._run(x, context, memory=memory)


def _skip(block: nn.Module, x: Packed, inputs: dict[str, Any]) -> Packed:
    """Pass a block by. With many processes it runs on no frames, so that all stay in step."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return x

    def emptied(full: Packed) -> Packed:
        return Packed(full.values[:0], full.layout.resized(lambda length: length * 0))

    empty = {name: emptied(value) for name, value in inputs.items() if value is not None}
    return x + apply(block, emptied(x), Context(recordings=()), **empty).values.sum()
