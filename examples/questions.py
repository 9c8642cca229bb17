"""Classify questions by the kind of answer that they ask for, from random embeddings.

    python examples/questions.py FOLDER

The data is TREC (Li and Roth, 2002), from https://cogcomp.seas.upenn.edu/Data/QA/QC/. Save
train_5500.label as train.txt and TREC_10.label as test.txt. A line is "COARSE:fine question".
Those files are Latin-1. For files of your own in UTF-8, pass --encoding utf-8-sig.
"""

import argparse
import copy
import random
import re
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.progress import track

import harken

UNKNOWN, DIM, BATCH = 0, 128, 32


def read(path, encoding="latin-1"):
    """Return (words, coarse class) pairs."""
    questions = []
    for number, line in enumerate(path.read_text(encoding).split("\n"), 1):
        if match := re.fullmatch(r"([A-Z]+):\S+\s+(.+)", line.strip()):
            questions.append((match[2].lower().split(), match[1]))
        elif line.strip():
            raise SystemExit(
                f"{path}, line {number}: expected 'COARSE:fine question', got {line[:40]!r}. "
                f"If the file is not {encoding}, pass --encoding, such as utf-8-sig or utf-16"
            )
    if not questions:
        raise SystemExit(f"{path} holds no questions")
    return questions


def collate(questions, vocabulary, classes):
    tokens = [torch.tensor([vocabulary.get(w, UNKNOWN) for w in words]) for words, _ in questions]
    return harken.pack(tokens), torch.tensor([classes.index(label) for _, label in questions])


@torch.no_grad()
def evaluate(model, tokens, labels):
    return (model.eval()(tokens).argmax(1) == labels).float().mean().item()


def train(questions, classes, epochs):
    """Return the model at its best epoch on a held-out tenth, its vocabulary and that accuracy."""
    random.seed(0)
    torch.manual_seed(0)
    questions, cut = random.sample(questions, len(questions)), max(len(questions) // 10, 1)
    held_out, training = questions[:cut], questions[cut:]
    # Words that occur once stay unknown, so that the model learns what to do with new ones.
    counts = Counter(word for words, _ in training for word in words)
    vocabulary = {word: i for i, word in enumerate((w for w in counts if counts[w] > 1), 1)}
    model = harken.Classifier(
        frontend=harken.Embedding(vocab_size=len(vocabulary) + 1, dim=DIM, dropout=0.4),
        encoder=harken.RecurrentEncoder(hidden_dim=DIM, bidirectional=True),
        pooling="max",
        dropout=0.5,
        num_classes=len(classes),
    )
    starts = range(0, len(training), BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * len(starts))
    best, best_accuracy = model, -1.0
    for _ in track(range(epochs), description="Training", transient=True):
        model.train()
        random.shuffle(training)
        for start in starts:
            tokens, labels = collate(training[start : start + BATCH], vocabulary, classes)
            loss = F.cross_entropy(model(tokens), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        accuracy = evaluate(model, *collate(held_out, vocabulary, classes))
        if accuracy >= best_accuracy:
            best, best_accuracy = copy.deepcopy(model), accuracy
    return best, vocabulary, best_accuracy


def main(folder, encoding="latin-1", epochs=15):
    questions, test = read(folder / "train.txt", encoding), read(folder / "test.txt", encoding)
    classes = sorted({label for _, label in questions})
    if strays := {label for _, label in test} - set(classes):
        raise SystemExit(f"test.txt has classes that train.txt lacks: {sorted(strays)}")
    model, vocabulary, held_out = train(questions, classes, epochs)
    accuracy = evaluate(model, *collate(test, vocabulary, classes))
    print(f"{held_out:.1%} on held-out questions, {accuracy:.1%} on test")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds train.txt and test.txt")
    parser.add_argument("--encoding", default="latin-1", help="by default that of TREC's files")
    main(**vars(parser.parse_args()))
