"""Compare a converted module on a ragged batch with its peer on each unpadded item."""

import random

import torch
from torch.testing import assert_close

import harken

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def sweep(count, **choices):
    """Seeded draws of options, in which every choice occurs."""
    rng = random.Random(0)
    columns = {
        name: rng.sample((values * count)[:count], count) for name, values in choices.items()
    }
    return [{name: column[row] for name, column in columns.items()} for row in range(count)]


def frames(*lengths, dim=16):
    return [torch.randn(length, dim, requires_grad=True) for length in lengths]


def assert_matches(ours, peer, **inputs):
    """Outputs and input gradients. ``ours`` takes `Packed` batches, ``peer`` batches of one."""
    actual = ours(**{name: harken.pack(items) for name, items in inputs.items()})
    actual = actual.unbind() if isinstance(actual, harken.Packed) else list(actual)
    expected = [peer(*(x[None] for x in item))[0] for item in zip(*inputs.values(), strict=True)]
    assert_close(actual, expected, **CLOSE)
    if sources := [x for items in inputs.values() for x in items if x.requires_grad]:
        assert_close(gradients(actual, sources), gradients(expected, sources), **CLOSE)


def gradients(outputs, sources):
    loss = sum(y.sin().sum() for y in outputs)
    return torch.autograd.grad(loss, sources, materialize_grads=True)


def future(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)
