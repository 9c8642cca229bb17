"""No result holds other data than its own, and no batch outlives its last reference."""

import gc
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close

import harken
from tests import test_promises

PREPARE = [torch.nn.Module.eval, torch.nn.Module.bfloat16, harken.freeze, harken.quantize]


def assert_compact(*tensors):
    for x in tensors:
        assert pickle.loads(pickle.dumps(x.detach())).untyped_storage().nbytes() == x.nbytes


@pytest.mark.parametrize("prepare", PREPARE)
@torch.no_grad()
def test_a_models_logits_hold_no_other_inputs(prepare):
    encoder = harken.ConformerEncoder(dim=256, num_layers=1, num_heads=2, ffn_dim=64)
    model = prepare(harken.CTCModel(encoder=encoder, vocab_size=512))
    for frames in (40, 129, 397):
        x = torch.randn(1, frames, 256, dtype=model.head.bias.dtype)
        assert_compact(model(x)[0], model(harken.pack(x)).values)


@pytest.mark.parametrize("prepare", PREPARE)
def test_a_projection_of_a_slice_holds_none_of_the_next_rows(prepare):
    layer = prepare(harken.Linear(512, 512))
    x = torch.randn(400, 512, dtype=layer.bias.dtype)[:301]
    with torch.no_grad():
        assert_compact(layer(x))
    if layer.weight.requires_grad:
        y = layer(x.requires_grad_())
        assert_compact(y, *torch.autograd.grad(y.sum(), x))


@torch.no_grad()
def test_a_result_that_moved_to_shared_memory_is_read_there():
    layer = harken.freeze(harken.Linear(64, 64))
    y = layer(torch.randn(37, 64)).share_memory_().zero_()
    assert_close(layer(y), layer.bias.expand(37, -1))


@torch.no_grad()
def test_the_other_results_are_compact_too():
    x, window = torch.randn(2, 37, 8), harken.Window.causal()
    convolution = harken.Convolution(dim=8, kernel_size=3)
    live, stack = harken.stream(convolution, window=window), harken.Stack([convolution])
    assert_compact(*(live.push(x[:1]) for _ in range(2)))
    with harken.record(stack) as recording:
        stack(x[:1])
    assert_compact(recording.hidden["blocks.0"].values)
    assert_compact(*harken.RecurrentEncoder(hidden_dim=8).with_states(x)[1])
    decoder = harken.TransformerDecoder(dim=8, num_layers=1, num_heads=2).eval()
    for cache in (False, True):
        decoding = harken.Decoding(decoder, x, cache=cache)
        assert_compact(*(decoding.step(x[:, :1]) for _ in range(2)))
    assert_compact(harken.sinusoids(torch.arange(4), 3), harken.read_audio((x.flatten(), 8000)))


@pytest.mark.parametrize("case", test_promises.CASES, ids=lambda case: type(case.module).__name__)
def test_a_batch_is_freed_without_the_cycle_collector(case, monkeypatch):
    layouts, create = weakref.WeakSet(), harken.core.layout.Layout.__init__

    def watched(self, *args, **kwargs):
        layouts.add(self)
        create(self, *args, **kwargs)

    subject = harken.testing.subject.Subject(case.module, case.inputs)
    module, call = subject.module(), subject.batch(subject.items([150, 9, 70]))
    monkeypatch.setattr(harken.core.layout.Layout, "__init__", watched)
    gc.disable()
    try:
        module(**call)
        assert len(layouts) == 0
    finally:
        gc.enable()
