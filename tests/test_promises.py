"""Every public module keeps every promise that applies to it."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

import harken as h
from harken.testing.promises import CHECKS

SIZES = {"dim": 8, "num_layers": 1, "num_heads": 2}
SCHEMES = ["relative", "rotary", "sinusoidal", "learned", None]
attention = partial(h.MultiHeadAttention, dim=8, num_heads=2)
feed_forward = partial(h.FeedForward, dim=8)


def frames(length):
    return torch.randn(length, 8)


def with_memory(length):
    return {"x": frames(length), "memory": frames(length * 3 // 2)}


class Case(NamedTuple):
    module: nn.Module
    inputs: object = frames
    skipped: tuple = ()


torch.manual_seed(0)
CASES = [
    *(Case(attention(positions=scheme), with_memory) for scheme in SCHEMES),
    *(Case(h.ConformerEncoder(**SIZES, positions=scheme)) for scheme in SCHEMES),
    Case(h.ConformerEncoder(**SIZES, window=h.Window.chunked(4, 1), layer_drop=0.5)),
    Case(h.TransformerEncoder(**SIZES)),
    Case(h.TransformerEncoder(**SIZES, norm_first=False, window=h.Window(3, 2))),
    Case(attention(dropout=0.1)),
    Case(feed_forward()),
    Case(h.DepthwiseConvolution(dim=8, kernel_size=4, causal=True)),
    Case(h.ConformerConvolution(dim=8, norm="batch")),
    Case(h.ConvolutionalSubsampling(input_dim=8, dim=4, factor=8)),
    Case(h.Stack([feed_forward(), attention()])),
    Case(h.TransformerEncoder(**SIZES).blocks[0]),
    Case(h.ConformerEncoder(**SIZES).blocks[0]),
    Case(
        h.CTCModel(
            frontend=h.ConvolutionalSubsampling(input_dim=8, dim=8),
            encoder=h.ConformerEncoder(**SIZES),
            vocab_size=5,
        )
    ),
]
BASES = {h.SequenceModule, h.CrossModule, h.ResizingModule, h.Positions}


@pytest.mark.parametrize("case", CASES, ids=lambda case: type(case.module).__name__)
def test_keeps_the_promises(case):
    report = h.testing.check(case.module, inputs=case.inputs)
    assert report.passed == [name for name in CHECKS if name not in case.skipped]
    assert tuple(report.skipped) == case.skipped


def test_every_public_module_has_a_case():
    public = (getattr(h, name) for name in h.__all__)
    classes = {x for x in public if isinstance(x, type) and issubclass(x, nn.Module)} - BASES
    takes_batches = {x for x in classes if issubclass(x, tuple(BASES - {h.Positions}))}
    assert takes_batches <= {type(case.module) for case in CASES}
    assert classes <= {type(part) for case in CASES for part in case.module.modules()}
