"""The checks that a frame depends on its past alone, offline and in a stream."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from harken.core.context import Context
from harken.core.errors import Unsupported
from harken.core.module import causal_window, own_windows
from harken.core.packed import pack
from harken.core.parts import total_stride
from harken.core.window import Window
from harken.runtime.streaming import stream
from harken.testing.subject import Item, Subject, expect

_CUTS_PER_BATCH = 16


def windows_hide_the_future(subject: Subject) -> None:
    if not subject.is_harken:
        raise Unsupported("only harken's base classes take a window")
    module = subject.module()
    stride = total_stride(module)
    length = max(192 // stride, 24) * stride
    item, beside = subject.items((length, 50))
    y, lengths = subject.output(module, subject.batch([item]))
    if lengths is None:
        raise Unsupported("the output is not one sequence per item")
    frames, different = y.shape[1], subject.different(item["x"])
    factor = round(length / frames)
    if stride > 1:  # Without a window it may give one more frame at the end.
        factor, frames = stride, min(frames, length // stride)

    def check(window: Window | None, chunk: int) -> None:
        """Change everything from each frame on, for a batch of such frames at a time."""
        cuts = range(chunk, frames, chunk)

        def outputs(items: list[Item]) -> list[Tensor]:
            # Batches of one shape round alike.
            filled = items + [item] * (_CUTS_PER_BATCH - len(items))
            return subject.run(module, subject.batch([*filled, beside]), window=window)

        before = outputs([])
        for first in range(0, len(cuts), _CUTS_PER_BATCH):
            batch = cuts[first : first + _CUTS_PER_BATCH]
            changed = (torch.cat([item["x"][: n * factor], different[n * factor :]]) for n in batch)
            after = outputs([item | {"x": x} for x in changed])
            for cut, a, b in zip(batch, after, before, strict=False):
                what = f"under {window or 'its own window'}, when frame {cut} changes, earlier ones"
                expect([a[:cut]], [b[:cut]], what, 1e-6)

    with torch.no_grad():
        for window in (Window.causal(), _for_module(module, Window.chunked(4, left_chunks=1))):
            check(window, window.chunk)
        if causal_window(module) is not None:
            check(None, math.lcm(*(window.chunk for window in own_windows(module) if window)))


def streamed_equals_offline(subject: Subject) -> None:
    module, items = subject.module(), subject.items((150, 9, 101))
    if not subject.is_harken or len(items[0]) > 1:
        raise Unsupported("only harken's modules with one input stream")
    for bounded in (Window.causal(5), Window.chunked(4, left_chunks=1)):
        window = _for_module(module, bounded)
        live, states, outputs = stream(module, window=window), None, []
        for step in range(6):
            # Each item is cut in other places, and some pieces are empty.
            cuts = [
                [0, 3, 3, 40, 41, 99, None],
                [0, 0, 1, 2, 7, 9, None],
                [0, 32, 64, 64, 70, 96, None],
            ]
            pieces = [item["x"][a[step] : a[step + 1]] for item, a in zip(items, cuts, strict=True)]
            y, states = live.step(pack(pieces), states, final=step == 5)
            outputs.append(y.unbind())
        streamed = [torch.cat(parts) for parts in zip(*outputs, strict=True)]
        offline = subject.run(module, subject.batch(items), window=window)
        expect(streamed, offline, f"under {window}, streamed and offline")


def _for_module(module: Any, window: Window) -> Window:
    """The window, without its left edge if the module refuses that."""
    try:
        module._own_context(Context(), window)
    except Unsupported:
        return dataclasses.replace(window, left=None)
    return window
