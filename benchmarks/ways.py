"""The relative Conformer, in each other way that it is called, beside SpeechBrain's."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import harken
from benchmarks.batches import Batch, draw, runner, with_less_padding
from benchmarks.encoders import ENCODERS, LAYERS, encoder_flops
from benchmarks.harness import Contest, Row
from benchmarks.onnx_runtime import in_onnx_runtime, session

DIM = 256


def _exported(encoder: torch.nn.Module) -> Callable[[Batch], Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        harken.export(encoder, path := Path(folder) / "encoder.onnx")
        runtime = session(path)
    return lambda b: runtime.run(None, {"x": b.x.numpy(), "lengths": b.lengths.numpy()})[0]


def _contest(way: str, shape: str, mode: str) -> Contest:
    ours, peer, theirs = ENCODERS["conformer-relative"][1](DIM, 4, LAYERS)
    flops = partial(encoder_flops, ours, mode)
    ours = {"frozen": harken.freeze, "int8": harken.quantize}.get(way, lambda model: model)(ours)

    def call(b: Batch) -> Tensor:
        return ours(b.packed).values if way == "packed" else ours(b.x, b.lengths)

    cast = torch.autocast("cpu", torch.bfloat16) if way == "bfloat16" else lambda run: run
    chosen = _exported(ours) if way == "exported" else call
    padded = runner(peer, cast(theirs), mode)
    others = with_less_padding(padded, shape)
    if way in ("frozen", "int8", "exported"):
        others |= in_onnx_runtime(peer, theirs, DIM, shape, int8=way == "int8")
    return Contest(
        draw(shape, DIM),
        runner(ours, cast(chosen), mode),
        padded,
        others=others,
        flops=None if way == "int8" else flops,
        dtype=torch.bfloat16 if way == "bfloat16" else torch.float32,
    )


def rows() -> Iterator[Row]:
    cases = [("padded", "tenfold", "infer"), ("padded", "tenfold", "train")]
    for way in ("packed", "bfloat16", "frozen", "int8", "exported"):
        modes = ("infer", "train") if way in ("packed", "bfloat16") else ("infer",)
        cases += [(way, shape, mode) for shape in ("mixed", "tiny") for mode in modes]
    cases += [("frozen", shape, "infer") for shape in ("near-equal", "one")]
    for way, shape, mode in cases:
        name, target = (
            f"{way} conformer-relative {DIM} {shape} {mode}",
            {"tiny": 1, "near-equal": 2.3, "one": 2.3}.get(shape)
            or (4 if way == "bfloat16" else 5),
        )
        yield Row(name, "SpeechBrain", partial(_contest, way, shape, mode), target)
