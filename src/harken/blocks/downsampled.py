"""A block at a lower frame rate, as in the Zipformer (Yao et al., 2024)."""

import torch
from torch import nn

from harken.core.checks import check_counts
from harken.core.context import Context, Visibility
from harken.core.errors import Unsupported
from harken.core.layout import Layout
from harken.core.module import SequenceModule, causal_window, own_windows
from harken.core.packed import Packed
from harken.core.parts import apply, check_part, resizes
from harken.core.widths import input_dim
from harken.core.window import Window


class Downsampled(SequenceModule):
    """Run a block on one frame for every ``factor``, and give as many frames as it was given.

    Each group of frames is averaged with learned weights. The block's result for a group is
    repeated, and mixed with the input in a learned share per channel that starts at a half.

    A call's window counts the frames that this module is given. Where a group would reach past the
    window's edge, each frame takes the group that has just ended instead, so none sees its future.
    A stream steps by whole groups, which adds no latency if ``factor`` divides the window's chunk.

    Args:
        block: Any module that keeps the lengths and the width, such as a whole encoder. A window
            of its own counts its own frames.
        factor: Frames per group.
        dim: Features per frame, if the block does not say.

    >>> block = harken.ConformerEncoder(dim=8, num_layers=1, num_heads=2)
    >>> Downsampled(block, factor=2)(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def __init__(self, block: nn.Module, *, factor: int = 2, dim: int | None = None) -> None:
        super().__init__()
        self.block = self.arguments["block"] = check_part("block", block)
        if resizes(block):
            raise TypeError(f"block must keep the lengths, which {type(block).__name__} may change")
        dim = input_dim(block) if dim is None else dim
        if dim is None:
            raise TypeError(
                f"{type(block).__name__} has no input_dim to say how wide it is. Pass dim="
            )
        check_counts(factor=factor, dim=dim)
        self.input_dim = self.dim = dim
        self._period = factor
        self.frame_logits = nn.Parameter(torch.zeros(factor))
        self.share = nn.Parameter(torch.full((dim,), 0.5))
        if (window := causal_window(block)) is not None:
            if len(windows := set(own_windows(block))) > 1:
                raise ValueError(f"block must have one window for all of its parts, got {windows}")
            left = None if window.left is None else window.left * factor
            self.window = Window(left, 0, 1 if window.chunk == 1 else window.chunk * factor)

    def compute(self, x: Packed, context: Context) -> Packed:
        context.require_no_masks("Downsampled")
        if context.state is not None and not context.state.whole_chunks:
            raise Unsupported("Downsampled needs the whole prefix at each step")
        groups = self._average(x, context)
        window = context.visibility.window
        inner = context.replace(
            visibility=Visibility(window and self._in_groups(window)),
            default_window=self._in_groups(context.default_window),
        )
        y = apply(self.block, groups, inner).values
        rows = groups.layout.offsets[x.layout.items] + x.layout.positions // self._period
        if y.shape[1:] != x.values.shape[1:]:
            raise ValueError(f"block must keep the width of {self.dim}, but gives {y.shape[1]}")
        change = y.index_select(0, rows) - x.values
        return x.with_values(torch.addcmul(x.values, change, self.share.to(change.dtype)))

    def _average(self, x: Packed, context: Context) -> Packed:
        """A group that reaches past its item's end repeats the frame there."""
        factor = self._period
        delay = 0 if self._fits(context.window) else factor - 1
        frames = context.with_history(self, x, factor) if delay else x
        old, new = frames.layout, self._of_groups(frames.layout)
        times = (new.positions * factor - delay)[:, None] + torch.arange(factor, device=old.device)
        times = torch.minimum(times.clamp(min=0), old.lengths[new.items, None] - 1)
        members = frames.values[old.offsets[new.items, None] + times]
        weights = self.frame_logits.softmax(0).to(members.dtype)
        groups = Packed((members * weights[:, None]).sum(1), new)
        if frames is x:
            return groups
        return context.without_history(groups, self._of_groups(x.layout))

    def _of_groups(self, layout: Layout) -> Layout:
        factor = self._period
        return layout.cached(
            ("downsampled", factor), lambda: layout.resized(lambda n: (n + factor - 1) // factor)
        )

    def _fits(self, window: Window) -> bool:
        """Whether each frame may see all of its group."""
        return window.right is None or window.chunk % self._period == 0

    def _in_groups(self, window: Window) -> Window:
        left, right = (
            None if n is None else n // self._period for n in (window.left, window.right)
        )
        chunk, rest = divmod(window.chunk, self._period)
        return Window(left, right, 1 if rest else chunk)
