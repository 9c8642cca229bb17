"""What is done once to a model, a recording or a data set. Some of it has no peer."""

import io
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import harken
from benchmarks.batches import draw
from benchmarks.harness import Contest, Row
from benchmarks.slp import slp_module

DIM, HEADS = 320, 4


def _once(ours: Callable[[], object], peer: Callable[[], object] | None = None) -> Contest:
    return Contest(lambda rng: None, lambda _: ours(), peer and (lambda _: peer()))


def _encoder(layers: int) -> nn.Module:
    return harken.TransformerEncoder(dim=DIM, num_layers=layers, num_heads=HEADS).eval()


def _torch_encoder(layers: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(DIM, HEADS, 4 * DIM, batch_first=True)
    return nn.TransformerEncoder(layer, layers).eval()


def _store(loading: bool, layers: int) -> Contest:
    model, scratch = _encoder(layers), tempfile.TemporaryDirectory()

    def place(name: str) -> Path:
        return Path(scratch.name, name)

    def torch_load() -> nn.Module:
        loaded = _torch_encoder(layers)
        loaded.load_state_dict(torch.load(place("peer.pt")))
        return loaded

    weights = _torch_encoder(layers).state_dict()
    saves = lambda: harken.save(model, place("ours")), lambda: torch.save(weights, place("peer.pt"))
    for save in saves:
        save()
    loads = lambda: harken.load(place("ours")), torch_load
    return _once(*(loads if loading else saves))


def _quantize(layers: int) -> Contest:
    peer = partial(torch.ao.quantization.quantize_dynamic, _torch_encoder(layers), {nn.Linear})
    return _once(partial(harken.quantize, _encoder(layers)), peer)


def _init_xavier(layers: int) -> Contest:
    model, reset = _encoder(layers), slp_module("attention").reset_parameters
    weights = [(name, weight) for name, weight in model.named_parameters() if "norm" not in name]
    return _once(partial(harken.init_xavier, model), partial(reset, weights))


def _export(layers: int) -> Contest:
    model, scratch = _encoder(layers), tempfile.TemporaryDirectory()
    return _once(lambda: harken.export(model, Path(scratch.name, "model.onnx")))


def _record(layers: int) -> Contest:
    from speechbrain.lobes.models.transformer.Transformer import TransformerEncoder

    peer = TransformerEncoder(layers, HEADS, 4 * DIM, d_model=DIM).eval()
    model = harken.convert(peer)

    def ours(b: Any) -> None:
        with harken.record(model):
            model(b.x, b.lengths)

    theirs = torch.no_grad()(lambda b: peer(b.x, src_key_padding_mask=b.padding))
    return Contest(draw("mixed", DIM), torch.no_grad()(ours), theirs)


def _plot(layers: int) -> Contest:
    maps = {str(layer): torch.rand(1, HEADS, 250, 250) for layer in range(layers)}

    def plot() -> None:
        window, alignment = (
            harken.plot.window(harken.Window(8)),
            harken.plot.alignment(maps["0"][0]),
        )
        for figure in (window, alignment, harken.plot.attention(maps)):
            figure.savefig(io.BytesIO())

    return _once(plot)


def _read_audio(seconds: int) -> Contest:
    import soundfile
    from torchaudio.functional import resample

    def recording(rng: random.Random) -> bytes:
        samples = torch.randn(44_100 * seconds + rng.randrange(4410), 2) / 10
        soundfile.write(file := io.BytesIO(), samples.numpy(), 44_100, format="flac")
        return file.getvalue()

    def theirs(data: bytes) -> Any:
        samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
        return resample(torch.from_numpy(samples).mean(1), rate, 16_000)

    return Contest(recording, lambda data: harken.read_audio(io.BytesIO(data)), theirs)


def _sampler(items: int) -> Contest:
    from speechbrain.dataio.sampler import DynamicBatchSampler

    def ours(lengths: list[int]) -> Any:
        windows = harken.WindowSampler()
        return [(batch, windows()) for batch in harken.FrameBudgetSampler(lengths, max_frames=8000)]

    def theirs(lengths: list[int]) -> Any:
        return list(DynamicBatchSampler(lengths, 8000, 20, lengths_list=lengths))

    return Contest(lambda rng: [rng.randint(50, 1500) for _ in range(items)], ours, theirs)


def _subtitles(count: int) -> Contest:
    words = tuple(harken.Word("word", 0.4 * n, 0.4 * n + 0.3) for n in range(count))
    transcript = harken.Transcript(words, 0.4 * count)
    return _once(lambda: (transcript.text, transcript.srt(), transcript.vtt()))


def _applied(function: Callable[[Any], object], make: Callable[[int], Any], size: int) -> Contest:
    return _once(partial(function, make(size)))


LAYERS = ("layers", 2, 20)

# The peer, a contest for each size, and the unit and the sizes.
TOOLS: dict[str, tuple[str, Callable[[int], Contest], tuple[Any, ...]]] = {
    "save": ("torch.save", partial(_store, False), LAYERS),
    "load": ("torch.load", partial(_store, True), LAYERS),
    "freeze": ("", partial(_applied, harken.freeze, _encoder), LAYERS),
    "quantize": ("torch.ao", _quantize, LAYERS),
    "convert": ("", partial(_applied, harken.convert, _torch_encoder), LAYERS),
    "accelerate": ("", partial(_applied, harken.accelerate, _torch_encoder), LAYERS),
    "init-xavier": ("slp", _init_xavier, LAYERS),
    "export": ("", _export, LAYERS[:2]),
    "check": ("", partial(_applied, partial(harken.testing.check, dim=DIM), _encoder), LAYERS[:2]),
    "record": ("SpeechBrain", _record, LAYERS[:2]),
    "plot": ("", _plot, LAYERS[:2]),
    "read-audio": ("soundfile, torchaudio", _read_audio, ("seconds", 1, 10, 100)),
    "samplers": ("SpeechBrain", _sampler, ("items", 1000, 100_000)),
    "subtitles": ("", _subtitles, ("words", 100, 10_000)),
}


def rows() -> Iterator[Row]:
    for name, (peer, make, (unit, *sizes)) in TOOLS.items():
        for size in sizes:
            yield Row(f"tool {name} {size} {unit}", peer, partial(make, size))
