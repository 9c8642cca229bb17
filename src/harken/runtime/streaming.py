"""Run a module on frames as they arrive, with the results that it gives offline."""

import math
import traceback
from collections.abc import Hashable, Iterable, Iterator, Sequence
from operator import is_
from typing import Any, overload

import torch
from torch import Tensor, nn

from harken.core.checks import check_instance, describe
from harken.core.context import Context, check_window
from harken.core.cross import CrossModule
from harken.core.errors import Unsupported
from harken.core.layout import Layout
from harken.core.module import Module, ResizingModule, SequenceModule, own_windows
from harken.core.packed import Packed, as_packed, pack
from harken.core.parts import frame_period, total_stride
from harken.core.recorder import original
from harken.core.window import Window
from harken.runtime.modes import eval_view
from harken.runtime.signatures import is_signed, signatures
from harken.runtime.stream_state import ItemState, StreamState


def stream(module: nn.Module, *, window: Window | None = None) -> Stream:
    """Stream a module under its own windows, or under ``window``. What cannot stream is refused.

    It runs in eval mode, without gradients. After changing the weights, make a new stream. Of a
    `Transducer` it streams the `acoustic_model`.

    >>> encoder = harken.ConformerEncoder(dim=8, num_layers=2, num_heads=2)
    >>> live = stream(encoder, window=harken.Window.chunked(4, left_chunks=2))
    >>> live.push(torch.randn(1, 11, 8)).shape, live.flush().shape
    (torch.Size([1, 8, 8]), torch.Size([1, 3, 8]))
    """
    return Stream(getattr(module, "acoustic_model", lambda: module)(), window)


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
        self.names = {original(part): name for name, part in module.named_modules()}
        self._parts = list(module.modules())
        windows = [window] if window else list(_windows(module))
        self.chunk = _step_size(module, windows)
        self.latency = self.chunk - 1
        self._has_tail = any(getattr(part, "has_tail", False) for part in self.names)
        self._states: list[ItemState | None] | None = None
        self._batch: StreamState | None = None
        self._latest: tuple[list[ItemState], StreamState | None] = [], None
        self._constants: dict[Hashable, Any] = {}
        self._signatures = signatures(module, windows)
        self._last: Any = None
        self._no_output: Tensor | None = None
        with torch.no_grad():
            view = self.evaluated()
            self._probe(view, view._own_context(Context(recordings=()), window))

    def evaluated(self) -> Any:
        """The module in eval mode, whichever mode it is in by now."""
        return eval_view(self.module) if any(part.training for part in self._parts) else self.module

    @property
    def states(self) -> list[ItemState | None] | None:
        """What `push` has left for the next one, or None before the first. It can be set."""
        return None if self._states is None else _with_entries(self._states, self._batch)

    @states.setter
    def states(self, states: list[ItemState | None] | None) -> None:
        self._states, self._batch = states, None
        held = [state["pending"] for state in states or () if state and "pending" in state]
        self._last = held[0].new_empty(len(states or ()), 0, *held[0].shape[1:]) if held else None

    @overload
    def push(self, x: Packed) -> Packed: ...
    @overload
    def push(self, x: Tensor) -> Tensor: ...
    def push(self, x: Tensor | Packed) -> Tensor | Packed:
        """Take ``[batch, time, ...]`` or `Packed` frames, and return those that are now final."""
        return self._advance(x, final=False)

    def flush(self) -> Tensor | Packed:
        """End the stream, and return its last frames as `push` did. A `push` begins another."""
        if self._states is None or self._last is None:
            raise ValueError("there is no stream to end. Push first; no frames will do")
        y = self._advance(self._last, final=True)
        self._states = self._last = None
        return y

    def step(
        self,
        x: Packed,
        states: Sequence[ItemState | None] | None = None,
        *,
        final: bool | Sequence[bool] = False,
    ) -> tuple[Packed, list[ItemState | None]]:
        """Advance many streams, each by its own frames, and return their output and new states.

        Args:
            x: The new frames of each stream, which may be none.
            states: One for each. None begins a stream, so it also resets one. A state is a
                dictionary of tensors, which this never changes.
            final: Which streams end here. They give their last frames, and None as their state.
        """
        check_instance("x", x, Packed, "harken.pack(pieces)")
        self.module._check_frames("x", x, self.module.input_dim)
        # Streams that come back as they left go on in their buffers.
        given, batch = self._latest
        y, new, batch = self._step(x, states, final, batch if _are_same(states, given) else None)
        new = _with_entries(new, batch)
        self._latest = ([dict(state or {}) for state in new], batch) if batch else ([], None)
        return y, new

    def _step(
        self,
        x: Packed,
        states: Sequence[ItemState | None] | None,
        final: bool | Sequence[bool],
        batch: StreamState | None,
    ) -> tuple[Packed, list[ItemState | None], StreamState | None]:
        """The layers' entries are in ``batch`` while all streams step together, else in states."""
        ends = list(final) if isinstance(final, Iterable) else [final] * len(x)
        old = self._check_states([None] * len(x) if states is None else states, len(x), len(ends))
        new: list[Any] = []
        ready = {}
        for item, (state, frames, end) in enumerate(zip(old, x.unbind(), ends, strict=True)):
            frames = torch.cat([state["pending"], frames]) if "pending" in state else frames
            size = len(frames) if end else len(frames) // self.chunk * self.chunk
            new.append(state | {"pending": frames[size:].detach().clone()})
            if size or (end and self._has_tail):
                ready[item] = frames[:size]
        if ready and len(ready) < len(x):
            new, batch = _with_entries(new, batch), None
        outputs, sizes = self._no_output, [0] * len(x)
        if ready or outputs is None:
            stepping = [new[item] for item in ready] or [{}]
            starts = [int(state.get("time", 0)) for state in stepping]
            after = (
                batch.next()
                if batch and ready
                else StreamState.of_items(self.names, stepping, self._constants)
            )
            after.ends = [item for item, key in enumerate(ready) if ends[key]]
            y = self.run(
                self.evaluated(), pack(list(ready.values()) or [x.values[:0]]), starts, after
            )
            outputs, self._no_output = y.values, y.values.new_empty(0, *y.values.shape[1:])
            for (item, frames), start, size in zip(
                ready.items(), starts, y.layout.sizes, strict=False
            ):
                sizes[item], new[item]["time"] = (
                    size,
                    torch.tensor(start + len(frames), device="cpu"),
                )
            if len(ready) == len(x):
                batch = after
            else:
                for item, entries in zip(ready, after.items(), strict=False):
                    new[item] |= entries
        if any(ends):
            new, batch = new if all(ends) else _with_entries(new, batch), None
        y = Packed(outputs, Layout.from_sizes(sizes, outputs.device))
        return y, [None if end else state for state, end in zip(new, ends, strict=True)], batch

    @torch.no_grad()
    def run(
        self, module: nn.Module, x: Packed, starts: Tensor | Sequence[int], state: StreamState
    ) -> Packed:
        """The module's own call, on whole chunks that begin at ``starts``."""
        frames = Packed(x.values, x.layout.starting_at(starts, state.constants))
        return module(frames, window=self.window, context=Context(state=state, recordings=()))

    def _advance(self, x: Tensor | Packed, final: bool) -> Any:
        self.module._check_frames("x", x, self.module.input_dim)
        frames = as_packed(x, None)
        y, states, batch = self._step(frames, self._states, final, self._batch)
        if isinstance(x, Tensor) and not y.layout.uniform:
            raise ValueError(
                "the items have received different numbers of frames, so the output cannot be one "
                "tensor. Push harken.pack(...)"
            )
        none = frames.values.new_empty(len(frames), 0, *frames.values.shape[1:])
        self._states, self._batch = states, batch
        self._last = none if isinstance(x, Tensor) else pack(none)
        return y.padded() if isinstance(x, Tensor) else y

    def _check_states(
        self, states: Sequence[ItemState | None], items: int, ends: int
    ) -> list[ItemState]:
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
            size = _step_size(module, windows)
            if (x := module.example_input(2 * size)) is not None:
                return self._try(module, x, context)
        for child in module.children():
            self._probe(child, context)
        return None

    def _try(self, module: Module, x: Tensor, context: Context) -> None:
        def run(frames: Tensor, start: int, state: StreamState) -> Tensor:
            step = Packed(frames, pack([frames]).layout.starting_at([start], state.constants))
            return module(step, context=context.replace(state=state)).values.float()

        like = next(filter(Tensor.is_floating_point, self.module.parameters()), torch.empty(0))
        if x.is_floating_point():
            x = torch.arange(x.numel()).square().sin().view_as(x).to(like.dtype)
        x = x.to(like.device)
        try:
            whole, half = run(x, 0, StreamState(self.names, {}, {})), len(x) // 2
            run(x[:half], 0, state := StreamState(self.names, {}, {}))
            second = run(x[half:], half, state.next())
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


def _with_entries(states: Sequence[ItemState | None], batch: StreamState | None) -> list[Any]:
    """States that are complete without their batch."""
    entries = (batch and batch.items()) or [{}] * len(states)
    return [state and state | own for state, own in zip(states, entries, strict=True)]


def _are_same(states: Any, given: list[ItemState]) -> bool:
    """Whether these are the very tensors that were given out, in the same order."""
    if not isinstance(states, list | tuple) or len(states) != len(given):
        return False
    return all(
        isinstance(a, dict)
        and a.keys() == b.keys()
        and all(map(is_, a.values(), b.values(), strict=True))
        for a, b in zip(states, given, strict=True)
    )


def _step_size(module: nn.Module, windows: Iterable[Window]) -> int:
    return total_stride(module) * math.lcm(frame_period(module), *(w.chunk for w in windows))


def _windows(module: nn.Module) -> Iterator[Window]:
    return filter(None, own_windows(module))
