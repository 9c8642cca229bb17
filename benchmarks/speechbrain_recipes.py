"""Three of SpeechBrain's LibriSpeech recipes, shrunk, trained on digits, converted and compared.

    python -m benchmarks.speechbrain_recipes RECIPES FSDD FOLDER

RECIPES is recipes/LibriSpeech/ASR in SpeechBrain's repository, and FSDD holds the recordings of the
Free Spoken Digit Dataset. An utterance is a string of one speaker's digits. FOLDER keeps the test
files and the trained weights, which take some minutes at first.
"""

import argparse
import random
import re
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import jiwer
import sentencepiece
import soundfile
import torch
import torch.nn.functional as F
from hyperpyyaml import load_hyperpyyaml
from speechbrain.inference.ASR import EncoderDecoderASR
from speechbrain.lobes.models.transformer.TransformerASR import EncoderWrapper
from speechbrain.nnet.containers import LengthsCapableSequential
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import harken
from examples.tables import DIGITS

RATE, PIECES, STEPS = 16_000, 48, 500
SIZES = {"d_model": 96, "nhead": 4, "num_encoder_layers": 2}
TRANSFORMER_LM = {"lm_model": {"d_model": 48, "nhead": 4, "num_encoder_layers": 2, "d_ffn": 96}}
RECIPES = {
    "transformer/hparams/conformer_small": {"d_ffn": 384, "num_decoder_layers": 1} | TRANSFORMER_LM,
    "transformer/hparams/branchformer_large": {"csgu_linear_units": 384, "num_decoder_layers": 1}
    | {"csgu_kernel_size": 7}
    | TRANSFORMER_LM,
    "transducer/hparams/conformer_transducer": {"d_ffn": 384, "joint_dim": 96, "dec_dim": 64}
    | {"lm_model": {"rnn_neurons": 64, "dnn_neurons": 32}},
}


def utterances(fsdd: Path, test: bool, most: int) -> Callable[[], tuple[Tensor, str]]:
    """Draws a string of up to ``most`` digits. Recordings 0 to 4 are the test set."""
    rng, speakers = random.Random(test), dict[str, list[tuple[Tensor, str]]]()
    for path in sorted(fsdd.glob("*.wav")):
        digit, speaker, index = path.stem.split("_")
        if (int(index) < 5) == test:
            speakers.setdefault(speaker, []).append(
                (harken.read_audio(path, RATE), DIGITS[int(digit)])
            )

    def draw() -> tuple[Tensor, str]:
        sounds, words = zip(
            *rng.sample(rng.choice([*speakers.values()]), rng.randint(1, most)), strict=True
        )
        return torch.cat(sounds), " ".join(words)

    return draw


def padded(sounds: list[Tensor]) -> tuple[Tensor, Tensor]:
    x = pad_sequence(sounds, batch_first=True)
    return x, torch.tensor([len(sound) / x.shape[1] for sound in sounds])


def loss(recipe: Any, frames: Tensor, lengths: Tensor, tokens: list[list[int]]) -> Tensor:
    """The recipe's losses, and that of its language model."""
    bos, eos = recipe["bos_index"], recipe["eos_index"]
    inputs = pad_sequence([torch.tensor([bos, *t]) for t in tokens], True)
    targets = pad_sequence([torch.tensor([*t, eos]) for t in tokens], True, -100)
    sizes, language = (lengths * frames.shape[1]).round().long(), recipe["lm_model"](inputs)
    if "Tjoint" in recipe:
        memory = recipe["proj_enc"](recipe["enc"](frames, lengths))
        predictions = recipe["proj_dec"](recipe["dec"](recipe["emb"](inputs))[0])
        sides = harken.pack(memory, sizes), harken.pack(predictions, [len(t) + 1 for t in tokens])
        joiner = nn.Sequential(recipe["Tjoint"].nonlinearity, recipe["transducer_lin"])
        own = harken.transducer_loss(harken.join(*sides, tokens, joiner=joiner))
        marks, language = recipe["proj_ctc"](memory), language[0]
    else:
        memory, states = recipe["Transformer"](frames, inputs, lengths)
        own, marks = (
            F.cross_entropy(recipe["seq_lin"](states).mT, targets),
            recipe["ctc_lin"](memory),
        )
    ctc = harken.ctc_loss(marks, tokens, sizes, skip_impossible=True)
    return 0.7 * own + 0.3 * ctc + F.cross_entropy(language.mT, targets)


def train(recipe: Any, modules: nn.Module, fsdd: Path) -> None:
    draw, optimizer = utterances(fsdd, False, 6), torch.optim.AdamW(modules.parameters())
    steps = STEPS * (3 if "Tjoint" in recipe else 1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for step in range(steps):
        sounds, texts = zip(*(draw() for _ in range(8)), strict=True)
        x, lengths = padded(list(sounds))
        features = recipe["normalize"](recipe["compute_features"](x), lengths, epoch=step // 5)
        loss(
            recipe, recipe["CNN"](features), lengths, recipe["tokenizer"].encode(list(texts))
        ).backward()
        nn.utils.clip_grad_norm_(modules.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def recognizers(name: str, recipes: Path, fsdd: Path, folder: Path, vocab: int) -> dict[str, Any]:
    """SpeechBrain's model, with the recipe's searches for validation and for testing."""
    settings = SIZES | RECIPES[name] | {"data_folder": "", "output_folder": str(folder)}
    settings["output_neurons"] = vocab
    with (recipes / f"{name}.yaml").open() as file:
        recipe = load_hyperpyyaml(file, settings)
    recipe["tokenizer"].load(str(folder / "digits.model"))
    modules = nn.ModuleList([recipe["model"], recipe["lm_model"]])
    norm, weights = recipe["normalize"], folder / f"{Path(name).name}-{vocab}.pt"
    if not weights.exists():
        train(recipe, modules.train(), fsdd)
        torch.save([modules.state_dict(), norm.glob_mean, norm.glob_std], weights)
    state, norm.glob_mean, norm.glob_std = torch.load(weights)
    modules.eval().load_state_dict(state)
    layers = [recipe[key] for key in ("compute_features", "normalize", "CNN")]
    if transducer := "Tjoint" in recipe:
        layers, searches = (
            [*layers, recipe["enc"], recipe["proj_enc"]],
            ("Greedysearcher", "Beamsearcher"),
        )
    else:
        layers, searches = (
            [*layers, EncoderWrapper(recipe["Transformer"])],
            ("valid_search", "test_search"),
        )
    shared = {"tokenizer": recipe["tokenizer"], "transducer_beam_search": transducer}
    encoder = LengthsCapableSequential(*layers)
    return {
        stage: EncoderDecoderASR({"encoder": encoder, "decoder": recipe[search]}, shared)
        for stage, search in zip(("validation", "test"), searches, strict=True)
    }


def by_speechbrain(peer: Any, files: list[Path], size: int) -> list[str]:
    sounds = [peer.load_audio(str(file)) for file in files]
    order, texts = sorted(range(len(files)), key=lambda n: len(sounds[n])), {}
    for first in range(0, len(files), size):
        batch = order[first : first + size]
        heard, _ = peer.transcribe_batch(*padded([sounds[n] for n in batch]))
        texts |= zip(batch, heard, strict=True)
    return [texts[n] for n in range(len(files))]


def timed(function: Callable[[], Any], rounds: int) -> tuple[float, Any]:
    times = []
    for _ in range(rounds):
        start, result = time.perf_counter(), function()
        times.append(time.perf_counter() - start)
    return min(times), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("recipes", "fsdd", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", default="", help="a pattern for a recipe's name and search")
    parser.add_argument("--vocab", type=int, default=PIECES, help="the recipes have 1000 and 5000")
    parser.add_argument("--files", type=int, default=48, help="how many to transcribe")
    recipes, fsdd, folder, only, vocab, count = vars(parser.parse_args()).values()
    folder.mkdir(exist_ok=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(DIGITS),
        model_prefix=folder / "digits",
        vocab_size=vocab,
        user_defined_symbols=[f"<unused{n}>" for n in range(vocab - PIECES)],
        model_type="bpe",
        minloglevel=2,
    )
    draw, files, texts = utterances(fsdd, True, 12), [], []
    for index in range(count):
        sound, text = draw()
        soundfile.write(file := folder / f"{index}.wav", sound, RATE, "FLOAT")
        files.append(file)
        texts.append(text)
    print(
        "| Recipe | Search | Same text | WER | int8 | harken, s | Alone | Batches of 16 | int8, s |"
    )
    for name, stage in product(RECIPES, ("validation", "test")):
        if re.search(only, f"{name} {stage}"):
            peer = recognizers(name, recipes, fsdd, folder, vocab)[stage]
            ours, rounds = harken.convert(peer), 2 if stage == "validation" else 1
            models = harken.freeze(ours), harken.quantize(ours)
            (seconds, heard), (quick, rounded) = (
                timed(partial(m.transcribe, files), 3) for m in models
            )
            alone, expected = timed(partial(by_speechbrain, peer, files, 1), rounds)
            batched, _ = timed(partial(by_speechbrain, peer, files, 16), rounds)
            same = sum(a.text == b for a, b in zip(heard, expected, strict=True))
            errors = (f"{jiwer.wer(texts, [r.text for r in rs]):.1%}" for rs in (heard, rounded))
            ratios = (f"{peers / seconds:.1f}x" for peers in (alone, batched))
            cells = Path(name).name, stage, f"{same}/{count}", *errors, f"{seconds:.2f}", *ratios
            print("|", " | ".join(cells), f"| {quick:.2f} |", flush=True)


if __name__ == "__main__":
    main()
