"""Inputs with NaN all around them, and outputs between guards."""

import contextlib
import math
from unittest import mock

import torch
from torch.testing import assert_close

from harken.ops.cpu.compiler import Kernel

MARGIN, GUARD = 80, 77
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 4e-2}


def poisoned(x, dtype=torch.float32, gap=0):
    """A leaf with the numbers of ``x``, in a buffer of NaN. Rows lie ``gap`` numbers apart."""
    width = math.prod(x.shape[1:]) if x.dim() > 1 else len(x)
    rows = len(x) if x.dim() > 1 else 1
    buffer = torch.full((2 * MARGIN + rows * (width + gap),), math.nan, dtype=dtype)
    view = buffer[MARGIN:-MARGIN].view(rows, width + gap)[:, :width].view(x.shape)
    return view.copy_(x).detach().requires_grad_()


@contextlib.contextmanager
def guarded(*kernels):
    """New tensors begin as NaN between guards. These must stay, and the kernels must run."""
    buffers, called, empty, call = [], set(), torch.empty, Kernel.__call__

    def allocate(*shape, dtype=torch.float32, device=None, fill=math.nan):
        shape = shape if isinstance(shape[0], int) else shape[0]
        buffer = empty(math.prod(shape) + 2 * MARGIN, dtype=dtype).fill_(GUARD)
        buffers.append(buffer)
        first, size = MARGIN * dtype.itemsize, math.prod(shape) * dtype.itemsize
        inner = empty(0, dtype=dtype).set_(buffer.untyped_storage()[first : first + size], 0, shape)
        return inner.fill_(fill if dtype.is_floating_point else 0)

    def allocate_like(fill):
        return lambda x, *shape, dtype=None: allocate(*shape, dtype=dtype or x.dtype, fill=fill)

    def spy(kernel, *arguments):
        called.add(kernel._body.__name__)
        call(kernel, *arguments)

    with (
        mock.patch.object(torch, "empty", allocate),
        mock.patch.object(torch.Tensor, "new_empty", allocate_like(math.nan)),
        mock.patch.object(torch.Tensor, "new_zeros", allocate_like(0)),
        mock.patch.object(Kernel, "__call__", spy),
    ):
        yield
    assert called >= set(kernels)
    for buffer in buffers:
        assert (buffer[:MARGIN] == GUARD).all()
        assert (buffer[-MARGIN:] == GUARD).all()


def assert_like_float64(function, inputs, *kernels, reference=None, gradients=True):
    """Compare results and gradients with those of the plain route, which float64 takes."""
    dtypes = [x.dtype for x in inputs if x is not None]
    tolerance = max(TOLERANCES[dtype] for dtype in dtypes)

    def results(function, inputs):
        torch.manual_seed(1)
        with torch.set_grad_enabled(gradients):
            y = function(*inputs)
        y, generator = y if isinstance(y, tuple) else (y,), torch.Generator().manual_seed(2)
        if not gradients:
            return y
        grads = [torch.randn(t.shape, generator=generator).bfloat16() for t in y]
        grads = [poisoned(g, t.dtype, 3).detach() for g, t in zip(grads, y, strict=True)]
        sources = [x for x in inputs if x is not None]
        return *y, *torch.autograd.grad(y, sources, grads, materialize_grads=True)

    with guarded(*kernels):
        actual = results(function, inputs)
    exact = [None if x is None else x.detach().double().requires_grad_() for x in inputs]
    for ours, expected in zip(actual, results(reference or function, exact), strict=True):
        size = max(float(expected.detach().abs().max()), 1) if expected.numel() else 1
        assert_close(ours.double(), expected, atol=tolerance * size, rtol=0)
