"""Published checkpoints from files to text, beside their usual runtimes.

    python -m benchmarks.checkpoints FOLDER nvidia/parakeet-ctc-0.6b

FOLDER holds NAME.flac files at 16 kHz and a transcripts.tsv of NAME, a tab and the text.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jiwer
import soundfile
import torch
import transformers
from whisper_normalizer.english import EnglishTextNormalizer

import harken
from benchmarks.harness import machine

Transcribe = Callable[[list[Path]], list[str]]

# Contenders take turns on groups of this many files, so that all meet the same machine.
GROUP = 20


def ours(name: str, prepare: Callable[[Any], Any]) -> Transcribe:
    model = prepare(harken.load(name))
    return lambda files: [result.text for result in model.transcribe(files)]


def one_by_one(name: str, tokens: Callable[[Any], Any]) -> Transcribe:
    processor = transformers.AutoProcessor.from_pretrained(name)

    @torch.inference_mode()
    def transcribe(file: Path) -> str:
        inputs = processor(soundfile.read(file)[0], sampling_rate=16_000, return_tensors="pt")
        special = {"skip_special_tokens": True} if "wav2vec2" not in name else {}
        return processor.batch_decode(tokens(inputs), **special)[0]

    return lambda files: [transcribe(file) for file in files]


def original(name: str) -> Transcribe:
    if "whisper" in name:
        model = transformers.WhisperForConditionalGeneration.from_pretrained(name).float()
        return one_by_one(name, lambda inputs: model.generate(**inputs, language="en"))
    if "tdt" in name:
        model = transformers.ParakeetForTDT.from_pretrained(name, dtype=torch.float32)
        return one_by_one(name, lambda inputs: model.generate(**inputs).sequences)
    model = transformers.AutoModelForCTC.from_pretrained(name, dtype=torch.float32)
    return one_by_one(name, lambda inputs: model(**inputs).logits.argmax(-1))


def onnx_runtime(name: str, folder: Path, int8: bool) -> Transcribe:
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic

    path = folder / "model.onnx"
    if not path.exists():
        model = transformers.AutoModelForCTC.from_pretrained(name, dtype=torch.float32)
        options = {"input_names": ["x"], "dynamic_axes": {"x": {1: "time"}}, "opset_version": 17}
        torch.onnx.export(model, (torch.randn(1, 500, 80),), str(path), dynamo=False, **options)
    if int8:
        options = {"per_channel": True, "weight_type": QuantType.QInt8}
        quantize_dynamic(path, path := folder / "int8.onnx", ["MatMul"], **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings)
    return one_by_one(
        name, lambda x: session.run(None, {"x": x.input_features.numpy()})[0].argmax(-1)
    )


def faster_whisper(name: str, folder: Path, compute_type: str) -> Transcribe:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    TransformersConverter(name, copy_files=["tokenizer.json"]).convert(str(folder), force=True)
    model = WhisperModel(
        str(folder), "cpu", compute_type=compute_type, cpu_threads=torch.get_num_threads()
    )
    options = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}

    def transcribe(file: Path) -> str:
        samples = soundfile.read(file, dtype="float32")[0]
        return "".join(part.text for part in model.transcribe(samples, **options)[0])

    return lambda files: [transcribe(file) for file in files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name")
    parser.add_argument("--only", default="", help="run the contenders with this in their name")
    options, normalize = parser.parse_args(), EnglishTextNormalizer()
    lines = (options.folder / "transcripts.tsv").read_text("utf-8").splitlines()
    names, said = zip(*(line.split("\t") for line in lines), strict=True)
    files, name = [options.folder / f"{name}.flac" for name in names], options.name
    with tempfile.TemporaryDirectory() as scratch:
        makers = {"transformers": partial(original, name)}
        if "parakeet-ctc" in name:
            makers["ONNX Runtime"] = partial(onnx_runtime, name, Path(scratch), False)
            makers["ONNX Runtime, int8"] = partial(onnx_runtime, name, Path(scratch), True)
        if "whisper" in name:
            makers["faster-whisper"] = partial(faster_whisper, name, Path(scratch), "float32")
            makers["faster-whisper, int8"] = partial(faster_whisper, name, Path(scratch), "int8")
        makers["harken, frozen"] = partial(ours, name, harken.freeze)
        makers["harken, int8"] = partial(ours, name, harken.quantize)
        contenders = {label: make() for label, make in makers.items() if options.only in label}
    for transcribe in contenders.values():  # Compiles kernels, and lays weights out.
        transcribe(files[:8])
    seconds, heard = dict.fromkeys(contenders, 0.0), {label: [] for label in contenders}
    for first in range(0, len(files), GROUP):
        for label, transcribe in contenders.items():
            start = time.perf_counter()
            heard[label] += transcribe(files[first : first + GROUP])
            seconds[label] += time.perf_counter() - start
    duration = sum(soundfile.info(file).duration for file in files)
    print(
        machine(), f"\n\n| {name} | Seconds of audio per second | WER, % |\n| --- | ---: | ---: |"
    )
    for label in contenders:
        error = jiwer.wer([*map(normalize, said)], [*map(normalize, heard[label])])
        print(f"| {label} | {duration / seconds[label]:.1f} | {100 * error:.2f} |")


if __name__ == "__main__":
    main()
