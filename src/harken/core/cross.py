"""The base class of modules that read a second sequence."""

from typing import TYPE_CHECKING, Any, ClassVar, overload

from torch import Tensor
from torch.compiler import is_compiling

from harken.core.checks import Lengths, describe
from harken.core.context import Context
from harken.core.module import Module
from harken.core.packed import Packed, as_packed
from harken.core.window import FULL, Window


class CrossModule(Module):
    """A module whose frames also read a second sequence, the memory.

    Attributes:
        memory_dim: The features per frame of the memory, if calls should check them.
        single_attention: Whether a call's window, mask and bias apply to the memory, if given.
        attends_to_itself: Whether a call may leave the memory out.
    """

    memory_dim: int | None = None
    single_attention: ClassVar[bool] = False
    attends_to_itself = False

    def compute(self, x: Packed, memory: Any, context: Context) -> Packed:
        """Do the work on real frames. ``memory`` is `Packed`, or None for self-attention."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(x, memory, context)")

    def forward(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None = None,
        *,
        memory: Tensor | Packed | None = None,
        memory_lengths: Lengths | None = None,
        memory_values: Tensor | Packed | None = None,
        window: Window | None = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        memory_mask: Tensor | None = None,
        memory_bias: Tensor | None = None,
        context: Context | None = None,
    ) -> Tensor | Packed:
        """As `SequenceModule.forward`, with a memory and its own lengths, mask and bias.

        ``memory_values``, with the memory's lengths, is a separate input for attention's values.
        """
        if memory is None:
            if not self.attends_to_itself:
                raise TypeError(f"{type(self).__name__} needs memory=, the sequence to attend to")
            if any(
                v is not None for v in (memory_lengths, memory_values, memory_mask, memory_bias)
            ):
                raise TypeError("the keywords that begin with memory_ need memory= too")
            frames, context = self._enter(x, lengths, window, mask, bias, context)
            keys, source = frames, None
        else:
            if context is None:
                self._check_frames("memory", memory, self.memory_dim)
            elif self.single_attention:
                context = context.replace(visibility=context.memory_visibility, default_window=FULL)
            frames, context = self._enter(x, lengths, window, mask, bias, context)
            source = as_packed(memory, memory_lengths, "memory", "memory_lengths")
            context = self._add_memory(frames, source, memory_mask, memory_bias, context)
            if memory_values is not None:
                context = context.replace(memory_values=_like(source, memory_values))
            keys = source if self.single_attention else frames
        if mask is not None or bias is not None:
            context.visibility.check_shapes(frames.layout, keys.layout)
        return self._leave(self.compute(frames, source, context), frames, x)

    def _add_memory(
        self, x: Packed, memory: Packed, mask: Tensor | None, bias: Tensor | None, context: Context
    ) -> Context:
        if memory.layout.batch_size != x.layout.batch_size:
            raise ValueError(
                f"memory must have one item for each of the {len(x)} in x, got {len(memory)}"
            )
        if mask is None and bias is None:
            return context
        name = "visibility" if self.single_attention else "memory_visibility"
        visibility = getattr(context, name).updated(None, mask, bias, "memory_")
        visibility.check_shapes(x.layout, memory.layout, "memory_")
        return context.replace(**{name: visibility})

    if TYPE_CHECKING:

        @overload
        def __call__(self, x: Packed, **options: Any) -> Packed: ...
        @overload
        def __call__(self, x: Tensor, lengths: Lengths | None = None, **options: Any) -> Tensor: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def _like(memory: Packed, values: Tensor | Packed) -> Packed:
    """Pack a separate input for the values as the memory is packed."""
    layout = memory.layout
    if isinstance(values, Packed):
        if is_compiling() or values.layout.sizes == layout.sizes:
            return Packed(values.values, layout)
    elif isinstance(values, Tensor) and values.shape[:-1] == (
        layout.batch_size,
        layout.padded_length,
    ):
        return Packed(layout.unpad(values), layout)
    raise ValueError(
        f"memory_values must have the items and frames of memory, got {describe(values)}"
    )
