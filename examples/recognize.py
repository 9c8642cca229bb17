"""Train a speech recognizer from audio files and their transcripts.

    python -m examples.recognize FOLDER OUTPUT
    harken transcribe --model OUTPUT recording.wav

FOLDER holds train.csv and, optionally, test.csv. A row is an audio file, relative to the table,
and its text. Frames are samples.

It is a CTC model or, with --transducer, a transducer that streams.

--fsdd first writes both tables for the Free Spoken Digit Dataset (Jackson et al., CC BY-SA 4.0):
the folder "recordings" of https://github.com/Jakobovski/free-spoken-digit-dataset.
"""

import io
from pathlib import Path

import jiwer
import sentencepiece
import torch

import harken
from examples import recipe, tables

MELS, DIM, TOKENS = 40, 96, 128
# Frames of 40 ms.
WINDOW = harken.Window.chunked(16, left_chunks=4)


def train_tokenizer(texts):
    """SentencePiece's unknown piece, number 0, serves as the blank."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        vocab_size=TOKENS,
        hard_vocab_limit=False,
        model_type="bpe",
        character_coverage=1.0,
        normalization_rule_name="identity",
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def build(tokenizer, sample_rate, transducer=False):
    kind = harken.TransducerRecognizer if transducer else harken.CTCRecognizer
    sizes = {"dim": DIM, "num_layers": 2, "num_heads": 4, "kernel_size": 15}
    return kind(
        frontend=torch.nn.Sequential(
            harken.LogMel(sample_rate=sample_rate, num_mels=MELS),
            harken.BatchNorm(MELS),
            harken.SpecAugment(band_width=MELS // 6),
            harken.ConvolutionalSubsampling(input_dim=MELS, dim=DIM, channels=32),
        ),
        encoder=harken.ConformerEncoder(**sizes, window=WINDOW if transducer else None),
        vocab_size=tokenizer.vocab_size(),
        tokenizer=tokenizer,
        sample_rate=sample_rate,
    )


def encode(model, rows):
    """Return (samples, tokens) items."""
    items = []
    for row in rows:
        tokens = model.tokenizer.encode(row.text, add_special_tokens=False).ids
        if (spelled := model.tokenizer.decode(tokens)).split() != row.text.split():
            raise SystemExit(
                f"{row.place}: the tokenizer turns {row.text!r} into {spelled!r}. "
                "Write the text as the model does, in its case and its alphabet"
            )
        items.append((row.samples(model.sample_rate), tokens))
    return items


def loss(model, samples, tokens):
    if isinstance(model, harken.Transducer):
        return harken.transducer_loss(model(samples, targets=tokens), skip_impossible=True)
    return harken.ctc_loss(model(samples), tokens, blank=model.blank, skip_impossible=True)


def report(model, rows):
    if rows:
        sounds = ((row.samples(model.sample_rate), model.sample_rate) for row in rows)
        heard = [transcript.text for transcript in model.transcribe_each(sounds)]
        error = jiwer.wer([row.text for row in rows], heard)
        print(f"Word error on {len(rows)} test recordings: {error:.1%}")


def report_streamed(model, rows):
    """Push each recording a tenth of a second at a time."""
    captions, heard = harken.Captions(model), []
    for row in rows:
        parts = row.samples(model.sample_rate).split(model.sample_rate // 10)
        heard.append("".join(map(captions.push, parts)) + captions.flush())
    print(f"Streamed: {jiwer.wer([row.text for row in rows], heard):.1%}")


def parse(parser, arguments):
    """Return the settings, and the rows to train and to test on."""
    parser.add_argument("--train", default="train.csv", help="the table in the folder to train on")
    parser.add_argument("--test", help="the table to test on; by default test.csv, if it exists")
    settings = vars(parser.parse_args(arguments))
    folder, train, test = (settings.pop(name) for name in ("folder", "train", "test"))
    if recordings := settings.pop("fsdd", None):
        tables.write_digits(recordings, folder / train, folder / (test or "test.csv"))
    test = test or ((folder / "test.csv").exists() and "test.csv")
    return settings, tables.read(folder / train), tables.read(folder / test) if test else []


def main(arguments=None):
    parser = recipe.options(__doc__, epochs=25, max_frames=100_000, learning_rate=2e-3)
    parser.add_argument("--sample-rate", type=int, default=16_000, help="the model's, in hertz")
    parser.add_argument("--fsdd", type=Path, help="write the tables for these spoken digits")
    parser.add_argument("--transducer", action="store_true", help="train one, instead of CTC")
    settings, train, test = parse(parser, arguments)

    torch.manual_seed(0)
    tokenizer, transducer = train_tokenizer(row.text for row in train), settings.pop("transducer")
    model = build(tokenizer, settings.pop("sample_rate"), transducer)
    recipe.fit(model, loss, encode(model, train), **settings)
    report(model, test)
    if transducer and test:
        report_streamed(model, test)


if __name__ == "__main__":
    main()
