"""Work and memory follow the real frames, on any device. They are counted, never timed."""

import random
import weakref
from functools import partial

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import harken
from harken import ops
from tests import test_promises
from tests.runtime import test_decoding


def operations(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def utterances(count):
    """Frames of 40 ms, as in LibriSpeech: most last 12 to 17 s, and the others anything less."""
    rng = random.Random(count)
    spans = rng.choices([(300, 420), (35, 300)], [2, 1], k=count)
    return [rng.randint(*span) for span in spans]


@pytest.mark.parametrize(
    ("sizes", "limit"),
    [(utterances(16), 1.25), (utterances(64), 1.25), ([900, *range(30, 90), *range(30, 90, 2)], 2)],
)
@pytest.mark.parametrize("relative", [False, True])
def test_attention_off_the_cpu_hardly_pads(sizes, limit, relative):
    def attend(sizes):
        x = harken.pack([torch.empty(n, 4, 64, device="meta") for n in sizes])
        table = torch.empty(2 * max(sizes) + 1, 4, 64, device="meta")
        ops.attend(
            x,
            x,
            x,
            ops.Task(1.0, relative=ops.Relative(x.values, table, max(sizes)) if relative else None),
        )

    real = sum(n * n for n in sizes) * 4 * 64 * (8 if relative else 4)
    assert real <= operations(partial(attend, sizes)) < limit * real


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.peak, self._bytes, self._seen = 0, 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for x in pytree.tree_leaves(result):
            if isinstance(x, torch.Tensor) and id(storage := x.untyped_storage()) not in self._seen:
                self._seen.add(id(storage))
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self._bytes)
        return result

    def _free(self, key, size):
        self._seen.remove(key)
        self._bytes -= size


def assert_a_long_item_pads_no_others(make_call, long=2000, short=200):
    def peak(sizes):
        call = make_call(sizes)
        with PeakMemory() as memory, torch.no_grad():
            call()
        return memory.peak

    assert peak([long] + [20] * short) / max(peak([long]) + peak([20] * short), 1) < 3


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("case", test_promises.CASES, ids=lambda case: type(case.module).__name__)
def test_memory_with_one_long_item(case, device):
    module = harken.testing.subject.Subject(case.module, case.inputs).module().to(device)
    if isinstance(module, test_promises.Fusion):
        module = lambda x, memory, model=module.model: model({"a": x, "b": memory})  # noqa: E731
    # Recurrent layers take a step for each frame, which on the meta device is slow.
    steps = "Recurrent" in repr(case.module) or isinstance(
        module, harken.layers.alignment.StepAttention
    )

    def make_call(sizes):
        items = [case.inputs(n) for n in sizes]
        items = [item if isinstance(item, dict) else {"x": item} for item in items]
        return partial(
            module, **{k: harken.pack([x[k] for x in items]).to(device) for k in items[0]}
        )

    if not (steps and device == "meta"):
        assert_a_long_item_pads_no_others(make_call, long=600 if steps else 1300)


def test_ctc_loss_with_one_long_item():
    def make_call(sizes):
        logits = harken.pack([torch.randn(n, 30) for n in sizes])
        return partial(harken.ctc_loss, logits, [[1, 2] * (n // 10) for n in sizes])

    assert_a_long_item_pads_no_others(make_call)


def speller(decoder):
    model = harken.SequenceToSequence(
        encoder=harken.FeedForward(dim=8), decoder=decoder, vocab_size=9
    )
    torch.nn.init.constant_(model.head.bias[1], -99)
    return model.eval()


@pytest.mark.parametrize("name", ["rotary", "gru"])
def test_a_search_with_one_long_memory(name):
    model, scorers = (
        speller(test_decoding.CACHED[name]()),
        [harken.CTCPrefixScorer(torch.nn.Linear(8, 9))],
    )

    def make_call(sizes):
        x = harken.pack([torch.randn(n, 8) for n in sizes])
        return partial(model.generate, x, bos=0, eos=1, beams=2, max_length=3, scorers=scorers)

    assert_a_long_item_pads_no_others(make_call)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"positions": "relative"},
        {"feed_forward": harken.ConvolutionalFeedForward},
        {"feed_forward": lambda dim: harken.RecurrentEncoder(hidden_dim=dim)},
    ],
    ids=["plain", "relative", "convolution", "lstm"],
)
def test_four_times_the_tokens_take_under_five_times_the_work(options):
    model = speller(
        harken.TransformerDecoder(dim=128, memory_dim=8, num_layers=1, num_heads=2, **options)
    )
    search = partial(model.generate, torch.randn(1, 9, 8), bos=0, eos=1, beams=2)
    with torch.backends.mkldnn.flags(enabled=False):  # Its LSTM is not counted.
        few, many = (operations(partial(search, max_length=n)) for n in (20, 80))
    assert 3 * few < many < 5 * few
