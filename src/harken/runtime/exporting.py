"""Export to ONNX, and prove the result before it is kept."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.checks import check_instance
from harken.core.errors import Unsupported
from harken.core.extras import require
from harken.core.files import staging
from harken.core.module import ItemModule, ResizingModule, SequenceModule
from harken.core.packed import as_packed, pack
from harken.core.parts import example_input, total_stride
from harken.layers.frozen import DOES_NOT_EXPORT, FrozenLinear
from harken.runtime.modes import eval_view
from harken.runtime.stream_state import ItemState, TracedState
from harken.runtime.streaming import Stream

_TOLERANCE = 1e-4
# In units of the model's stride, or of a stream's chunk.
_TRACED, _CHECKED = (7, 5, 6), ((11, 0, 4, 9), (2,))


def export(
    module: nn.Module | Stream, path: str | os.PathLike[str], *, example: Tensor | None = None
) -> None:
    """Write an ONNX model for any batch size and length, with the inputs ``x`` and ``lengths``.

    Its outputs are ``y`` and, if the lengths can change, ``y_lengths``. ONNX Runtime must agree
    with ``module`` to 1e-4 at other sizes, or nothing is written.

    Args:
        module: An encoder, a CTC model or a classifier, in float32 on the CPU. A `Stream` gives
            its step, which also takes each ``state.*`` and returns each ``new_state.*``.
        path: The file. Weights of over 2 GB go beside it, in ``path`` + ``".data"``. For a
            `Transducer` it is a folder, which gets its encoder, its predictor and its joiner.
        example: One ``[time, ...]`` item, if the module does not say what it takes.
    """
    runtime, _ = require("onnxruntime", "onnx"), require("onnxscript", "onnx")
    if (parts := getattr(module, "exported_parts", None)) is not None:
        return _export_parts(parts(), Path(path), example)
    root = module.module if isinstance(module, Stream) else module
    item = _check(root, example)
    unit = module.chunk if isinstance(module, Stream) else total_stride(root)
    traced = _Step(module) if isinstance(module, Stream) else eval_view(root)
    path = Path(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path.parent} is no folder, so {path.name} cannot go into it")
    with staging(path.with_name(f".exporting-{path.name}")) as scratch, torch.no_grad():
        _trace(traced, _batch(item, [unit * n for n in _TRACED])).save(scratch / path.name)
        session = runtime.InferenceSession(scratch / path.name)
        for sizes in _CHECKED:
            x, lengths = _batch(item, [unit * n for n in sizes])
            if isinstance(module, Stream):
                _compare(_steps(session, module, x, lengths))
            else:
                y = traced(x, lengths := (lengths - 1).clamp(min=0))
                results = session.run(None, {"x": x.numpy(), "lengths": lengths.numpy()})
                _compare(zip(results, y if isinstance(y, tuple) else [y], strict=True))
        del session
        for file in sorted(scratch.iterdir(), reverse=True):
            file.replace(path.parent / file.name)
    return None


def _export_parts(parts: dict[str, Any], folder: Path, example: Tensor | None) -> None:
    """The first part takes the example. Nothing is written unless all parts export."""
    with staging(folder.with_name(f".exporting-{folder.name}")) as scratch:
        for name, part in parts.items():
            export(part, scratch / f"{name}.onnx", example=example)
            example = None
        folder.mkdir(exist_ok=True)
        for file in scratch.iterdir():
            file.replace(folder / file.name)


class _Step(nn.Module):
    """Takes padded whole chunks and a state, and returns frames, their lengths and a new state.

    Each tensor of the state is ``[batch, ...]``, and all zeros begin a stream.
    """

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.module, self._stream = stream.evaluated(), stream

    def forward(
        self, x: Tensor, lengths: Tensor, old: ItemState
    ) -> tuple[Tensor, Tensor, ItemState]:
        starts = old.get("time", torch.zeros_like(lengths))
        state = TracedState(self._stream.names, old | {"time": starts + lengths}, {})
        y = self._stream.run(self.module, as_packed(x, lengths), starts, state)
        return y.layout.pad(y.values, y.layout.padded_length), y.lengths, state.entries


def _check(module: Any, example: Tensor | None) -> Tensor:
    check_instance("module", module, nn.Module, "an encoder, or harken.stream(encoder)")
    alone = getattr(module, "attends_to_itself", False)
    if not (alone or isinstance(module, SequenceModule | ResizingModule | ItemModule)):
        raise Unsupported(
            f"a {type(module).__name__} takes more than x and lengths. Export its encoders, or "
            "use torch.export"
        )
    if any(isinstance(part, FrozenLinear) for part in module.modules()):
        raise Unsupported(DOES_NOT_EXPORT)
    if any(weight.dtype != torch.float32 or not weight.is_cpu for weight in module.parameters()):
        raise ValueError("module must be in float32 on the CPU. Pass module.float().cpu()")
    item = example_input(module) if example is None else torch.as_tensor(example)
    if item is None:
        raise ValueError("module does not say what it takes. Pass one item as example=")
    return item


def _batch(item: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    shape = (len(sizes), max(sizes), *item.shape[1:])
    generator = torch.Generator().manual_seed(sum(sizes))
    if item.is_floating_point():
        return torch.randn(shape, generator=generator), torch.tensor(sizes)
    return torch.randint(int(item.max()) + 1, shape, generator=generator), torch.tensor(sizes)


def _trace(module: Any, inputs: tuple[Any, ...]) -> Any:
    dynamic = torch.export.Dim.DYNAMIC
    shapes: list[Any] = [{0: dynamic, 1: dynamic}, {0: dynamic}]
    names, outputs = ["x", "lengths"], ["y", "y_lengths"]
    if isinstance(module, _Step):
        state = {key: value.clone() for key, value in module(*inputs, {})[2].items()}
        inputs, shapes = (*inputs, state), [*shapes, {key: {0: dynamic} for key in state}]
        names += [f"state.{key}" for key in state]
        outputs += [f"new_state.{key}" for key in state]
    elif not isinstance(module, ResizingModule):
        outputs.pop()
    program = torch.export.export(module, inputs, dynamic_shapes=tuple(shapes))
    return torch.onnx.export(program, input_names=names, output_names=outputs, verbose=False)


def _steps(
    session: Any, stream: Stream, x: Tensor, lengths: Tensor
) -> Iterator[tuple[Any, Tensor]]:
    """Two steps of whole chunks and a last one that ends within a chunk, beside `Stream.step`."""
    state = {
        entry.name: torch.zeros(
            len(x), *entry.shape[1:], dtype=torch.long if "int" in entry.type else None
        ).numpy()
        for entry in session.get_inputs()[2:]
    }
    states = None
    for step, sizes in enumerate((lengths, lengths.flip(0), (lengths - 1).clamp(min=0))):
        y, y_lengths, *new = session.run(None, {"x": x.numpy(), "lengths": sizes.numpy(), **state})
        state = dict(zip(state, new, strict=True))
        expected, states = stream.step(pack(x, sizes), states, final=step == 2)
        yield from ((y, expected.padded(y.shape[1])), (y_lengths, expected.lengths))


def _compare(pairs: Any) -> None:
    for array, expected in pairs:
        actual = torch.from_numpy(array)
        limit = _TOLERANCE * max(float(expected.abs().max()), 1)
        if actual.shape != expected.shape or not (actual - expected).abs().max() <= limit:
            raise RuntimeError(
                "ONNX Runtime disagrees with the module at another size, so nothing was written. "
                "harken.testing.check may name the part that depends on its example"
            )
