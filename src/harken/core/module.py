"""The base classes, which adapt padded input once so that layers see only packed frames."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypedDict, Unpack, overload

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from harken.core.checks import Lengths, check_instance, describe
from harken.core.context import Context
from harken.core.errors import Unsupported
from harken.core.packed import Packed, as_packed
from harken.core.storage import compact
from harken.core.torch_internals import child_slots
from harken.core.window import CAUSAL, Window


class Options(TypedDict, total=False):
    """The keywords of every call."""

    window: Window | None
    mask: Tensor | None
    bias: Tensor | None
    context: Context | None


class Configured(nn.Module):
    """A module that keeps, as ``arguments``, the keywords that its constructor was given."""

    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        module.__dict__["arguments"] = kwargs
        return module

    def __getstate__(self) -> dict[str, Any]:
        # A factory has done its work by now, and a lambda would make the module unpicklable.
        arguments = {
            name: ... if "<" in getattr(value, "__qualname__", "") else value
            for name, value in self.arguments.items()
        }
        return super().__getstate__() | {"arguments": arguments}

    def extra_repr(self) -> str:
        shown = int | float | str | Window | None
        return ", ".join(f"{k}={v!r}" for k, v in self.arguments.items() if isinstance(v, shown))


class Layer(Configured):
    """A layer on plain tensors that keeps their shape, as a norm or dropout does."""


class Module(Configured):
    """What all modules that take a batch of sequences share.

    Attributes:
        input_dim: The features per input frame, if calls should check them.
        window: The window of a call that neither gives nor inherits one.
        obeys_left_edge: True for attention, False for a recurrence, which remembers everything,
            and None for a module that reaches a fixed distance or leaves it to its parts.
    """

    input_dim: int | None = None
    window: Window | None = None
    obeys_left_edge: ClassVar[bool | None] = None
    # The part whose causal window holds for the other parts too, lest they show it the future.
    _window_source: ClassVar[str | None] = None
    # How many frames it turns into one for its parts.
    _period = 1
    # False in what harken 0.1 saved or pickled, which keeps its numbers.
    _shares_window = False

    def __init__(self) -> None:
        super().__init__()
        self._shares_window = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls) and hasattr(super(cls, cls), "compute"):
            raise TypeError(f"{cls.__name__} must define compute, which forward calls, not forward")

    def example_input(self, length: int) -> Tensor | None:
        """An item that it could take, or None if it does not say what it takes."""
        return None if self.input_dim is None else torch.zeros(length, self.input_dim)

    def _enter(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None,
        window: Window | None,
        mask: Tensor | None,
        bias: Tensor | None,
        context: Context | None,
    ) -> tuple[Packed, Context]:
        if context is None:
            context = Context()
            self._check_frames("x", x, self.input_dim)
        else:
            check_instance("context", context, Context, "the one that compute was given")
        return as_packed(x, lengths), self._own_context(context, window, mask, bias)

    def _own_context(
        self,
        context: Context,
        window: Window | None = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Context:
        """The caller's context, with a call's options and this module's window."""
        if window is None and context.visibility.window is None:
            window = self.window
        if window is not None or mask is not None or bias is not None:
            context = context.replace(visibility=context.visibility.updated(window, mask, bias))
        if window and window.left is not None and self._shares_window and self._ignores_left_edge():
            raise Unsupported(
                f"a recurrent layer remembers all of its past, so the left edge of {window} would "
                "have no effect. Pass a window without one, such as Window.causal()"
            )
        if context.visibility.window is None and self._shares_window:
            shared = self._inner_window()
            context = context if shared is None else context.replace(default_window=shared)
        return context

    def _inner_window(self) -> Window | None:
        if self._window_source is None:
            return None
        return causal_window(child_slots(self).get(self._window_source))

    def _ignores_left_edge(self) -> bool:
        """Whether it has a recurrent layer, and no attention for a left edge to bound."""
        obeying = (getattr(part, "obeys_left_edge", None) for part in self.modules())
        answers = (answer for answer in obeying if answer is not None)
        return next(answers, True) is False and not any(answers)

    def _leave(self, y: Packed, frames: Packed, x: Tensor | Packed) -> Tensor | Packed:
        if not isinstance(y, Packed):
            raise TypeError(
                f"{type(self).__name__}.compute must return Packed, got {describe(y)}. "
                "Use x.map(...) or x.with_values(...)"
            )
        same = y.layout is frames.layout or is_compiling() or y.layout.sizes == frames.layout.sizes
        if not same:
            raise TypeError(f"{type(self).__name__} changes lengths: make it a ResizingModule")
        y = _compacted(y)
        return y if isinstance(x, Packed) else y.padded(x.shape[1])

    def _check_frames(self, name: str, x: object, dim: int | None) -> None:
        packed = isinstance(x, Packed)
        values = x.values if isinstance(x, Packed) else x
        if dim is None or not isinstance(values, Tensor):
            return
        if values.dim() != (2 if packed else 3) or values.shape[-1] != dim:
            form = f"Packed frames of {dim} features" if packed else f"[batch, time, {dim}]"
            advice = f" For one item pass {name}[None]" if values.shape[1:] == (dim,) else ""
            raise ValueError(f"{name} must be {form}, got shape {list(values.shape)}.{advice}")
        if not values.is_floating_point():
            raise TypeError(
                f"{name} must hold floating-point features, got {describe(values)}. "
                f"Embed tokens first, or pass {name}.float()"
            )
        if not is_compiling():
            self._check_like_weights(name, values)

    def _check_like_weights(self, name: str, values: Tensor) -> None:
        weight = None
        for weight in self.parameters():
            # Sharded and offloaded weights take their type and device only when they are used.
            if type(weight) is not nn.Parameter or weight.is_meta:
                return
            if weight.device == values.device and (
                weight.dtype == values.dtype or torch.is_autocast_enabled(values.device.type)
            ):
                return
        if weight is not None:
            raise TypeError(
                f"{name} is {values.dtype} on {values.device}, but the weights are {weight.dtype} "
                f"on {weight.device}. Convert one of them with .to()"
            )


class SequenceModule(Module):
    """A module from frames to as many frames. Subclasses write `compute` only.

    >>> class Residual(SequenceModule):
    ...     def __init__(self, *, dim):
    ...         super().__init__()
    ...         self.attention = harken.MultiHeadAttention(dim=dim, num_heads=2)
    ...
    ...     def compute(self, x, context):
    ...         return x + self.attention(x, context=context)
    >>> Residual(dim=8)(torch.randn(2, 5, 8), [5, 3]).shape
    torch.Size([2, 5, 8])
    """

    def compute(self, x: Packed, context: Context) -> Packed:
        """Do the work on real frames. Call children as modules, and hand them the context."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(x, context)")

    def forward(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None = None,
        *,
        window: Window | None = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        context: Context | None = None,
    ) -> Tensor | Packed:
        """Run on a batch, and return the kind of batch that was given.

        Args:
            x: ``[batch, time, ...]``, or `Packed`.
            lengths: The frames of each item of a padded ``x``; by default all.
            window: What each frame may see, in place of the module's own window.
            mask: Booleans, True where attention sees a key: ``[queries, keys]``,
                ``[batch, queries, keys]`` or ``[batch, heads, queries, keys]``.
            bias: Numbers to add to attention's scores, in the same shapes.
            context: The caller's context, when one module calls another.
        """
        frames, context = self._enter(x, lengths, window, mask, bias, context)
        if mask is not None or bias is not None:
            context.visibility.check_shapes(frames.layout, frames.layout)
        return self._leave(self.compute(frames, context), frames, x)

    if TYPE_CHECKING:

        @overload
        def __call__(self, x: Packed, **options: Unpack[Options]) -> Packed: ...
        @overload
        def __call__(
            self, x: Tensor, lengths: Lengths | None = None, **options: Unpack[Options]
        ) -> Tensor: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class ResizingModule(Module):
    """A module that can change lengths: padded input gives ``(y, lengths)``.

    Attributes:
        stride: Input frames per output frame, not counting what its children do.
    """

    stride: int = 1

    def compute(self, x: Packed, context: Context) -> Packed:
        """Do the work on real frames. `Layout.resized` gives the layout of the result."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(x, context)")

    def forward(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None = None,
        *,
        window: Window | None = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        context: Context | None = None,
    ) -> tuple[Tensor, Tensor] | Packed:
        """As `SequenceModule.forward`. Windows and masks count the frames of the output."""
        y = _compacted(self.compute(*self._enter(x, lengths, window, mask, bias, context)))
        return y if isinstance(x, Packed) else (y.padded(y.layout.padded_length), y.lengths)

    if TYPE_CHECKING:

        @overload
        def __call__(self, x: Packed, **options: Unpack[Options]) -> Packed: ...
        @overload
        def __call__(
            self, x: Tensor, lengths: Lengths | None = None, **options: Unpack[Options]
        ) -> tuple[Tensor, Tensor]: ...
        def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class ItemModule(Module):
    """A module from each item's frames to one result, ``[batch, ...]``."""

    def compute(self, x: Packed, context: Context) -> Tensor:
        """Do the work on real frames."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(x, context)")

    def forward(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None = None,
        *,
        window: Window | None = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        context: Context | None = None,
    ) -> Tensor:
        """As `SequenceModule.forward`."""
        return compact(self.compute(*self._enter(x, lengths, window, mask, bias, context)))


def own_windows(module: nn.Module | None) -> Iterator[Window | None]:
    """The outermost windows that a module's parts were built with. None is attention without."""
    if isinstance(module, Module) and (module.window is not None or module.obeys_left_edge):
        yield module.window
    elif module is not None:
        for child in child_slots(module).values():
            yield from own_windows(child)


def causal_window(module: nn.Module | None) -> Window | None:
    """A window that is as strict as all of a module's own, if these hide the future."""
    found = None
    for window in own_windows(module):
        if window is None or window.right != 0:
            return None
        found = window if found is None or found == window else CAUSAL
    return found


def _compacted(y: Packed) -> Packed:
    values = compact(y.values)
    return y if values is y.values else Packed(values, y.layout)
