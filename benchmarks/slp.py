"""Modules converted from slp, beside the originals."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

import harken
from benchmarks.batches import Batch, draw, runner, with_less_padding
from benchmarks.harness import Contest, Row

Calls = tuple[nn.Module, Callable[[Batch], Tensor]]


def slp_module(name: str) -> Any:
    import validators

    validators.ValidationFailure = validators.ValidationError  # slp imports the old name.
    return importlib.import_module(f"slp.modules.{name}")


def _peer(name: str, dim: int) -> Calls:
    attention, classifier, rnn, symattention, transformer = map(
        slp_module, ("attention", "classifier", "rnn", "symattention", "transformer")
    )

    def masked(peer: Any, first: bool = True) -> Calls:
        def call(b: Batch) -> Tensor:
            y = peer(b.x, attention_mask=(~b.padding).float())
            return y[0] if first else y

        return peer, call

    if name in ("lstm", "gru"):
        peer = rnn.RNN(dim, dim, layers=2, bidirectional=True, rnn_type=name)
        return peer, lambda b: peer(b.x, b.lengths)[0]
    if name == "attentive-classifier":
        peer = classifier.RNNSequenceClassifier(dim, 10, dim, bidirectional=True, attention=True)
        return peer, lambda b: peer(b.x, b.lengths)
    if name == "fusion":
        peer = classifier.RNNLateFusionClassifier(_both(dim), 10, hidden_size=dim, nystrom=False)
        return peer, lambda b: peer(_both(b.x), _both(b.lengths))
    if name == "two-way":
        peer = symattention.SymmetricAttention(dim)
        return peer, lambda b: sum(peer(b.x, b.x.flip(2), (~b.padding).float()))
    if name == "transformer":
        peer = transformer.TransformerSequenceEncoder(dim, 2, dim, 4, inner_size=4 * dim)
        return masked(peer, first=False)
    if name == "single-head":
        return masked(attention.Attention(dim))
    options = {"nystrom": name == "nystrom", "num_landmarks": 32, "kernel_size": 33}
    return masked(attention.MultiheadSelfAttention(dim, 4, **options))


def _both(value: Any) -> dict[str, Any]:
    return {"audio": value, "video": value}


def _contest(name: str, dim: int, shape: str, mode: str) -> Contest:
    peer, call_peer = _peer(name, dim)
    ours = harken.convert(peer)

    def call(b: Batch) -> Tensor:
        if name == "two-way":
            return sum(ours(b.x, b.lengths, memory=b.x.flip(2), memory_lengths=b.lengths))
        return ours(_both(b.x), _both(b.lengths)) if name == "fusion" else ours(b.x, b.lengths)

    others = {}
    if name in ("lstm", "gru"):  # Padded, PyTorch's own layer is faster than in slp's packed form.
        plain = getattr(nn, name.upper())(dim, dim, 2, batch_first=True, bidirectional=True)
        ways = with_less_padding(runner(plain, lambda b: plain(b.x)[0], mode), shape)
        others = {f"torch.nn, {way}": run for way, run in ways.items()}
    runs = runner(ours, call, mode), runner(peer, call_peer, mode)
    return Contest(draw(shape, dim), *runs, others=others)


def rows() -> Iterator[Row]:
    others = (
        "attentive-classifier",
        "transformer",
        "single-head",
        "multi-head",
        "nystrom",
        "two-way",
        "fusion",
    )
    kinds = [*product(("lstm", "gru"), (64, 128, 256)), *product(others, (128,))]
    for (name, dim), shape, mode in product(kinds, ("100-400", "about-20"), ("infer", "train")):
        target = (5 if mode == "train" else 2) if name in ("lstm", "gru") else 1
        contest = partial(_contest, name, dim, shape, mode)
        yield Row(f"slp {name} {dim} {shape} {mode}", "slp", contest, target)
