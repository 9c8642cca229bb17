"""Losses, masks and other functions of a batch, beside the same work in a peer."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import rnn

import harken
from benchmarks.batches import Batch, draw
from benchmarks.harness import Contest, Row
from benchmarks.slp import slp_module
from harken import functional

DIM, HEADS = 192, 4

Pair = tuple[Callable[[Batch], Any], Callable[[Batch], Any]]


def _ctc_loss() -> Pair:
    def targets(b: Batch) -> tuple[Tensor, Tensor]:
        return torch.randint(1, DIM, b.padding[:, ::6].shape), (b.lengths + 5) // 6

    def ours(b: Batch) -> Tensor:
        tokens, counts = targets(b)
        return harken.ctc_loss(b.x, tokens, b.lengths, counts)

    def theirs(b: Batch) -> Tensor:
        tokens, counts = targets(b)
        return F.ctc_loss(b.x.log_softmax(2).transpose(0, 1), tokens, b.lengths, counts)

    return ours, theirs


def _ctc_greedy() -> Pair:
    from speechbrain.decoders import ctc_greedy_decode

    def theirs(b: Batch) -> Any:
        return ctc_greedy_decode(b.x, b.lengths / b.x.shape[1], 0)

    return lambda b: harken.ctc_greedy(b.x, b.lengths), theirs


def _pack() -> Pair:
    def theirs(b: Batch) -> Any:
        packed = rnn.pack_padded_sequence(b.x, b.lengths, True, enforce_sorted=False)
        return rnn.pad_packed_sequence(packed, True)

    return lambda b: harken.pack(b.x, b.lengths).padded(), theirs


def _collate() -> Pair:
    from speechbrain.dataio.batch import PaddedBatch

    def items(b: Batch) -> list[dict[str, Any]]:
        return [{"x": x, "label": 1} for x in b.packed.unbind()]

    return lambda b: harken.collate(items(b)), lambda b: PaddedBatch(items(b))


def _masks() -> Pair:
    from speechbrain.dataio.dataio import length_to_mask
    from speechbrain.lobes.models.transformer import Transformer

    def ours(b: Batch) -> Any:
        padding = harken.masks.from_lengths(b.lengths), harken.masks.from_padding_token(b.x, 0)
        return harken.masks.intersection(harken.masks.look_ahead(b.x.shape[1]), *padding)

    def theirs(b: Batch) -> Any:
        padding = ~length_to_mask(b.lengths).bool() | Transformer.get_key_padding_mask(b.x, 0)
        return Transformer.get_lookahead_mask(b.x).bool() | padding[:, None]

    return ours, theirs


def _attention(nystrom: bool) -> Pair:
    peer = slp_module("attention")

    def ours(b: Batch) -> Tensor:
        x = functional.split_heads(b.x, HEADS)
        if nystrom:
            y = functional.nystrom_attention(x, x, x, b.lengths, num_landmarks=8)
        else:
            y = functional.attention(x, x, x, mask=~b.padding[:, None])
        return functional.merge_heads(y)

    def theirs(b: Batch) -> Tensor:
        extra = -b.x.shape[1] % 8 if nystrom else 0
        x, mask = F.pad(b.x, (0, 0, 0, extra)), F.pad((~b.padding).float(), (0, extra))
        x, mask = peer.split_heads(x, HEADS), mask if nystrom else mask[:, None, None]
        attend = partial(peer.nystrom_attention, num_landmarks=8) if nystrom else peer.attention
        y, _ = attend(x, x, x, x.shape[3], attention_mask=mask, dropout=0.0)
        return peer.merge_heads(y)

    return ours, theirs


def _rotate() -> Pair:
    from speechbrain.nnet.attention import _rope_rotate

    def ours(b: Batch) -> Tensor:
        table = harken.sinusoids(torch.arange(b.x.shape[1]), DIM // HEADS)
        return harken.rotate(b.x.unflatten(2, (HEADS, -1)), table[:, None])

    return ours, lambda b: _rope_rotate(b.x.unflatten(2, (HEADS, -1)))


def _modality_dropout() -> Pair:
    ours, peer = harken.ModalityDropout(p=1.0), slp_module("mmdrop").MultimodalDropout(1.0, 2)
    return lambda b: ours({"a": b.x, "b": b.x}), lambda b: peer(b.x, b.x)


FUNCTIONS = {
    "ctc-loss": ("torch.nn", _ctc_loss),
    "ctc-greedy": ("SpeechBrain", _ctc_greedy),
    "pack": ("torch.nn", _pack),
    "collate": ("SpeechBrain", _collate),
    "masks": ("SpeechBrain", _masks),
    "attention": ("slp", partial(_attention, False)),
    "nystrom": ("slp", partial(_attention, True)),
    "rotate": ("SpeechBrain", _rotate),
    "modality-dropout": ("slp", _modality_dropout),
}


def _contest(make: Callable[[], Pair], shape: str) -> Contest:
    return Contest(draw(shape, DIM), *map(torch.no_grad(), make()))


def rows() -> Iterator[Row]:
    for (name, (peer, make)), shape in product(FUNCTIONS.items(), ("tiny", "mixed", "tenfold")):
        yield Row(f"function {name} {shape}", peer, partial(_contest, make, shape))
