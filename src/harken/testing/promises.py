"""The checks. Each returns if its promise holds, and raises if not or if it does not apply."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harken.blocks.stack import StackBase
from harken.core.errors import Unsupported
from harken.core.packed import pack
from harken.core.torch_internals import BatchNormBase
from harken.core.window import Window
from harken.layers.attention import MultiHeadAttention
from harken.runtime.streaming import stream
from harken.testing.subject import Item, Subject

# Past the tables of 2,500 or 5,000 positions that are common.
_LONG = 5100
# Unsorted; one frame; short items that share a tile; and one long enough for its own.
_LENGTHS = (20, 1, 100, 7, 19)


def alone_equals_batched(subject: Subject) -> None:
    module, items = subject.module(), subject.items(_LENGTHS)
    with torch.no_grad():
        alone = [subject.run(module, subject.batch([item]))[0] for item in items]
        _expect(subject.run(module, subject.batch(items)), alone, "batched and alone")
    _expect(subject.run(module, subject.batch(items)), alone, "with and without no_grad")

    # In training too, with BatchNorm and dropout at rest, unless something else is random.
    for part in module.train().modules():
        part.training = not isinstance(part, nn.Dropout | BatchNormBase)
        if isinstance(part, MultiHeadAttention | StackBase):
            part.training = False
    state = torch.get_rng_state()
    batched = subject.run(module, subject.batch(items))
    if torch.equal(state, torch.get_rng_state()) and subject.device.type == "cpu":
        alone = [subject.run(module, subject.batch([item]))[0] for item in items]
        _expect(batched, alone, "in training, batched and alone")


def gradients(subject: Subject) -> None:
    # In float64, where rounding does not push a ReLU's input across zero.
    module, items = subject.module(torch.float64), subject.items(_LENGTHS, torch.float64)
    with torch.inference_mode():  # Whatever this caches must still serve in training.
        subject.run(module, subject.batch(items))
    batched = _gradients(subject, module, items)
    if not batched:
        raise Unsupported("nothing in the module or its inputs takes a gradient")
    alone = [_gradients(subject, module, [item]) for item in items]
    for name, actual in batched.items():
        parts = [result[name] for result in alone]
        expected = torch.cat(parts) if name in items[0] else torch.stack(parts).sum(0)
        _expect([actual], [expected], f"gradients of {name}, batched and alone,", 1e-6)


def poisoned_padding(subject: Subject) -> None:
    items = subject.items(_LENGTHS)

    def results(training: bool, fill: float) -> list[Tensor]:
        module = subject.module().train(training)
        torch.manual_seed(0)
        outputs = subject.run(module, subject.batch(items, fill, extra=3))
        grads = _gradients(subject, module, items, fill, extra=3)
        return [*outputs, *grads.values(), *module.state_dict().values()]

    for training in (False, True):
        clean = results(training, 0.0)
        for fill in (float("nan"), 1e9):
            _expect(results(training, fill), clean, f"results with {fill} and 0 in the padding")


def empty_items(subject: Subject) -> None:
    module, items = subject.module(), subject.items((5, 0, 3))
    outputs = subject.run(module, subject.batch(items))
    others = subject.run(module, subject.batch(items[::2]))
    _expect(outputs[::2], others, "with and without an empty item")
    no_items = {name: x[:0] for name, x in subject.batch(items).items()}
    for training in (False, True):
        module.train(training)
        for batch in (items, items[1:2]):
            results = subject.run(module, subject.batch(batch))
            results += _gradients(subject, module, batch).values()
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


def windows_hide_the_future(subject: Subject) -> None:
    if not subject.is_harken:
        raise Unsupported("only harken's base classes take a window")
    module, (item, other, beside) = subject.module(), subject.items((192, 192, 50))
    y, lengths = subject.output(module, subject.batch([item]))
    if lengths is None:
        raise Unsupported("the output is not one sequence per item")
    factor = round(192 / y.shape[1])
    for window, cut in ((Window.causal(), 10), (Window.chunked(4, left_chunks=1), 8)):
        changed = item | {"x": torch.cat([item["x"][: cut * factor], other["x"][cut * factor :]])}
        before, after = (
            subject.run(module, subject.batch([first, beside]), window=window)[0][:cut]
            for first in (item, changed)
        )
        _expect([after], [before], f"under {window}, outputs before a changed frame", 1e-6)


def streamed_equals_offline(subject: Subject) -> None:
    module, items = subject.module(), subject.items((150, 9, 101))
    if not subject.is_harken or len(items[0]) > 1:
        raise Unsupported("only harken's modules with one input stream")
    for window in (Window.causal(5), Window.chunked(4, left_chunks=1)):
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
        _expect(streamed, offline, f"under {window}, streamed and offline")


def dtypes(subject: Subject) -> None:
    items = subject.items((9, 4))
    expected = subject.run(subject.module(), subject.batch(items))
    for dtype, tolerance in ((torch.float64, 1e-4), (torch.float16, 0.03), (torch.bfloat16, 0.2)):
        cast = [
            {name: x.to(dtype) if x.is_floating_point() else x for name, x in item.items()}
            for item in items
        ]
        outputs = subject.run(subject.module(dtype), subject.batch(cast))
        if outputs[0].dtype != dtype:
            raise AssertionError(f"a {dtype} module gives {outputs[0].dtype}")
        _expect(outputs, expected, f"{dtype} and float32", tolerance)
    with torch.autocast(subject.device.type, torch.bfloat16):
        outputs = subject.run(subject.module(), subject.batch(items))
    _expect(outputs, expected, "autocast and float32", 0.2)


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


def export(subject: Subject) -> None:
    module, example = subject.module(), subject.batch(subject.items((43, 30, 35, 41, 9, 27, 40)))
    dynamic = torch.export.Dim.DYNAMIC
    shapes = {name: dict.fromkeys(range(min(x.dim(), 2)), dynamic) for name, x in example.items()}
    exported = torch.export.export(module, (), example, dynamic_shapes=shapes).module()
    for lengths in ((70, 0, 33, 1, 52), (37,), (2, 1)):
        call = subject.batch(subject.items(lengths))
        _expect(subject.run(exported, call), subject.run(module, call), "exported and eager")


CHECKS: dict[str, Callable[[Subject], None]] = {
    check.__name__: check
    for check in (
        alone_equals_batched,
        gradients,
        poisoned_padding,
        empty_items,
        long_items,
        windows_hide_the_future,
        streamed_equals_offline,
        dtypes,
        inputs_untouched,
        export,
    )
}


def _gradients(
    subject: Subject, module: nn.Module, items: Sequence[Item], fill: float = 0.0, extra: int = 0
) -> dict[str, Tensor]:
    """Of a loss that sums over items: each weight's gradient, and each input's on real frames."""
    call = subject.batch(items, fill, extra)
    sources: dict[str, Any] = {k: call[k] for k in items[0] if call[k].is_floating_point()}
    for x in sources.values():
        x.requires_grad_()
    sources |= {f"weight {k}": p for k, p in module.named_parameters() if p.requires_grad}
    # Not a plain sum, whose gradient through a final norm is zero.
    loss = torch.stack([y.sin().sum() for y in subject.run(module, call)]).sum()
    if not loss.requires_grad:
        grads = tuple(map(torch.zeros_like, sources.values()))
    else:
        grads = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
    return {
        name: torch.cat([row[: len(item[name])] for row, item in zip(grad, items, strict=True)])
        if name in items[0]
        else grad
        for name, grad in zip(sources, grads, strict=True)
    }


def _expect(
    actual: Sequence[Tensor], expected: Sequence[Tensor], what: str, tolerance: float = 2e-5
) -> None:
    for a, b in zip(actual, expected, strict=True):
        if a.shape != b.shape:
            raise AssertionError(f"{what} have shapes {list(a.shape)} and {list(b.shape)}")
        if a.numel():
            a, b = a.detach().double(), b.detach().double()
            difference = float((a - b).abs().max())
            if not difference <= tolerance * max(float(b.abs().max()), 1):
                raise AssertionError(f"{what} differ by {difference:.2g}")
