"""The relative Conformer, in each other way that it is called, beside SpeechBrain's."""

import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import harken
from benchmarks.batches import Batch, draw, runner
from benchmarks.encoders import ENCODERS, LAYERS, encoder_flops
from benchmarks.harness import Contest, Row

DIM = 192


def _session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # After a run its idle threads would slow the other contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def _exported(encoder: torch.nn.Module) -> Callable[[Batch], Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        harken.export(encoder, path := Path(folder) / "encoder.onnx")
        session = _session(path)
    return lambda b: session.run(None, {"x": b.x.numpy(), "lengths": b.lengths.numpy()})[0]


def _contest(way: str, shape: str, mode: str) -> Contest:
    ours, peer, theirs = ENCODERS["conformer-relative"][1](DIM, 4, LAYERS)
    flops = partial(encoder_flops, ours, mode)
    ours = {"frozen": harken.freeze, "int8": harken.quantize}.get(way, lambda model: model)(ours)

    def call(b: Batch) -> Tensor:
        return ours(b.packed).values if way == "packed" else ours(b.x, b.lengths)

    cast = torch.autocast("cpu", torch.bfloat16) if way == "bfloat16" else lambda run: run
    chosen = _exported(ours) if way == "exported" else call
    return Contest(
        draw(shape, DIM),
        runner(ours, cast(chosen), mode),
        runner(peer, cast(theirs), mode),
        flops=None if way == "int8" else flops,
        dtype=torch.bfloat16 if way == "bfloat16" else torch.float32,
    )


class _Peer(torch.nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        return self.encoder(x, src_key_padding_mask=padding, pos_embs=self.encoder.table(x))[0]


def _beside_onnx_runtime(dim: int, shape: str) -> Contest:
    """SpeechBrain's encoder, exported. Mixed lengths go item by item, which is faster there."""
    ours, peer, _ = ENCODERS["conformer-relative"][1](dim, 4, LAYERS)
    frozen, example = harken.freeze(ours), draw("about-20", dim)(random.Random(0))
    axes = dict.fromkeys(("x", "padding"), {0: "batch", 1: "time"})  # noqa: RUF024
    with tempfile.TemporaryDirectory() as folder:
        options = {"input_names": list(axes), "dynamic_axes": axes, "dynamo": False}
        path = Path(folder) / "peer.onnx"
        torch.onnx.export(_Peer(peer).eval(), (example.x, example.padding), path, **options)
        session = _session(path)

    def theirs(b: Batch) -> None:
        items = [(slice(i, i + 1), slice(n)) for i, n in enumerate(b.lengths.tolist())]
        for part in items if shape == "mixed" else [...]:
            session.run(None, {"x": b.x[part].numpy(), "padding": b.padding[part].numpy()})

    run = runner(frozen, lambda b: frozen(b.x, b.lengths), "infer")
    return Contest(draw(shape, dim), run, theirs, partial(encoder_flops, ours, "infer"))


def rows() -> Iterator[Row]:
    cases = [("padded", "tenfold", "infer"), ("padded", "tenfold", "train")]
    for way in ("packed", "bfloat16", "frozen", "int8", "exported"):
        modes = ("infer", "train") if way in ("packed", "bfloat16") else ("infer",)
        cases += [(way, shape, mode) for shape in ("mixed", "tiny") for mode in modes]
    for way, shape, mode in cases:
        name, target = (
            f"{way} conformer-relative {DIM} {shape} {mode}",
            1 if shape == "tiny" else 4 if way == "bfloat16" else 5,
        )
        yield Row(name, "SpeechBrain", partial(_contest, way, shape, mode), target)
    for shape in ("mixed", "near-equal", "one", "tiny"):
        contest = partial(_beside_onnx_runtime, 256, shape)
        yield Row(f"frozen conformer-relative 256 {shape} infer", "ONNX Runtime", contest, 1.3)
