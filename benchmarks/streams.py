"""One step of 16 frames through twelve Conformer layers, and one layer on a long input."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch

import harken
from benchmarks.batches import draw, runner
from benchmarks.harness import Contest, Row

DIM, CHUNK, LEFT_CHUNKS = 256, 16, 4


def conformers(layers: int, dim: int = DIM) -> tuple[Any, Any, Any]:
    """harken's encoder, SpeechBrain's, and the latter's position table."""
    from speechbrain.lobes.models.transformer.Conformer import ConformerEncoder
    from speechbrain.nnet.attention import RelPosEncXL

    peer = ConformerEncoder(layers, dim, 4 * dim, 4, dropout=0.1)
    return harken.convert(peer), peer, RelPosEncXL(dim)


def _step(streams: int, way: str) -> Contest:
    from speechbrain.utils.dynamic_chunk_training import DynChunkTrainConfig

    ours, peer, table = conformers(12)
    ours = harken.freeze(ours) if way == "frozen" else ours.eval()
    live = harken.stream(ours, window=harken.Window.chunked(CHUNK, LEFT_CHUNKS))
    context = peer.eval().make_streaming_context(DynChunkTrainConfig(CHUNK, LEFT_CHUNKS))

    @torch.no_grad()
    def theirs(x: torch.Tensor) -> None:
        left = context.layers[0].mha_left_context
        length = CHUNK + (0 if left is None else left.shape[1])
        peer.forward_streaming(x, context, table.make_pe(length))

    states = [None] * streams

    def step(x: torch.Tensor) -> None:
        states[:] = live.step(harken.pack(x), states)[1]

    advance = step if way == "step" else live.push
    contest = Contest(lambda rng: torch.randn(streams, CHUNK, DIM), advance, theirs)
    for run in (advance, theirs) * (LEFT_CHUNKS + 1):  # Fills the left context.
        run(torch.randn(streams, CHUNK, DIM))
    return contest


def _captions() -> Contest:
    """The same step, from samples to text."""
    subsampling = harken.ConvolutionalSubsampling(input_dim=80, dim=DIM, separable=True)
    frontend = torch.nn.Sequential(harken.LogMel(), subsampling)
    model = harken.CTCModel(frontend=frontend, encoder=conformers(12)[0], vocab_size=1000)
    window = harken.Window.chunked(CHUNK, LEFT_CHUNKS)
    captions = harken.Captions(harken.freeze(model), ["a"] * 1000, window=window)
    return Contest(lambda rng: torch.randn(captions.stream.chunk), captions.push, None)


def _long(mode: str) -> Contest:
    ours, peer, table = conformers(1)
    return Contest(
        draw("long", DIM),
        runner(ours, lambda b: ours(b.x), mode),
        runner(peer, lambda b: peer(b.x, pos_embs=table(b.x))[0], mode),
    )


def rows() -> Iterator[Row]:
    for streams, way in product((1, 16), ("push", "step", "frozen")):
        target = 1 if way != "frozen" else 4.5 if streams > 1 else 2.3
        yield Row(f"stream {streams} {way}", "SpeechBrain", partial(_step, streams, way), target)
    yield Row("stream 1 captions", "", _captions)
    for mode in ("infer", "train"):
        yield Row(f"long {mode}", "SpeechBrain", partial(_long, mode), 3.5)
