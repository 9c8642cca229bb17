"""Kernels on other processors, threads and processes, and the calls that must not reach them."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from harken import ops
from harken.core.packed import Packed
from harken.ops import cpu, frozen
from harken.ops.cpu.compiler import Kernel

DROP = """
import logging, os, sys, torch, harken
assert "numba" not in sys.modules
logging.basicConfig(level=logging.INFO, format="%(name)s: %(message)s", stream=sys.stdout)
{}
assert set(harken.ops.dropout(torch.ones(90, 90), 0.5).flatten().tolist()) == {{0, 2}}
"""


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def encoder():
    return harken.ConformerEncoder(dim=64, num_layers=1, num_heads=2, dropout=0.0)


def test_a_kernel_is_compiled_once_and_says_so(tmp_path):
    def run():
        return python("-c", DROP.format(""), NUMBA_CACHE_DIR=str(tmp_path))

    assert "harken: Compiling the CPU kernel activate" in run()
    assert run() == ""
    for file in tmp_path.rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:50])
    assert "cannot be kept" in run()
    assert "cannot be kept" not in run()


def test_kernels_run_where_no_folder_is_writable():
    # Permissions would not stop the superuser.
    refuse = "def refuse(*args, **kwargs): raise PermissionError\nos.makedirs = refuse"
    assert "cannot be kept on disk" in python("-c", DROP.format(refuse))


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
@pytest.mark.parametrize("threads", [1, 3])
def test_kernels_use_pytorchs_threads_and_leave_their_number_alone(threads):
    script = f"""
import os, torch, harken
harken.ops.activate(torch.ones(1, 1), "silu")
torch.set_num_threads({threads})
x, before = torch.empty(4000, 256), len(os.listdir("/proc/self/task"))
harken.ops.activate(x, "silu")
print(len(os.listdir("/proc/self/task")) - before, torch.get_num_threads())
"""
    assert python("-c", script).split() == [str(threads - 1), str(threads)]


def test_eight_threads_train_at_once():
    model, batches = encoder(), [torch.randn(2, 40 + 30 * n, 64) for n in range(8)]

    def gradients(x):
        return torch.autograd.grad(model(x, [x.shape[1], 7]).sin().sum(), model.parameters())

    expected = [gradients(x) for x in batches]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(gradients, batches * 3)), expected * 3, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(sys.platform == "win32", reason="workers would have to import this file")
def test_kernels_run_in_dataloader_workers():
    model, items = harken.freeze(encoder()), [torch.randn(n, 64) for n in (300, 20, 200, 90)]

    def collate(batch):
        return model(harken.pack(batch)).values

    expected = collate(items)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader(items, 2, collate_fn=collate, **options)
    assert_close(torch.cat(list(loader)), expected, atol=1e-5, rtol=1e-5)


def test_without_kernels_the_plain_routes_give_the_same(monkeypatch):
    model, x = (
        nn.Sequential(encoder(), harken.RecurrentEncoder(hidden_dim=64)),
        torch.randn(2, 70, 64),
    )

    def results():
        y = model(harken.pack(x, [70, 9])).values
        return y, torch.autograd.grad(y.sin().sum(), model.parameters())

    expected = results()
    monkeypatch.setattr(cpu, "ENABLED", False)
    monkeypatch.delattr(Kernel, "__call__")
    assert_close(results(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["attention_norm", "dropout", "last_feed_forward.activation", "convolution.norm"]
)
def test_a_hook_sees_its_module_and_changes_no_number(name):
    block = harken.ConformerEncoder(dim=16, num_layers=1, num_heads=2).blocks[0]
    hooked, seen, x = copy.deepcopy(block), [], torch.randn(2, 9, 16)
    hooked.get_submodule(name).register_forward_hook(lambda *_: seen.append(name))
    torch.manual_seed(1)
    expected = block(x, [9, 4])
    torch.manual_seed(1)
    assert_close(hooked(x, [9, 4]), expected)
    assert seen


def frames(*shape, rows=None):
    """Two items of five frames, or a layout that claims that of another number of rows."""
    return Packed(torch.ones(rows or 10, *shape), harken.pack(torch.ones(2, 5)).layout)


def lstm(**changes):
    layer = nn.LSTM(4, 4, batch_first=True)
    for name, shape in changes.items():
        getattr(layer, name).data = torch.ones(shape)
    return layer


def int8(inputs, scale=64, bias=64):
    weight = frozen.prepack(torch.ones(64, 64, dtype=torch.int8))
    return frozen.frozen_linear(
        torch.ones(3, inputs), weight, torch.ones(scale), torch.ones(bias), None
    )


ones, HEADS, TASK = torch.ones, frames(2, 4), ops.Task(1.0)
NORM = ops.LayerNorm(ones(4), ones(4), 1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.attend(HEADS, frames(2, 5), HEADS, TASK),
        lambda: ops.attend(HEADS, HEADS, frames(1, 4), TASK),
        lambda: ops.attend(HEADS, frames(2, 4, rows=9), HEADS, TASK),
        lambda: ops.attend(frames(2, 4, rows=9), HEADS, HEADS, TASK),
        lambda: ops.attend(frames(8), frames(8), frames(8), TASK),
        lambda: ops.attend(HEADS, *[harken.pack(ones(1, 10, 2, 4))] * 2, TASK),
        lambda: ops.attend(*[HEADS] * 3, TASK._replace(mask=ones(5, 3).bool())),
        lambda: ops.attend(*[HEADS] * 3, TASK._replace(mask=ones(5, 5))),
        lambda: ops.attend(
            *[HEADS] * 3, TASK._replace(relative=ops.Relative(HEADS.values, ones(8, 2, 4), 4))
        ),
        lambda: ops.attend(
            *[HEADS] * 3, TASK._replace(relative=ops.Relative(HEADS.values, ones(9, 2, 4), 3))
        ),
        lambda: ops.attend(*[HEADS.to(torch.long)] * 3, TASK),
        lambda: ops.normalize(ones(3, 5), NORM),
        lambda: ops.normalize(ones(3, 4), NORM._replace(bias=ones(3))),
        lambda: ops.normalize(ones(3, 4).long(), NORM),
        lambda: ops.add_and_normalize(ones(3, 4), ones(2, 4), NORM),
        lambda: ops.activate(ones(3, 5), "sigmoid", gated=True),
        lambda: ops.activate(ones(3, 4), "swish"),
        lambda: ops.dropout(ones(3, 4), 1.5),
        lambda: ops.rotate(ones(3, 2, 4), ones(2, 1, 4)),
        lambda: ops.convolve(frames(4), ones(3, 1, 3), past=1),
        lambda: ops.convolve(frames(4), ones(4, 1, 3), ones(3), past=1),
        lambda: ops.convolve(frames(4, rows=9), ones(4, 1, 3), past=1),
        lambda: ops.convolve(frames(4), ones(4, 1, 3), past=-1),
        lambda: ops.linear(ones(3, 511), ones(512, 512)),
        lambda: ops.linear(ones(3, 512), ones(512, 512), ones(511)),
        lambda: ops.linear(ones(3, 512), ones(512, 512).double()),
        lambda: ops.recur(frames(5), lstm()),
        lambda: ops.recur(frames(4, rows=9), lstm()),
        lambda: ops.recur(frames(4), lstm(), ones(2, 1, 3, 4)),
        lambda: ops.recur(frames(4), lstm(), ones(1, 1, 2, 4)),
        lambda: ops.recur(frames(4), lstm(weight_hh_l0=(12, 4))),
        lambda: int8(63),
        lambda: int8(64, scale=63),
        lambda: int8(64, bias=63),
    ],
)
def test_a_wrong_shape_or_type_never_reaches_a_kernel(call, monkeypatch):
    monkeypatch.setattr(Kernel, "__call__", lambda *_: pytest.fail("a kernel was called"))
    with pytest.raises((ValueError, TypeError, RuntimeError, IndexError)):
        call()


def test_a_gradient_of_zeros_without_memory_is_read_as_zeros():
    x = torch.randn(3, 20, requires_grad=True)
    ops.activate(x, "silu").sgn().sum().backward()
    assert x.grad.count_nonzero() == 0


@pytest.mark.parametrize("items", [0, 6])
def test_a_time_major_mask_for_one_key_is_read_for_each_item(items):
    layer = harken.MultiHeadAttention(dim=16, num_heads=2).requires_grad_(False)
    mask = (torch.arange(items)[None] % 2 == 0).T[:, None]
    call = {"memory": torch.randn(items, 1, 16), "memory_mask": mask}
    y = layer(x := torch.randn(items, 5, 16), **call)
    with harken.attention_route("grid"):
        assert_close(y, layer(x, **call))


@pytest.mark.parametrize("kind", [numpy.float32, numpy.float64])
def test_rates_may_be_numpys(kind):
    def trained(rate):
        torch.manual_seed(0)
        return harken.ConformerEncoder(dim=8, num_layers=1, num_heads=2, dropout=rate)(
            ones(2, 5, 8)
        )

    assert_close(trained(kind(0.25)), trained(0.25))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_recurrent_layers_output_can_be_changed_in_place(cell):
    layer, x = harken.RecurrentEncoder(hidden_dim=8, cell=cell), torch.randn(2, 5, 8)
    losses = layer(x).relu_().sum(), layer(x).relu().sum()
    assert_close(*(torch.autograd.grad(loss, layer.parameters()) for loss in losses))


@pytest.mark.parametrize(
    "layer",
    [
        harken.DepthwiseConvolution(dim=8, kernel_size=3),
        harken.RecurrentEncoder(hidden_dim=8),
        harken.RecurrentEncoder(hidden_dim=8, cell="gru"),
        harken.ConformerEncoder(dim=8, num_layers=1, num_heads=2),
    ],
)
def test_under_autocast_both_routes_give_one_type(layer, monkeypatch):
    with torch.autocast("cpu"):
        fused = layer(ones(2, 5, 8))
        monkeypatch.setattr(cpu, "ENABLED", False)
        assert fused.dtype == layer(ones(2, 5, 8)).dtype
