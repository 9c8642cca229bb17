import copy
import io
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import harken
from harken import Window
from tests.reference import randomized

SIZES = {"dim": 8, "num_layers": 2, "num_heads": 2}
CHUNKED = Window.chunked(4, 1)


class Difference(harken.SequenceModule):
    """A user's block that mixes frames: each frame less the one before, scaled."""

    def __init__(self, *, dim):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(dim))

    def compute(self, x, context):
        frames = context.with_history(self, x, 1)
        earlier = frames.values.roll(1, 0) * (frames.layout.positions > 0)[:, None]
        return context.without_history((frames - earlier) * self.gain, x.layout)


def with_a_users_block(dim):
    return harken.Stack([Difference(dim=dim), harken.ConformerConvolution(dim=dim, kernel_size=11)])


def recogniser(positions):
    return harken.CTCModel(
        frontend=harken.ConvolutionalSubsampling(input_dim=8, dim=8, factor=2),
        encoder=harken.ConformerEncoder(**SIZES, positions=positions, kernel_size=5),
        vocab_size=5,
    )


def mixed(positions):
    return harken.Stack(
        [
            harken.RecurrentEncoder(hidden_dim=8, num_layers=2),
            harken.MultiHeadAttention(dim=8, num_heads=2, positions=positions, value_kernel_size=3),
            nn.LayerNorm(8),
            harken.RecurrentEncoder(hidden_dim=8, cell="gru"),
            harken.ConvolutionalFeedForward(dim=8, padding="reflect"),
            *[Difference(dim=8)] * 2,
        ]
    )


MODULES = [
    partial(harken.TransformerEncoder, **SIZES),
    partial(harken.ConformerEncoder, **SIZES),
    partial(harken.ConformerEncoder, **SIZES, convolution=with_a_users_block),
    partial(harken.BranchformerEncoder, **SIZES, kernel_size=7),
    recogniser,
    mixed,
]


@settings(max_examples=120)
@given(
    make=st.sampled_from(MODULES),
    positions=st.sampled_from(["relative", "rotary", "sinusoidal", "learned", None]),
    window=st.builds(Window.chunked, st.integers(1, 9), st.none() | st.integers(0, 4)),
    cuts=st.lists(st.lists(st.integers(0, 25), min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_streamed_equals_offline(make, positions, window, cuts):
    """Item ``i`` joins at step ``i``, and each ends when its pieces run out."""
    module = randomized(make(positions=positions))
    live, items = harken.stream(module, window=window), [torch.randn(sum(c), 8) for c in cuts]
    pieces = [x.split(sizes) for x, sizes in zip(items, cuts, strict=True)]
    states, outputs = {}, [[] for _ in items]
    for step in range(8):
        if going := [i for i, sizes in enumerate(cuts) if 0 <= step - i < len(sizes)]:
            y, new = live.step(
                harken.pack([pieces[i][step - i] for i in going]),
                [states.get(i) for i in going],
                final=[step - i == len(cuts[i]) - 1 for i in going],
            )
            for i, frames, state in zip(going, y.unbind(), new, strict=True):
                outputs[i].append(frames)
                states[i] = state
    assert set(states.values()) == {None}
    offline = module(harken.pack(items), window=window).unbind()
    assert_close(tuple(map(torch.cat, outputs)), offline, atol=1e-5, rtol=1e-5)


def test_push_gives_frames_as_soon_as_they_are_final_and_flush_begins_anew():
    module, x = randomized(recogniser("relative")), torch.randn(2, 21, 8)
    live = harken.stream(module, window=CHUNKED)
    assert (live.chunk, live.latency) == (8, 7)
    for _ in range(2):
        parts = [*map(live.push, x.split([7, 0, 1, 13], dim=1)), live.flush()]
        assert [part.shape[1] for part in parts] == [0, 0, 4, 4, 3]
        assert_close(torch.cat(parts, dim=1), module(x, window=CHUNKED)[0], atol=1e-5, rtol=1e-5)


def test_layers_keep_their_own_windows_and_run_without_dropout():
    layers = [harken.ConformerEncoder(**SIZES, window=Window.chunked(n, 1)) for n in (2, 3)]
    module, x = harken.Stack(layers), torch.randn(1, 20, 8)
    live = harken.stream(module)
    y = torch.cat([*map(live.push, x.split(5, dim=1)), live.flush()], dim=1)
    assert live.chunk == 6
    assert module.training
    assert_close(y, module.eval()(x), atol=1e-5, rtol=1e-5)


def test_a_state_is_saved_restored_and_never_changed():
    live = harken.stream(recogniser("rotary"), window=CHUNKED)
    _, states = live.step(harken.pack(torch.randn(2, 19, 8)))
    torch.save(states[1], file := io.BytesIO())
    file.seek(0)
    x, again = harken.pack(torch.randn(1, 13, 8)), harken.stream(live.module, window=CHUNKED)
    first, second = (live.step(x, states[1:])[0].values for _ in range(2))
    assert_close(second, first)
    assert_close(again.step(x, [torch.load(file)])[0].values, first)
    with pytest.raises(ValueError, match="another model or another window"):
        harken.stream(live.module, window=Window.causal()).step(x, states[1:])


@pytest.mark.parametrize("positions", ["relative", "rotary"])
def test_state_stays_bounded_and_positions_exact_after_years(positions):
    live = harken.stream(
        randomized(harken.ConformerEncoder(**SIZES, positions=positions)), window=CHUNKED
    )
    x, sizes = harken.pack(torch.randn(1, 60, 8)), set()
    expected, states = live.step(x)
    states[0]["time"] += 4 * 10**9
    for _ in range(3):
        y, states = live.step(x, states)
        sizes.add(sum(t.untyped_storage().nbytes() for t in states[0].values()))
    assert len(sizes) == 1
    assert_close(y.values[-8:], expected.values[-8:], atol=1e-5, rtol=1e-5)


class Careless(harken.SequenceModule):
    def compute(self, x, context):
        return x.with_values(x.padded().flip(1).flatten(0, 1))


class Forgetful(harken.FeedForward):
    def compute(self, x, context):
        return x.with_values(x.values.cumsum(0))


class Undeclared(harken.ResizingModule):
    input_dim = 8

    def compute(self, x, context):
        return harken.Packed(x.values[::2], x.layout.resized(lambda n: n // 2))


@pytest.mark.parametrize(
    ("module", "window", "message"),
    [
        (harken.ConformerEncoder(**SIZES), None, r"at blocks\.0\.attention.*Window\.causal"),
        (harken.ConformerConvolution(dim=8), Window(4, 2), r"at depthwise.*Window\.causal"),
        (harken.Stack([harken.NystromAttention(dim=8, num_heads=2)]), CHUNKED, "Nystrom.*offline"),
        (harken.RecurrentEncoder(hidden_dim=8, bidirectional=True), None, "bidirectional"),
        (harken.ConformerConvolution(dim=8, norm="item"), CHUNKED, "ItemNorm at norm"),
        (harken.Stack([nn.Identity(), harken.ItemNorm(dim=8)]), None, r"ItemNorm at blocks\.1"),
        (harken.Stack([harken.FeedForward(dim=8), Careless()]), None, r"blocks\.1: padded"),
        (harken.Classifier(encoder=mixed(None), num_classes=2, dim=8), None, "encoder inside"),
        (harken.LogMel(center=True), None, "center=True"),
        (Forgetful(dim=8), None, "where the input is cut"),
        (Undeclared(), None, "Set stride"),
    ],
)
def test_what_cannot_stream_is_refused_by_name_at_once(module, window, message):
    with pytest.raises(harken.Unsupported, match=message):
        harken.stream(module, window=window)


def test_a_restored_stream_flushes_what_was_held_back():
    module, x = randomized(recogniser(None)), torch.randn(1, 6, 8)
    first, second = (harken.stream(module, window=CHUNKED) for _ in range(2))
    first.push(x)
    second.states = first.states
    assert_close(second.flush(), module(x, window=CHUNKED)[0], atol=1e-5, rtol=1e-5)


def test_bad_input_loses_nothing():
    module, x = randomized(recogniser(None)), torch.randn(1, 12, 8)
    live = harken.stream(module, window=CHUNKED)
    live.push(x[:, :5])
    for bad, message in ((x[0], r"pass x\[None\]"), (x.expand(2, -1, -1), "use step")):
        with pytest.raises(ValueError, match=message):
            live.push(bad)
    y = torch.cat([live.push(x[:, 5:]), live.flush()], dim=1)
    assert_close(y, module(x, window=CHUNKED)[0], atol=1e-5, rtol=1e-5)


def test_the_window_sampler_covers_its_ranges():
    sample = harken.WindowSampler(sizes=(2, 4), left_chunks=(1, 2), full=0.3, unlimited=0.5)
    windows = [sample() for _ in range(1000)]
    chunked = {Window.chunked(size, left) for size in (2, 3, 4) for left in (1, 2, None)}
    assert set(windows) == {Window(), *chunked}
    assert windows.count(Window()) == pytest.approx(300, abs=50)


@pytest.mark.parametrize("change", [{"ffn_dim": 256}, {"positions": None}, {"activation": "relu"}])
@pytest.mark.parametrize("prepare", [nn.Module.eval, harken.freeze])
def test_a_state_of_another_architecture_is_refused(prepare, change):
    def live(**options):
        sizes = {"dim": 64, "num_layers": 1, "num_heads": 2, "ffn_dim": 128, "positions": "rotary"}
        return harken.stream(prepare(harken.ConformerEncoder(**sizes | options)), window=CHUNKED)

    x = harken.pack(torch.randn(1, 8, 64))
    _, states = live().step(x)
    live(dropout=0.3).step(x, states)
    with pytest.raises(ValueError, match="another model"):
        live(**change).step(x, states)


def test_a_state_that_the_first_release_saved_goes_on():
    here, window = Path(__file__).parent, Window.chunked(2, 1)
    model, x = (
        harken.load(here.parent / "store/format-1/causal-encoder"),
        torch.linspace(0, 900, 64).sin(),
    )
    state = load_file(here / "state-0.1.safetensors")
    y, _ = harken.stream(model, window=window).step(harken.pack([x[27:]]), [state], final=True)
    assert_close(y.values, model(x[None], window=window)[0][0, 6:], atol=1e-4, rtol=0)


def buffers(states):
    keys = (state["blocks.0.attention#1"].untyped_storage() for state in states)
    return tuple(getattr(storage, "whole", storage).data_ptr() for storage in keys)


@pytest.mark.parametrize("window", [Window.chunked(2, 16), Window.causal()])
@pytest.mark.parametrize("way", ["push", "step"])
def test_keys_stay_in_place_and_every_held_state_stays_valid(way, window):
    module, x = randomized(harken.ConformerEncoder(**SIZES, window=window)), torch.randn(2, 120, 8)
    live, held, expected = harken.stream(module), [None], module(x)
    for piece in x[:, :100].split(2, 1):
        if way == "push":
            live.push(piece)
        held.append(live.states if way == "push" else live.step(harken.pack(piece), held[-1])[1])
    assert len(set(map(buffers, held[1:]))) < 10
    for steps in (50, 50, 49, 20, 3):
        # Another future must neither see nor disturb what has been appended since.
        live.step(harken.pack(torch.randn(2, 2, 8)), held[steps])
        y, _ = live.step(harken.pack(x[:, 2 * steps :]), held[steps])
        assert_close(y.padded(), expected[:, 2 * steps :], atol=1e-5, rtol=1e-5)
    for state in held[-1]:
        assert all(t.untyped_storage().nbytes() == t.nbytes for t in state.values())


def test_streams_of_different_ages_step_together_in_place(route):
    module = randomized(harken.ConformerEncoder(**SIZES, window=Window.causal()))
    live, x, starts, outputs = harken.stream(module), torch.randn(2, 60, 8), (30, 20), []
    _, states = live.step(harken.pack([x[0, :30], x[1, :20]]))
    places = set()
    for time in range(10):
        y, states = live.step(
            harken.pack([x[0, 30 + time, None], x[1, 20 + 2 * time :][:2]]), states
        )
        outputs.append(y.unbind())
        places.add(buffers(states))
    for item, parts in enumerate(zip(*outputs, strict=True)):
        assert_close(torch.cat(parts), module(x)[item, starts[item] : 40], atol=1e-5, rtol=1e-5)
    assert len(places) == 1


def test_a_stream_goes_on_outside_inference_mode_and_in_a_shallow_copy():
    module, x = randomized(harken.ConformerEncoder(**SIZES, window=CHUNKED)), torch.randn(1, 20, 8)
    live = harken.stream(module)
    with torch.inference_mode():
        live.push(x[:, :4]), live.push(x[:, 4:8])
    live.push(x[:, 8:12])
    fork = copy.copy(live)
    live.push(x[:, 12:16]), fork.push(torch.randn(1, 4, 8))
    assert_close(live.push(x[:, 16:]), module(x)[:, 16:], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "sizes", "change"),
    [
        (harken.Convolution, {"dim": 8, "kernel_size": 3}, {"dilation": 2}),
        *(
            (
                harken.StridedConvolution,
                {"dim": 8, "output_dim": 8, "kernel_size": 3, "stride": 2},
                {option: True},
            )
            for option in ("causal", "reflect")
        ),
        (harken.RecurrentEncoder, {"hidden_dim": 8, "cell": "rnn_tanh"}, {"cell": "rnn_relu"}),
    ],
)
def test_a_state_from_weights_of_the_same_shapes_and_other_options_is_refused(kind, sizes, change):
    x, window = harken.pack(torch.randn(1, 8, 8)), harken.Window.causal()
    _, states = harken.stream(kind(**sizes), window=window).step(x)
    with pytest.raises(ValueError, match="another model"):
        harken.stream(kind(**sizes | change), window=window).step(x, states)
