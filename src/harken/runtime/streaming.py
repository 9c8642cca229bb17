"""Run a module on frames as they arrive, with the results that it gives offline."""

import math
import traceback
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.checks import check_instance, describe
from harken.core.context import Context, check_window
from harken.core.cross import CrossModule
from harken.core.errors import Unsupported
from harken.core.history import History, State
from harken.core.layout import Layout
from harken.core.module import Module, ResizingModule, SequenceModule, own_windows
from harken.core.packed import Packed, as_packed, pack
from harken.core.parts import total_stride
from harken.core.recorder import original
from harken.core.storage import compact
from harken.core.window import Window
from harken.runtime.modes import eval_view
from harken.runtime.signatures import is_signed, signatures


def stream(module: nn.Module, *, window: Window | None = None) -> "Stream":
    """Stream a module under its own windows, or under ``window``. What cannot stream is refused.

    It runs in eval mode, without gradients. After changing the weights, make a new stream.

    >>> encoder = harken.ConformerEncoder(dim=8, num_layers=2, num_heads=2)
    >>> live = stream(encoder, window=harken.Window.chunked(4, left_chunks=2))
    >>> live.push(torch.randn(1, 11, 8)).shape, live.flush().shape
    (torch.Size([1, 8, 8]), torch.Size([1, 3, 8]))
    """
    return Stream(module, window)


class Stream:
    """What `stream` returns. `push` and `flush` keep one batch's state; `step` keeps none.

    Attributes:
        chunk: Input frames are held back until there is a multiple of this many.
        latency: The most input frames that a frame waits for, ``chunk - 1``.
    """

    def __init__(self, module: nn.Module, window: Window | None) -> None:
        check_instance("module", module, Module, "an encoder or a harken.CTCModel")
        self.module: Any = module
        self.window = check_window(window)
        self.names = {part: name for name, part in module.named_modules()}
        windows = [window] if window else list(_windows(module))
        self.chunk = total_stride(module) * math.lcm(*(w.chunk for w in windows))
        self.latency = self.chunk - 1
        self._states: list[State | None] | None = None
        self._layouts: dict[Hashable, Layout] = {}
        self._signatures = signatures(module, windows)
        self._last: Any = None
        self._no_output: Tensor | None = None
        with torch.no_grad():
            view = self.evaluated()
            self._probe(view, view._own_context(Context(recordings=()), window))

    def evaluated(self) -> Any:
        """The module in eval mode, whichever mode it is in by now."""
        return eval_view(self.module) if any(part.training for part in self.names) else self.module

    @property
    def states(self) -> list[State | None] | None:
        """What `push` has left for the next one, or None before the first. It can be set."""
        return None if self._states is None else _apart(self._states)

    @states.setter
    def states(self, states: list[State | None] | None) -> None:
        self._states = states
        held = [state["pending"] for state in states or () if state and "pending" in state]
        self._last = held[0].new_empty(len(states or ()), 0, *held[0].shape[1:]) if held else None

    def push(self, x: Tensor | Packed) -> Any:
        """Take ``[batch, time, ...]`` or `Packed` frames, and return those that are now final."""
        return self._advance(x, final=False)

    def flush(self) -> Any:
        """Return the remaining frames and end the stream. The next `push` begins another."""
        if self._states is None or self._last is None:
            raise ValueError("there is no stream to end. Push first; no frames will do")
        y = self._advance(self._last, final=True)
        self._states = self._last = None
        return y

    def step(
        self,
        x: Packed,
        states: Sequence[State | None] | None = None,
        *,
        final: bool | Sequence[bool] = False,
    ) -> tuple[Packed, list[State | None]]:
        """Advance many streams, each by its own frames, and return their output and new states.

        Args:
            x: The new frames of each stream, which may be none.
            states: One for each. None begins a stream, so it also resets one. A state is a
                dictionary of tensors, which this never changes.
            final: Which streams end here. They give their last frames, and None as their state.
        """
        check_instance("x", x, Packed, "harken.pack(pieces)")
        self.module._check_frames("x", x, self.module.input_dim)
        y, new = self._step(x, states, final)
        return y, _apart(new)

    def _step(
        self, x: Packed, states: Sequence[State | None] | None, final: bool | Sequence[bool]
    ) -> tuple[Packed, list[State | None]]:
        ends = list(final) if isinstance(final, Iterable) else [final] * len(x)
        old = self._check_states([None] * len(x) if states is None else states, len(x), len(ends))
        new, ready = [], {}
        for item, (state, frames, end) in enumerate(zip(old, x.unbind(), ends, strict=True)):
            frames = torch.cat([state["pending"], frames]) if "pending" in state else frames
            size = len(frames) if end else len(frames) // self.chunk * self.chunk
            new.append(state | {"pending": frames[size:].detach().clone()})
            if size:
                ready[item] = frames[:size]
        outputs, sizes = self._no_output, [0] * len(x)
        if ready or outputs is None:
            history = History(self.names, [old[item] for item in ready] or [{}], self._layouts)
            with torch.no_grad():
                y = self.run(
                    self.evaluated(), pack(list(ready.values()) or [x.values[:0]]), history
                )
            outputs, self._no_output = y.values, y.values.new_empty(0, *y.values.shape[1:])
            for item, size, state in zip(ready, y.layout.sizes, history.states, strict=False):
                sizes[item] = size
                new[item] |= state
        y = Packed(outputs, Layout.from_sizes(sizes, outputs.device))
        return y, [None if end else state for state, end in zip(new, ends, strict=True)]

    def run(self, module: nn.Module, x: Packed, history: History) -> Packed:
        """The module's own call, on whole chunks."""
        context = Context(history=history, recordings=())
        return module(history.admit(x), window=self.window, context=context)

    def _advance(self, x: Tensor | Packed, final: bool) -> Any:
        self.module._check_frames("x", x, self.module.input_dim)
        frames = as_packed(x, None)
        y, states = self._step(frames, self._states, final)
        if isinstance(x, Tensor) and not y.layout.uniform:
            raise ValueError("these streams have come apart, so push Packed frames")
        none = frames.values.new_empty(len(frames), 0, *frames.values.shape[1:])
        self._states, self._last = states, none if isinstance(x, Tensor) else pack(none)
        return y.padded() if isinstance(x, Tensor) else y

    def _check_states(self, states: Sequence[State | None], items: int, ends: int) -> list[State]:
        if not isinstance(states, list | tuple) or {len(states), ends} != {items}:
            raise ValueError(
                f"states and final must hold one entry for each of the {items} items, got "
                f"{len(states)} and {ends}. To change the batch between pushes, use step"
            )
        for item, state in enumerate(states):
            if state is not None and not isinstance(state, dict):
                raise TypeError(f"states[{item}] must come from step, got {describe(state)}")
            if state is not None and not is_signed(state, self._signatures):
                raise ValueError(f"states[{item}] comes from another model or another window")
        return [
            state or {k: torch.tensor(v, device="cpu") for k, v in self._signatures.items()}
            for state in states
        ]

    def _probe(self, module: Any, context: Context) -> None:
        """Try two chunks on each outermost part that says what it takes."""
        if isinstance(module, Module):
            context = module._own_context(context)
            window = context.visibility.window
            alone = isinstance(module, CrossModule) and module.attends_to_itself
            if not (alone or isinstance(module, SequenceModule | ResizingModule)):
                reason = "it does not map frames to frames. Stream the encoder inside it"
                raise Unsupported(f"cannot stream {self._describe(module)}: {reason}")
            windows = [window] if window else _windows(module)
            size = total_stride(module) * math.lcm(*(w.chunk for w in windows))
            if (x := module.example_input(2 * size)) is not None:
                return self._try(module, x, context)
        for child in module.children():
            self._probe(child, context)
        return None

    def _try(self, module: Module, x: Tensor, context: Context) -> None:
        def run(frames: Tensor, state: State) -> tuple[Tensor, State]:
            history = History(self.names, [state], {})
            y = module(history.admit(pack([frames])), context=context.replace(history=history))
            return y.values.float(), history.states[0]

        like = next(filter(Tensor.is_floating_point, self.module.parameters()), torch.empty(0))
        if x.is_floating_point():
            x = torch.arange(x.numel()).square().sin().view_as(x).to(like.dtype)
        x = x.to(like.device)
        try:
            (whole, _), (_, state) = run(x, {}), run(x[: len(x) // 2], {})
            second, _ = run(x[len(x) // 2 :], state)
        except Unsupported as error:
            callers = [f.f_locals.get("self") for f, _ in traceback.walk_tb(error.__traceback__)]
            culprit = [
                c for c in callers if isinstance(c, nn.Module) and original(c) in self.names
            ][-1]
            raise Unsupported(f"cannot stream {self._describe(culprit)}: {error}") from None
        if len(whole) * total_stride(module) != len(x):
            raise Unsupported(
                f"cannot stream {self._describe(module)}: it changes lengths in a way that it does "
                "not declare. Set stride, the input frames per output frame, on the part that does"
            )
        # Loose, since int8 and half precision round differently when the frames are cut.
        if (whole[len(second) :] - second).norm() > 0.1 * second.norm() + 1e-3:
            raise Unsupported(
                f"cannot stream {self._describe(module)}: its output depends on where the input is "
                "cut. Read earlier frames from context.with_history, and times from layout.times"
            )

    def _describe(self, module: nn.Module) -> str:
        return " at ".join(filter(None, (type(module).__name__, self.names[original(module)])))


def _apart(states: Sequence[State | None]) -> list[State | None]:
    """Copy views, or saving one stream's state would save its neighbours' frames too."""
    return [state and {name: compact(x) for name, x in state.items()} for state in states]


def _windows(module: nn.Module) -> Iterator[Window]:
    return filter(None, own_windows(module))
