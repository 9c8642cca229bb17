"""Front ends, losses and small layers, beside the same work on a padded batch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import harken
from benchmarks.batches import Batch, draw
from benchmarks.harness import Contest, Row

Pair = tuple[Callable[[Batch], Any], Callable[[Batch], Any]]


def _log_mel() -> Pair:
    from torchaudio.transforms import MelSpectrogram

    ours, peer = harken.LogMel(), MelSpectrogram(16_000, 512, 400, 160, n_mels=80)
    return lambda b: ours(
        b.x.flatten(1), b.lengths * 160
    ), lambda b: peer(b.x.flatten(1)).add(1e-6).log()


def _spec_augment() -> Pair:
    from torchaudio.transforms import SpecAugment

    ours, peer = harken.SpecAugment(), SpecAugment(2, 100, 2, 27, p=0.1, zero_masking=True)
    return lambda b: ours(b.x, b.lengths), lambda b: peer(b.x.mT)


def _subsampling() -> Pair:
    stages = [nn.Conv2d(1, 128, 3, 2, 1), nn.ReLU(), nn.Conv2d(128, 128, 3, 2, 1), nn.ReLU()]
    convolutions, project = nn.Sequential(*stages), nn.Linear(20 * 128, 128)
    ours = harken.ConvolutionalSubsampling(input_dim=80, dim=128)
    return lambda b: ours(b.x, b.lengths), lambda b: project(
        convolutions(b.x[:, None]).transpose(1, 2).flatten(2)
    )


def _ctc_loss() -> Pair:
    def targets(b: Batch) -> tuple[Any, Any]:
        return torch.randint(1, 500, b.padding[:, ::6].shape), (b.lengths + 5) // 6

    def ours(b: Batch) -> Any:
        tokens, counts = targets(b)
        return harken.ctc_loss(b.x, tokens, b.lengths, counts)

    def theirs(b: Batch) -> Any:
        tokens, counts = targets(b)
        return F.ctc_loss(b.x.log_softmax(2).transpose(0, 1), tokens, b.lengths, counts)

    return ours, theirs


def _ctc_greedy() -> Pair:
    from speechbrain.decoders import ctc_greedy_decode

    return lambda b: harken.ctc_greedy(b.x, b.lengths), lambda b: ctc_greedy_decode(
        b.x, b.lengths / b.x.shape[1], 0
    )


def _embedding() -> Pair:
    ours, peer = harken.Embedding(vocab_size=1000, dim=256), nn.Embedding(1000, 256)
    return lambda b: ours(b.padding.long(), b.lengths), lambda b: peer(b.padding.long()) * 16


def _pooling() -> Pair:
    ours = harken.Pooling()
    return lambda b: ours(
        b.x, b.lengths
    ), lambda b: (b.x * ~b.padding[..., None]).sum(1) / b.lengths[:, None]


def _pack() -> Pair:
    def theirs(b: Batch) -> Any:
        packed = nn.utils.rnn.pack_padded_sequence(b.x, b.lengths, True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(packed, True)

    return lambda b: harken.pack(b.x, b.lengths).padded(), theirs


def _dropout() -> Pair:
    ours = harken.Dropout(0.1)
    return lambda b: ours(b.x), lambda b: F.dropout(b.x, 0.1)


PARTS = {
    "log-mel": ("torchaudio", 160, _log_mel),
    "spec-augment": ("torchaudio", 80, _spec_augment),
    "subsampling": ("torch.nn", 80, _subsampling),
    "ctc-loss": ("torch.nn", 500, _ctc_loss),
    "ctc-greedy": ("SpeechBrain", 500, _ctc_greedy),
    "embedding": ("torch.nn", 1, _embedding),
    "pooling": ("torch.nn", 256, _pooling),
    "pack": ("torch.nn", 256, _pack),
    "dropout": ("torch.nn", 256, _dropout),
}


def _contest(make: Callable[[], Pair], dim: int, shape: str) -> Contest:
    return Contest(draw(shape, dim), *map(torch.no_grad(), make()))


def rows() -> Iterator[Row]:
    for (name, (peer, dim, make)), shape in product(PARTS.items(), ("tiny", "mixed", "tenfold")):
        yield Row(f"part {name} {shape}", peer, partial(_contest, make, dim, shape))
