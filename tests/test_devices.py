"""Modules and inputs are moved to a device: the one that --device names, or a simulated one."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from harken.testing.subject import Subject
from tests import simulated, test_promises
from tests.reference import randomized
from tests.runtime import test_decoding, test_streaming

SIZES = {"dim": 16, "num_layers": 2, "num_heads": 2}
CLOSE = {"atol": 2e-3, "rtol": 2e-3, "check_device": False}
each_case = pytest.mark.parametrize(
    "case", test_promises.CASES, ids=lambda case: type(case.module).__name__
)


class Device:
    def __init__(self, device, simulation):
        self.device, self._simulation = device, simulation

    def put(self, x):
        if not isinstance(x, nn.Module):
            return x.to(self.device)
        # Tied weights stay tied.
        weights = {
            id(p): nn.Parameter(p.detach().to(self.device), p.requires_grad) for p in x.parameters()
        }
        return copy.deepcopy(x, weights).to(self.device)

    @contextlib.contextmanager
    def waits(self):
        """List the reads and the blocking copies within the block."""
        found = []
        if self._simulation:
            self._simulation.reads = self._simulation.blocking_copies = found
            yield found
            self._simulation.reads, self._simulation.blocking_copies = [], []
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield found
            finally:
                torch.cuda.set_sync_debug_mode("default")
        found += [f"{w.filename}:{w.lineno}" for w in caught if "called a synch" in str(w.message)]


@pytest.fixture
def remote(device):
    if device.type != "cpu":
        yield Device(device, None)
        return
    with simulated.simulate() as simulation:
        yield Device(simulated.DEVICE, simulation)


def on_host(results):
    return [x.detach().cpu() for x in results]


@each_case
def test_outputs_and_gradients_equal_the_hosts(case, remote):
    subject = Subject(case.module, case.inputs)
    module, call = subject.module(), subject.batch(subject.items([5, 170, 0, 21, 9]))
    for part in module.modules():  # cuDNN differentiates a recurrent layer in training mode only.
        part.training = isinstance(part, nn.RNNBase)

    def results(module, call):
        outputs = module(**call)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if not (weights := [p for p in module.parameters() if p.requires_grad]):
            return on_host(outputs)
        loss = sum(y.sin().mean() for y in outputs if y.is_floating_point())
        return on_host([*outputs, *torch.autograd.grad(loss, weights, materialize_grads=True)])

    moved = {name: x if "lengths" in name else remote.put(x) for name, x in call.items()}
    assert_close(results(remote.put(module), moved), results(module, call), **CLOSE)


@each_case
def test_the_promises_hold_on_a_real_device(case, device):
    if device.type == "cpu":
        pytest.skip("it needs --device")
    module = copy.deepcopy(case.module).to(device)
    assert harken.testing.check(module, inputs=case.inputs, skip=["export"]).passed


@pytest.mark.parametrize("make", test_streaming.MODULES)
def test_a_stream_equals_the_hosts_offline_result_and_never_waits(make, remote):
    module, x = randomized(make(positions="learned")), torch.randn(2, 50, 8)
    live = harken.stream(remote.put(module), window=test_streaming.CHUNKED)
    pieces = remote.put(x).split(9, 1)
    with remote.waits() as waits:
        y = torch.cat([*map(live.push, pieces), live.flush()], 1)
    assert_close(y.cpu(), module(harken.pack(x), window=test_streaming.CHUNKED).padded(), **CLOSE)
    assert waits == []


@pytest.mark.parametrize(
    "name", ["relative", "learned", "local", "gru", "convolution", "lstm block"]
)
@pytest.mark.parametrize("beams", [1, 3])
def test_a_search_gives_the_hosts_tokens_and_waits_once_per_step(name, beams, remote):
    encoder = harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2)
    model = harken.SequenceToSequence(
        encoder=encoder, decoder=test_decoding.CACHED[name](), vocab_size=7
    )
    model.ctc, x, steps = nn.Linear(8, 7), torch.randn(3, 30, 8), []
    moved = remote.put(randomized(model.double()))
    nn.init.constant_(model.head.bias[1], -9), nn.init.constant_(moved.head.bias[1], -9)
    moved.head.register_forward_hook(lambda *_: steps.append(1))

    def search(model, x):
        scorers = [harken.CTCPrefixScorer(model.ctc)]
        results = model.generate(x, [30, 4, 17], bos=0, eos=1, beams=beams, scorers=scorers)
        return [best.tokens for (best,) in results]

    frames = remote.put(x.double())
    with remote.waits() as waits:
        tokens = search(moved, frames)
    assert tokens == search(model, x.double())
    assert len(steps) > 16
    assert len(waits) == len(steps) + 1, set(waits)  # The CTC scorer looks for NaN once.


@pytest.mark.parametrize(
    "encoder",
    [
        *(harken.ConformerEncoder(**SIZES, positions=p) for p in ("relative", "rotary", "learned")),
        harken.ConformerEncoder(**SIZES, window=harken.Window.chunked(4, 1), layer_drop=0.3),
        harken.BranchformerEncoder(**SIZES),
        harken.TransformerEncoder(**SIZES, attention=harken.HyperMixing),
        harken.Stack([harken.NystromAttention(dim=16, num_heads=2, num_landmarks=4)]),
        harken.Stack([harken.UtteranceNorm(), harken.ItemNorm(dim=16), harken.FeedForward(dim=16)]),
        harken.MultiHeadAttention(
            dim=16,
            num_heads=2,
            positions=test_promises.StoredRotaryPositions(frequencies=[1.0, 0.1]),
        ),
        harken.RecurrentEncoder(hidden_dim=8, input_dim=16, bidirectional=True),
    ],
    ids=lambda encoder: type(encoder).__name__,
)
def test_a_training_step_never_waits(encoder, remote):
    subsampling = harken.ConvolutionalSubsampling(input_dim=80, dim=16)
    source = nn.Sequential(harken.LogMel(), harken.SpecAugment(), subsampling)
    decoder = harken.TransformerDecoder(**SIZES)
    model = harken.SequenceToSequence(source=source, encoder=encoder, decoder=decoder, vocab_size=9)
    model, x = remote.put(model), remote.put(torch.randn(3, 9000))
    with remote.waits() as waits:
        model(x, [9000, 0, 4000], targets=[[1, 2, 3], [4], [5, 6]]).values.sum().backward()
    assert waits == []
    assert model.source[2].project.weight.grad.cpu().isfinite().all()


def test_the_count_sees_reads_and_blocking_copies(remote):
    with remote.waits() as waits:
        torch.tensor([1, 2], device=remote.device).tolist()
    assert len(waits) == 2


def test_masks_biases_and_maps_from_the_host(remote):
    layer = randomized(
        harken.MultiHeadAttention(dim=8, num_heads=2, positions="relative", zero_key=True)
    )
    x, mask, bias = torch.randn(4, 203, 8), torch.rand(4, 203, 203) > 0.3, torch.randn(203, 203)

    def results(layer, x):
        with harken.record(layer) as recording:
            y = layer(x, [7, 203, 30, 190], mask=mask, bias=bias)
        return on_host([y, recording.attention[""], layer(x, [7, 203, 30, 190], mask=mask)])

    assert_close(results(remote.put(layer), remote.put(x)), results(layer, x), **CLOSE)


def test_features_keep_their_precision_where_products_may_be_rounded(device):
    mel, tone = harken.LogMel(floor=2**-24), torch.arange(32_000.0).mul(0.3).sin()[None]
    expected = mel(tone.double())[0].float()
    torch.set_float32_matmul_precision("medium")
    try:
        for module in (mel, torch.compile(mel, fullgraph=True, backend="eager")):
            assert_close(module(tone.to(device))[0].cpu(), expected, atol=1e-3, rtol=0)
    finally:
        torch.set_float32_matmul_precision("highest")
