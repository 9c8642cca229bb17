"""Learn to pronounce words: grapheme-to-phoneme, with either of two decoders.

    python -m examples.pronounce FOLDER OUTPUT --decoder location

FOLDER holds train.txt, dev.txt and test.txt, where a line is a word and then its phonemes. Frames
are letters. The data is CMUdict 0.7b (BSD) in CNTK's split: cmudict-0.7b.train-dev-20-21,
.train-dev-1-21 and .test, from Examples/SequenceToSequence/CMUDict/Data in
https://github.com/microsoft/CNTK.
"""

import json
import re

import torch
import torch.nn.functional as F

import harken
from examples import recipe

EDGE, UNKNOWN, DIM = 0, 0, 128  # One token both starts and ends a pronunciation.


def read(path):
    """Return each word's pronunciations."""
    words = {}
    for number, line in enumerate(recipe.read_text(path).split("\n"), 1):
        # CMUdict has comments of two kinds, and numbers a word's variants as in READ(1).
        if len(fields := re.sub(r"^;;;.*|\s#.*", "", line).split()) == 1:
            raise SystemExit(f"{path}, line {number}: expected a word and phonemes, got {line!r}")
        if fields:
            words.setdefault(re.sub(r"(?<=.)\(\d+\)$", "", fields[0]).upper(), []).append(
                fields[1:]
            )
    if not words:
        raise SystemExit(f"{path} holds no words")
    return words


def build(decoder, letters, phonemes):
    if decoder == "transformer":
        sizes = {"dim": DIM, "num_heads": 4, "dropout": 0.0}
        encoder = harken.TransformerEncoder(num_layers=3, **sizes)
        decoder = harken.TransformerDecoder(num_layers=2, **sizes)
    else:
        encoder = harken.RecurrentEncoder(
            input_dim=DIM, hidden_dim=96, num_layers=2, bidirectional=True
        )
        attention = harken.LocationAwareAttention(dim=192, attention_dim=48, kernel_size=7)
        decoder = harken.RecurrentDecoder(dim=192, input_dim=48, attention=attention)
    source = harken.Embedding(vocab_size=len(letters), dim=DIM)
    return harken.SequenceToSequence(
        source=source, encoder=encoder, decoder=decoder, vocab_size=len(phonemes)
    )


def spell(word, letters):
    return torch.tensor([letters.index(c) if c in letters else UNKNOWN for c in word])


def loss(model, words, targets):
    # Targets begin with EDGE, so in a packed batch the next item's start is this one's end.
    logits = model(words, targets=targets)
    return F.cross_entropy(logits.values, targets.values.roll(-1), label_smoothing=0.1)


def word_error(model, words, letters, phonemes):
    """Any of a word's pronunciations counts."""
    wrong, entries = 0, list(words.items())
    for start in range(0, len(entries), 256):
        batch = entries[start : start + 256]
        spellings = harken.pack([spell(word, letters) for word, _ in batch])
        results = model.generate(spellings, bos=EDGE, eos=EDGE, beams=3)
        for (_, listed), (best,) in zip(batch, results, strict=True):
            wrong += [phonemes[token] for token in best.tokens] not in listed
    return wrong / len(words)


def draw(model, word, letters, phonemes, picture):
    spelling = spell(word, letters)[None]
    tokens = model.generate(spelling, bos=EDGE, eos=EDGE, beams=3)[0][0].tokens
    with harken.record(model) as recording:
        model(spelling, targets=[[EDGE, *tokens]])
    *_, weights = recording.attention.values()  # The last attention reads the letters.
    said = [phonemes[token] for token in [*tokens, EDGE]]
    harken.plot.alignment(weights[0], queries=said, keys=word).savefig(picture)
    print(word, *said[:-1], f"is drawn in {picture}")


def main(arguments=None):
    parser = recipe.options(__doc__, epochs=8, max_frames=1500, learning_rate=3e-3)
    parser.add_argument("--decoder", choices=["transformer", "location"], default="transformer")
    parser.add_argument("--draw", type=str.upper, metavar="WORD", help="picture its alignment")
    settings = vars(parser.parse_args(arguments))
    folder, decoder, drawn = (settings.pop(name) for name in ("folder", "decoder", "draw"))
    train, dev, test = (read(folder / f"{name}.txt") for name in ("train", "dev", "test"))
    pairs = [(word, said) for word, listed in train.items() for said in listed]
    letters = ["<unknown>", *sorted({letter for word in train for letter in word})]
    phonemes = ["<edge>", *sorted({phoneme for _, said in pairs for phoneme in said})]
    items = [(spell(word, letters), [EDGE, *map(phonemes.index, said)]) for word, said in pairs]

    torch.manual_seed(0)
    model = build(decoder, letters, phonemes)
    recipe.fit(model, loss, items, **settings)
    symbols = json.dumps({"letters": letters, "phonemes": phonemes})
    (settings["output"] / "symbols.json").write_text(symbols)
    if drawn:
        draw(model, drawn, letters, phonemes, settings["output"] / "alignment.png")
    for name, words in (("dev", dev), ("test", test)):
        if new := {word: listed for word, listed in words.items() if word not in train}:
            error = word_error(model, new, letters, phonemes)
            print(f"Word error on {len(new)} {name} words that train.txt lacks: {error:.1%}")


if __name__ == "__main__":
    main()
