"""Recognise activities from a phone's two motion sensors: each alone, then by late fusion.

    python examples/activities.py FOLDER

The data is "Smartphone-Based Recognition of Human Activities and Postural Transitions"
(Reyes-Ortiz et al., 2015, non-commercial), from the UCI Machine Learning Repository. Cut its raw
signals into their labelled segments, and save its two sets of subjects as train.npz and test.npz:
"accelerometer" and "gyroscope" are the segments end to end, [frames, 3], and "lengths", "labels"
(from 0) and "subjects" have one entry per segment.
"""

import argparse
import copy
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from rich.progress import track

import harken

SENSORS = ("accelerometer", "gyroscope")
STACK, DIM, BATCH = 5, 64, 16


class Segment(NamedTuple):
    signals: dict[str, torch.Tensor]
    label: int
    subject: int


def read(path):
    """Five readings make one frame, a tenth of a second."""
    with np.load(path) as data:
        lengths, labels, subjects = (data[k].tolist() for k in ("lengths", "labels", "subjects"))
        signals = {name: torch.from_numpy(data[name]).float().split(lengths) for name in SENSORS}
    return [
        Segment({name: stack(signals[name][index]) for name in SENSORS}, label, subject)
        for index, (label, subject) in enumerate(zip(labels, subjects, strict=True))
    ]


def stack(x):
    return x[: len(x) // STACK * STACK].reshape(-1, 3 * STACK)


def collate(segments):
    inputs = {name: harken.pack([s.signals[name] for s in segments]) for name in SENSORS}
    return inputs, torch.tensor([s.label for s in segments])


def build_encoder():
    return harken.PooledEncoder(
        frontend=torch.nn.Sequential(
            harken.Convolution(dim=3 * STACK, output_dim=DIM, kernel_size=5),
            harken.BatchNorm(DIM),
            torch.nn.ReLU(),
        ),
        encoder=harken.RecurrentEncoder(input_dim=DIM, hidden_dim=DIM // 2, bidirectional=True),
    )


@torch.no_grad()
def evaluate(model, segments):
    """Return the accuracy and the loss."""
    inputs, labels = collate(segments)
    logits = model.eval()(inputs)
    return (logits.argmax(1) == labels).float().mean().item(), F.cross_entropy(logits, labels)


def train(sensors, segments, epochs):
    """Return the model at its best epoch on every fifth subject, and its accuracy there."""
    random.seed(0)
    torch.manual_seed(0)
    aside = sorted({s.subject for s in segments})[::5]
    held_out = [s for s in segments if s.subject in aside]
    training = [s for s in segments if s.subject not in aside]
    model = harken.LateFusion(
        encoders={name: build_encoder() for name in sensors},
        num_classes=1 + max(s.label for s in segments),
        modality_dropout=harken.ModalityDropout(p=0.2),
    )
    starts = range(0, len(training), BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs * len(starts))
    history = []
    for _ in track(range(epochs), description=" + ".join(sensors), transient=True):
        model.train()
        random.shuffle(training)
        for start in starts:
            inputs, labels = collate(training[start : start + BATCH])
            loss = F.cross_entropy(model(inputs), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
        history.append((*evaluate(model, held_out), copy.deepcopy(model)))
    accuracy, _, best = min(history, key=lambda epoch: epoch[1])
    return best, accuracy


def main(folder, epochs=30):
    segments, test = read(folder / "train.npz"), read(folder / "test.npz")
    for sensors in (SENSORS[:1], SENSORS[1:], SENSORS):
        model, held_out = train(sensors, segments, epochs)
        accuracy, _ = evaluate(model, test)
        print(f"{' + '.join(sensors)}: {held_out:.1%} on held-out subjects, {accuracy:.1%} on test")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds train.npz and test.npz")
    main(parser.parse_args().folder)
