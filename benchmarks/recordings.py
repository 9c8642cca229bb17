"""How transcripts hold under silence, noise and faintness, and what a list of phrases does.

    python -m benchmarks.recordings FOLDER nvidia/parakeet-tdt-0.6b-v3

FOLDER is as for benchmarks.checkpoints, with a phrases.tsv: NAME, and as JSON lists the rare words
of that file and its phrases (Le et al., 2021). The model runs in int8.
"""

import argparse
import json
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import jiwer
import torch
from whisper_normalizer.english import EnglishTextNormalizer

import harken
from benchmarks.harness import machine

RATE = 16_000
normalize = EnglishTextNormalizer()
FILLS = {
    "zeros": torch.zeros,
    "noise at -60 dBFS": lambda n: 1e-3 * torch.randn(n),
    "hum": lambda n: 0.02 * (torch.arange(n).double() * 2 * torch.pi * 50 / RATE).sin().float(),
}


def table(path: Path) -> dict[str, list[str]]:
    rows = (line.split("\t") for line in path.read_text("utf-8").splitlines())
    return {name: cells for name, *cells in rows}


def in_pairs(texts: list[str]) -> list[str]:
    return [" ".join(texts[n : n + 2]) for n in range(0, len(texts), 2)]


def percent(said: list[str], heard: list[str]) -> str:
    return f"{100 * jiwer.wer([*map(normalize, said)], [*map(normalize, heard)]):.2f}"


def surroundings(model: Any, sounds: list[torch.Tensor], said: list[str]) -> None:
    def hear(items: list[torch.Tensor], **options: Any) -> list[str]:
        return [result.text for result in model.transcribe(items, sample_rate=RATE, **options)]

    def filled(pair: list[torch.Tensor], fill: Any) -> torch.Tensor:
        gaps = [fill(round(rng.uniform(0, 25) * RATE)) for _ in range(3)]
        return torch.cat([gaps[0], pair[0], gaps[1], *pair[1:], gaps[2]])

    rng, pairs = random.Random(0), [sounds[n : n + 2] for n in range(0, len(sounds), 2)]
    clean = in_pairs(hear(sounds))
    cases = {
        "As it is": lambda: clean,
        "As it is, `vad=False`": lambda: in_pairs(hear(sounds, vad=False)),
        "50 dB fainter": lambda: in_pairs(hear([x / 10**2.5 for x in sounds])),
        "The second of two 40 dB fainter": lambda: hear(
            [torch.cat([a, b / 100]) for a, b in pairs]
        ),
    }
    for name, fill in FILLS.items():
        cases[f"Up to 25 s of {name} around and between two"] = lambda fill=fill: hear(
            [filled(pair, fill) for pair in pairs]
        )
    print("\n| Sound | WER, % | Words changed, % |\n| --- | ---: | ---: |")
    for name, case in cases.items():
        heard = case()
        print(
            f"| {name} | {percent(in_pairs(said), heard)} | {percent(clean, heard)} |", flush=True
        )


def errors(said: str, heard: str, rare: set[str]) -> Counter[bool]:
    """By whether the word that is wrong, or is inserted, is rare."""
    found, counts = jiwer.process_words(normalize(said), normalize(heard)), Counter[bool]()
    for chunk in found.alignments[0]:
        words = found.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
        if chunk.type == "insert":
            words = found.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
        counts.update(word in rare for word in words if chunk.type != "equal")
    return counts


def phrases(model: Any, sounds: list[torch.Tensor], said: list[str], lists: list[Any]) -> None:
    rng, words = random.Random(0), sorted({word for _, listed in lists for word in listed})
    counts, seconds = (
        {n: Counter[bool]() for n in ("None", "Own", "Own and 1,000 more")},
        Counter[str](),
    )
    for sound, text, (rare, listed) in zip(sounds, said, lists, strict=True):
        for name, given in zip(counts, ([], listed, listed + rng.sample(words, 1000)), strict=True):
            start = time.perf_counter()
            (result,) = model.transcribe((sound, RATE), phrases=given)
            seconds[name] += time.perf_counter() - start
            counts[name] += errors(text, result.text, set(normalize(" ".join(rare)).split()))
    print(
        "\n| Phrases | Errors on rare words | Other errors | Time |\n| --- | ---: | ---: | ---: |"
    )
    for name, count in counts.items():
        print(
            f"| {name} | {count[True]} | {count[False]} | {seconds[name] / seconds['None']:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name")
    parser.add_argument("--only", choices=("surroundings", "phrases"))
    options = parser.parse_args()
    transcripts, model = (
        table(options.folder / "transcripts.tsv"),
        harken.quantize(harken.load(options.name)),
    )
    sounds = [harken.read_audio(options.folder / f"{name}.flac") for name in transcripts]
    said = [text for (text,) in transcripts.values()]
    print(machine())
    torch.manual_seed(0)
    if options.only != "phrases":
        surroundings(model, sounds, said)
    if options.only != "surroundings":
        lists = table(options.folder / "phrases.tsv")
        phrases(model, sounds, said, [[*map(json.loads, lists[name])] for name in transcripts])


if __name__ == "__main__":
    main()
