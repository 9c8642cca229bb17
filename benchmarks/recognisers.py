"""SpeechBrain's ``TransformerASR``: accelerated, and converted for beam search."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import harken
from benchmarks.batches import Batch, draw, runner
from benchmarks.harness import Contest, Row

DIM, VOCAB, TOKENS, BEAMS = 256, 1000, 100, 4


def _recogniser(encoder_layers: int, kind: str = "conformer") -> Any:
    from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR

    return TransformerASR(
        VOCAB,
        DIM,
        DIM,
        nhead=4,
        num_encoder_layers=encoder_layers,
        num_decoder_layers=6,
        d_ffn=4 * DIM,
        normalize_before=True,
        encoder_module=kind,
        attention_type="RelPosMHAXL" if kind == "conformer" else "regularMHA",
        causal=False,
    )


def _accelerated(kind: str, shape: str, mode: str) -> Contest:
    def call(model: Any, b: Batch) -> torch.Tensor:
        targets = torch.randint(1, VOCAB, b.padding[:, ::6].shape) * ~b.padding[:, ::6]
        return model(b.x, targets, b.lengths / b.x.shape[1])[1]

    peer = _recogniser(12, kind)
    ours = harken.accelerate(copy.deepcopy(peer))
    return Contest(draw(shape, DIM), *(runner(m, partial(call, m), mode) for m in (ours, peer)))


def _search(shape: str) -> Contest:
    """Both search from the encoder's output, and are held to the same number of tokens."""
    from speechbrain.decoders import S2STransformerBeamSearcher
    from speechbrain.nnet.linear import Linear

    peer, head = _recogniser(1).eval(), Linear(VOCAB, input_size=DIM)
    ours = harken.convert(peer)
    ours.source, ours.encoder, ours.head = None, harken.Stack([]), harken.convert(head)

    def theirs(b: Batch) -> None:
        ratio = (TOKENS + 0.5) / b.x.shape[1]
        search = S2STransformerBeamSearcher(
            [peer, head],
            bos_index=1,
            eos_index=2,
            min_decode_ratio=ratio,
            max_decode_ratio=ratio,
            beam_size=BEAMS,
        )
        with torch.no_grad():
            search(b.x, b.lengths / b.x.shape[1])

    def generate(b: Batch) -> None:
        limits = {"min_length": TOKENS, "max_length": TOKENS}
        ours.generate(b.x, b.lengths, bos=1, eos=2, beams=BEAMS, **limits)

    return Contest(draw(shape, DIM), generate, theirs)


def rows() -> Iterator[Row]:
    for kind in ("conformer", "transformer"):
        for shape, mode in (("mixed", "train"), ("mixed", "infer"), ("tiny", "infer")):
            contest = partial(_accelerated, kind, shape, mode)
            yield Row(
                f"accelerated {kind} {shape} {mode}", "SpeechBrain", contest, 1 + (shape == "mixed")
            )
    for shape, target in (("one", 8), ("mixed", 20)):
        yield Row(f"beam-search {shape}", "SpeechBrain", partial(_search, shape), target)
