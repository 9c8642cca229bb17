"""Front ends and small layers, beside the same work on a padded batch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import harken
from benchmarks.batches import Batch, draw, runner
from benchmarks.harness import Contest, Row
from benchmarks.slp import slp_module

DIM = 192


class Pair(NamedTuple):
    """harken's module, the peer's, and how the latter is called if not on the frames alone."""

    ours: nn.Module
    peer: nn.Module
    call: Callable[[Any, Batch], Tensor] = lambda peer, b: peer(b.x)


def _channels_first(peer: nn.Module, b: Batch) -> Tensor:
    return peer(b.x.mT).mT


def _log_mel() -> Pair:
    from torchaudio.transforms import MelSpectrogram

    peer = MelSpectrogram(16_000, 512, 400, 160, n_mels=80)
    return Pair(harken.LogMel(), peer, lambda peer, b: peer(b.x).add(1e-6).log())


def _spec_augment() -> Pair:
    from torchaudio.transforms import SpecAugment

    peer = SpecAugment(2, 100, 2, 27, p=0.1, zero_masking=True)
    return Pair(harken.SpecAugment(), peer, _channels_first)


def _utterance_norm() -> Pair:
    from speechbrain.processing.features import InputNormalization

    peer = InputNormalization(norm_type="sentence")
    return Pair(harken.UtteranceNorm(), peer, lambda peer, b: peer(b.x, b.lengths / b.x.shape[1]))


def _subsampling() -> Pair:
    stages = [nn.Conv2d(1, 128, 3, 2, 1), nn.ReLU(), nn.Conv2d(128, 128, 3, 2, 1), nn.ReLU()]
    return Pair(
        harken.ConvolutionalSubsampling(input_dim=80, dim=128),
        nn.Sequential(nn.Sequential(*stages), nn.Linear(20 * 128, 128)),
        lambda peer, b: peer[1](peer[0](b.x[:, None]).transpose(1, 2).flatten(2)),
    )


def _convolution(kernel_size: int, stride: int = 1, groups: int = 1) -> Pair:
    sizes = {"dim": DIM, "output_dim": DIM, "kernel_size": kernel_size}
    return Pair(
        harken.Convolution(**sizes, groups=groups)
        if stride == 1
        else harken.StridedConvolution(**sizes, stride=stride),
        nn.Conv1d(DIM, DIM, kernel_size, stride, kernel_size // 2, groups=groups),
        _channels_first,
    )


def _embedding() -> Pair:
    ours, peer = harken.Embedding(vocab_size=1000, dim=DIM), nn.Embedding(1000, DIM)
    return Pair(ours, peer, lambda peer, b: peer(b.x) * ours.scale)


def _pooling() -> Pair:
    def mean(_: nn.Module, b: Batch) -> Tensor:
        return (b.x * ~b.padding[..., None]).sum(1) / b.lengths[:, None]

    return Pair(harken.Pooling(), nn.Identity(), mean)


def _sinusoidal_positions() -> Pair:
    return Pair(harken.SinusoidalPositions(), slp_module("embed").PositionalEncoding(DIM))


def _learned_positions() -> Pair:
    ours = harken.LearnedPositions(dim=DIM, max_length=2500)
    return Pair(
        ours, nn.Embedding(2500, DIM), lambda peer, b: b.x + peer(torch.arange(b.x.shape[1]))
    )


def _converted(module: str, name: str, *arguments: Any) -> Pair:
    peer = getattr(slp_module(module), name)(*arguments)
    return Pair(harken.convert(peer), peer)


def _noise() -> Pair:
    return Pair(harken.GaussianNoise(std=0.1), slp_module("regularization").GaussianNoise(0.1))


INFER, TRAIN, BOTH = ("infer",), ("train",), ("infer", "train")

# The peer's library, what a frame is, the modes, and the modules.
PARTS: dict[str, tuple[str, int | str, tuple[str, ...], Callable[[], Pair]]] = {
    "log-mel": ("torchaudio", "samples", INFER, _log_mel),
    "spec-augment": ("torchaudio", 80, TRAIN, _spec_augment),
    "utterance-norm": ("SpeechBrain", 80, INFER, _utterance_norm),
    "subsampling": ("torch.nn", 80, BOTH, _subsampling),
    "convolution": ("torch.nn", DIM, BOTH, partial(_convolution, 5)),
    "depthwise": ("torch.nn", DIM, BOTH, partial(_convolution, 15, groups=DIM)),
    "strided": ("torch.nn", DIM, BOTH, partial(_convolution, 3, stride=2)),
    "embedding": ("torch.nn", "tokens", BOTH, _embedding),
    "pooling": ("torch.nn", DIM, INFER, _pooling),
    "sinusoidal-positions": ("slp", DIM, INFER, _sinusoidal_positions),
    "learned-positions": ("torch.nn", DIM, INFER, _learned_positions),
    "two-layer": ("slp", DIM, BOTH, partial(_converted, "feedforward", "TwoLayer", DIM, 512, DIM)),
    "item-norm": (
        "torch.nn",
        DIM,
        BOTH,
        lambda: Pair(harken.ItemNorm(dim=DIM), nn.GroupNorm(1, DIM), _channels_first),
    ),
    "batch-norm": (
        "torch.nn",
        DIM,
        BOTH,
        lambda: Pair(harken.BatchNorm(DIM), nn.BatchNorm1d(DIM), _channels_first),
    ),
    "scale-norm": ("slp", DIM, BOTH, partial(_converted, "norm", "ScaleNorm", DIM)),
    "linear": ("torch.nn", DIM, BOTH, lambda: Pair(harken.Linear(DIM, 768), nn.Linear(DIM, 768))),
    "dropout": ("torch.nn", DIM, TRAIN, lambda: Pair(harken.Dropout(0.1), nn.Dropout(0.1))),
    "noise": ("slp", DIM, TRAIN, _noise),
}


def _contest(name: str, shape: str, mode: str) -> Contest:
    _, frame, _, make = PARTS[name]
    ours, peer, call_peer = make()

    def call(b: Batch) -> Tensor:
        if not hasattr(ours, "compute"):  # A layer on single frames, which takes no lengths.
            return ours(b.packed.values)
        if shape == "packed":
            y = ours(b.packed)
            return y.values if isinstance(y, harken.Packed) else y
        y = ours(b.x, b.lengths)
        return y[0] if isinstance(y, tuple) else y

    return Contest(
        draw("mixed" if shape == "packed" else shape, frame),
        runner(ours, call, mode),
        runner(peer, partial(call_peer, peer), mode),
    )


def rows() -> Iterator[Row]:
    for name, (peer, _, modes, _) in PARTS.items():
        cases = [*product(("tiny", "mixed"), modes), ("tenfold", modes[0]), ("packed", modes[0])]
        framewise = name in ("batch-norm", "scale-norm", "linear", "dropout", "noise")
        for shape, mode in cases[: -1 if framewise else None]:
            yield Row(f"part {name} {shape} {mode}", peer, partial(_contest, name, shape, mode))
