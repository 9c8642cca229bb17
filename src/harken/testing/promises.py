"""The checks. Each returns if its promise holds, and raises if not or if it does not apply."""

import contextlib
import copy
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from harken.blocks.stack import StackBase
from harken.core.packed import Packed
from harken.core.storage import hidden_bytes
from harken.core.torch_internals import BatchNormBase
from harken.layers.attention import MultiHeadAttention
from harken.testing.causality import streamed_equals_offline, windows_hide_the_future
from harken.testing.derivatives import gradients, gradients_of, second_derivatives
from harken.testing.subject import LENGTHS, Subject, expect

# Past the tables of 2,500 or 5,000 positions that are common.
_LONG = 5100
_THREADS = 8


def alone_equals_batched(subject: Subject) -> None:
    module, items = subject.module(), subject.items(LENGTHS)
    with torch.no_grad():
        alone = [subject.run(module, subject.batch([item]))[0] for item in items]
        expect(subject.run(module, subject.batch(items)), alone, "batched and alone")
    expect(subject.run(module, subject.batch(items)), alone, "with and without no_grad")

    # In training too, with BatchNorm and dropout at rest, unless something else is random.
    for part in module.train().modules():
        part.training = not isinstance(part, nn.Dropout | BatchNormBase)
        if isinstance(part, MultiHeadAttention | StackBase):
            part.training = False
    state = torch.get_rng_state()
    batched = subject.run(module, subject.batch(items))
    if torch.equal(state, torch.get_rng_state()) and subject.device.type == "cpu":
        alone = [subject.run(module, subject.batch([item]))[0] for item in items]
        expect(batched, alone, "in training, batched and alone")


def poisoned_padding(subject: Subject) -> None:
    items = subject.items(LENGTHS)

    def results(training: bool, fill: float) -> list[Tensor]:
        module = subject.module().train(training)
        torch.manual_seed(0)
        outputs = subject.run(module, subject.batch(items, fill, extra=3))
        grads = gradients_of(subject, module, items, fill, extra=3)
        return [*outputs, *grads.values(), *module.state_dict().values()]

    for training in (False, True):
        clean = results(training, 0.0)
        for fill in (float("nan"), 1e9):
            expect(results(training, fill), clean, f"results with {fill} and 0 in the padding")


def empty_items(subject: Subject) -> None:
    module, items = subject.module(), subject.items((5, 0, 3))
    outputs = subject.run(module, subject.batch(items))
    others = subject.run(module, subject.batch(items[::2]))
    expect(outputs[::2], others, "with and without an empty item")
    no_items = {name: x[:0] for name, x in subject.batch(items).items()}
    for training in (False, True):
        module.train(training)
        for batch in (items, items[1:2]):
            results = subject.run(module, subject.batch(batch))
            results += gradients_of(subject, module, batch).values()
            if not all(x.isfinite().all() for x in results):
                raise AssertionError("an empty item gives outputs or gradients that are not finite")
        if subject.run(module, no_items):
            raise AssertionError("an empty batch gives items")


def long_items(subject: Subject) -> None:
    module, items = subject.module(), subject.items((20, _LONG))
    # Only x is long, or attention to a memory would take minutes.
    items = [items[0] | {"x": items[1]["x"]}]
    with torch.no_grad():
        if not subject.run(module, subject.batch(items))[0].isfinite().all():
            raise AssertionError(f"the output of {_LONG} frames is not finite")


def dtypes(subject: Subject) -> None:
    items = subject.items((9, 4))
    expected = subject.run(subject.module(), subject.batch(items))
    for dtype, tolerance in ((torch.float64, 1e-4), (torch.float16, 0.03), (torch.bfloat16, 0.2)):
        cast = [subject.cast(item, dtype) for item in items]
        outputs = subject.run(subject.module(dtype), subject.batch(cast))
        if outputs[0].dtype != dtype:
            raise AssertionError(f"a {dtype} module gives {outputs[0].dtype}")
        expect(outputs, expected, f"{dtype} and float32", tolerance)
    with torch.autocast(subject.device.type, torch.bfloat16):
        outputs = subject.run(subject.module(), subject.batch(items))
    expect(outputs, expected, "autocast and float32", 0.2)


def inputs_untouched(subject: Subject) -> None:
    # Without padding, the packed frames are a view of the caller's tensor.
    for lengths, extra in (((6, 6), 0), ((6, 3), 2)):
        for training in (False, True):
            call = subject.batch(subject.items(lengths), fill=7.0, extra=extra)
            original = copy.deepcopy(call)
            with torch.no_grad():
                subject.run(subject.module().train(training), call)
            for name, x in call.items():
                if not torch.equal(x, original[name]):
                    raise AssertionError(f"the call changed {name} in place")


def results_own_their_storage(subject: Subject) -> None:
    module = subject.module()
    # Without padding a result is not copied, and these lengths are no round numbers of rows.
    for lengths in ((301,), (37, 37), (45, 7)):
        for grad in (False, True):
            call = subject.batch(subject.items(lengths))
            with torch.set_grad_enabled(grad):
                outputs = [module(**call)]
                if subject.is_harken:
                    outputs.append(module(**subject.packed(call)))
            for y in outputs:
                for part in y if isinstance(y, tuple) else (y,):
                    if hidden := hidden_bytes(part.values if isinstance(part, Packed) else part):
                        raise AssertionError(
                            f"a result's storage holds {hidden} bytes more than it shows, which "
                            "saving it would write too. Clone it"
                        )


def threads(subject: Subject) -> None:
    module = subject.module()
    calls = [subject.batch(subject.items((9 + 7 * n, 3 + n))) for n in range(_THREADS)]

    @torch.no_grad()
    def run(call: dict[str, Any]) -> list[Tensor]:
        return subject.run(module, call)

    serial = list(map(run, calls))
    # Threads are held together before each part, so that their calls overlap for certain.
    together = threading.Barrier(_THREADS, timeout=1)

    def wait(*_: object) -> None:
        with contextlib.suppress(threading.BrokenBarrierError):
            if threading.current_thread().name.startswith("check"):
                together.wait()

    def run_together(call: dict[str, Any]) -> list[Tensor]:
        try:
            return run(call)
        finally:
            together.abort()

    with ThreadPoolExecutor(_THREADS, "check") as pool:
        for actual, expected in zip(pool.map(run, calls * 2), serial * 2, strict=True):
            expect(actual, expected, "calls in threads and one by one")
        for part in module.modules():
            part.register_forward_pre_hook(wait)
        for actual, expected in zip(pool.map(run_together, calls), serial, strict=True):
            expect(actual, expected, "calls in threads and one by one")


def export(subject: Subject) -> None:
    module, example = subject.module(), subject.batch(subject.items((43, 30, 35, 41, 9, 27, 40)))
    dynamic = torch.export.Dim.DYNAMIC
    shapes = {name: dict.fromkeys(range(min(x.dim(), 2)), dynamic) for name, x in example.items()}
    exported = torch.export.export(module, (), example, dynamic_shapes=shapes).module()
    for lengths in ((70, 0, 33, 1, 52), (37,), (2, 1)):
        call = subject.batch(subject.items(lengths))
        expect(subject.run(exported, call), subject.run(module, call), "exported and eager")


CHECKS: dict[str, Callable[[Subject], None]] = {
    check.__name__: check
    for check in (
        alone_equals_batched,
        gradients,
        second_derivatives,
        poisoned_padding,
        empty_items,
        long_items,
        windows_hide_the_future,
        streamed_equals_offline,
        dtypes,
        inputs_untouched,
        results_own_their_storage,
        threads,
        export,
    )
}
