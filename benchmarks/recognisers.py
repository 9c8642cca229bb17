"""Whole models beside SpeechBrain's ``TransformerASR``: accelerated, converted, and searching."""

import copy
from collections.abc import Iterator
from functools import partial
from itertools import product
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


def _targets(b: Batch) -> torch.Tensor:
    """A token for about six frames."""
    return torch.randint(1, VOCAB, b.padding[:, ::6].shape) * ~b.padding[:, ::6]


def _decoded(model: Any, b: Batch) -> torch.Tensor:
    return model(b.x, _targets(b), b.lengths / b.x.shape[1])[1]


def _converted(kind: str, shape: str, mode: str) -> Contest:
    peer, head = _recogniser(4), torch.nn.Linear(DIM, VOCAB)
    ours = harken.convert(peer)
    if kind == "ctc":
        ours = harken.CTCModel(frontend=ours.source, encoder=ours.encoder, vocab_size=VOCAB)

    def call(b: Batch) -> torch.Tensor:
        if kind == "ctc":
            return ours(b.x, b.lengths)[0]
        return ours(b.x, b.lengths, targets=_targets(b), target_lengths=(b.lengths + 5) // 6)

    def theirs(b: Batch) -> torch.Tensor:
        return (
            head(peer.encode(b.x, b.lengths / b.x.shape[1])) if kind == "ctc" else _decoded(peer, b)
        )

    return Contest(draw(shape, DIM), runner(ours, call, mode), runner(peer, theirs, mode))


def _accelerated(kind: str, shape: str, mode: str) -> Contest:
    peer = _recogniser(12, kind)
    ours = harken.accelerate(copy.deepcopy(peer))
    return Contest(draw(shape, DIM), *(runner(m, partial(_decoded, m), mode) for m in (ours, peer)))


def _search(shape: str, joint: bool = False) -> Contest:
    """Both search from the encoder's output, and are held to the same number of tokens."""
    from speechbrain.decoders import CTCScorer, S2STransformerBeamSearcher, ScorerBuilder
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
            scorer=ScorerBuilder({"ctc": 0.3}, [CTCScorer(head, 0, 2)]) if joint else None,
        )
        with torch.no_grad():
            search(b.x, b.lengths / b.x.shape[1])

    def generate(b: Batch) -> None:
        scorers = [harken.CTCPrefixScorer(ours.head)] if joint else []
        limits = {"min_length": TOKENS, "max_length": TOKENS}
        ours.generate(b.x, b.lengths, bos=1, eos=2, beams=BEAMS, scorers=scorers, **limits)

    return Contest(draw(shape, DIM), generate, theirs)


def rows() -> Iterator[Row]:
    cases = ("mixed", "train"), ("mixed", "infer"), ("tiny", "infer")
    for kind in ("conformer", "transformer"):
        for shape, mode in cases:
            contest = partial(_accelerated, kind, shape, mode)
            yield Row(
                f"accelerated {kind} {shape} {mode}", "SpeechBrain", contest, 1 + (shape == "mixed")
            )
    for kind, (shape, mode) in product(("ctc", "seq2seq"), cases):
        yield Row(
            f"model {kind} {shape} {mode}",
            "SpeechBrain",
            partial(_converted, kind, shape, mode),
            1 + (shape == "mixed"),
        )
    yield Row("beam-search with CTC one", "SpeechBrain", partial(_search, "one", joint=True))
    for shape, target in (("one", 8), ("mixed", 20)):
        yield Row(f"beam-search {shape}", "SpeechBrain", partial(_search, shape), target)
