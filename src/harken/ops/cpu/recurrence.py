"""The steps of an LSTM or a GRU, on packed rows whose inputs have been projected.

A job is one direction of a group of items, longest first, so those that go on are the first rows
of its state. ``gates`` has each direction's gates side by side, in PyTorch's order. For the
backward pass they are replaced by their activations. ``cells`` then gets an LSTM's cells, or what
the state adds to a GRU's candidate, and ``previous`` the output that each row's step began with.
"""

import math
from array import array
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from harken.core.layout import Layout
from harken.ops.cpu.compiler import Integers, Kernel, inlined
from harken.ops.cpu.functions import sigmoid, tanh
from harken.ops.cpu.matrices import (
    below,
    copy,
    scratch,
    take,
    transpose,
)
from harken.ops.cpu.tiles import multiply, multiply_transposed
from harken.ops.cpu.vectors import (
    LANES,
    Matrix,
    block,
    fma,
)
from harken.ops.rounding import empty_with_room

# With this many rows, a job gains by laying the recurrent weight out first.
_MANY_ROWS = 64


@inlined
def _part(x: Matrix, row: int, number: int, width: int) -> Matrix:
    return block(x, row, number * width, width)


@inlined
def _row(items: Integers, rank: int, step: int, side: int) -> int:
    """``items`` has each item's number, first row and length."""
    return items[3 * rank + 1] + (items[3 * rank + 2] - 1 - step if side else step)


@Kernel
def recur(
    first: int,
    end: int,
    items: Integers,
    batch: int,
    groups: int,
    weight: Matrix,
    gates: Matrix,
    cells: Matrix,
    previous: Matrix,
    room: Matrix,
    y: Matrix,
    lay_out: bool,
    bias: Matrix,
    state: Matrix,
) -> None:
    """``state`` is ``[parts * sides * batch, hidden]``, and becomes the final one."""
    hidden = weight.width
    sides = y.width // hidden
    width, most = gates.width // sides, (batch + groups - 1) // groups
    lstm = width == 4 * hidden
    for job in range(first, end):
        side, group = job // groups, job % groups
        count = (batch - group + groups - 1) // groups
        outputs, spare = take(below(room, job), most, hidden)
        memory, spare = take(spare, most, hidden)
        sums, spare = take(spare, most, width)
        laid, spare = take(spare, hidden, width)
        own, biases = below(weight, side * width), _part(bias, 0, side, width)
        if lay_out:
            transpose(laid, own, width)
        for n in range(count):
            place = side * batch + items[3 * (group + n * groups)]
            copy(below(outputs, n), below(state, place), 1, 1.0)
            copy(below(memory, n), below(state, sides * batch + place), lstm, 1.0)
        active = count
        for step in range(items[3 * group + 2]):
            while items[3 * (group + (active - 1) * groups) + 2] <= step:
                active -= 1
            if lay_out:
                multiply(sums, outputs, laid, active, False)
            else:
                multiply_transposed(sums, outputs, own, active)
            for n in range(active):
                row = _row(items, group + n * groups, step, side)
                inputs = _part(gates, row, side, width)
                for c in range(0, hidden, LANES):
                    a = inputs[0, c] + sums[n, c] + biases[0, c]
                    b = inputs[0, hidden + c] + sums[n, hidden + c] + biases[0, hidden + c]
                    a, b = sigmoid(a), sigmoid(b)
                    cell = sums[n, 2 * hidden + c] + biases[0, 2 * hidden + c]
                    candidate = tanh(inputs[0, 2 * hidden + c] + (cell if lstm else a * cell))
                    if lstm:
                        d = 3 * hidden + c
                        shown = sigmoid(inputs[0, d] + sums[n, d] + biases[0, d])
                        memory[n, c] = cell = fma(b, memory[n, c], a * candidate)
                        output = shown * tanh(cell)
                        if cells.width:
                            inputs[0, d] = shown
                    else:
                        output = fma(b, outputs[n, c] - candidate, candidate)
                    if cells.width:
                        _part(previous, row, side, hidden)[0, c] = outputs[n, c]
                        _part(inputs, 0, 0, hidden)[0, c] = a
                        _part(inputs, 0, 1, hidden)[0, c] = b
                        _part(inputs, 0, 2, hidden)[0, c] = candidate
                        _part(cells, row, side, hidden)[0, c] = cell
                    outputs[n, c] = _part(y, row, side, hidden)[0, c] = output
        for n in range(count):
            place = side * batch + items[3 * (group + n * groups)]
            copy(below(state, place), below(outputs, n), 1, 1.0)
            copy(below(state, sides * batch + place), below(memory, n), lstm, 1.0)


@Kernel
def recur_backward(
    first: int,
    end: int,
    items: Integers,
    batch: int,
    groups: int,
    weight: Matrix,
    gates: Matrix,
    cells: Matrix,
    previous: Matrix,
    room: Matrix,
    state: Matrix,
    grad_y: Matrix,
    grad_state: Matrix,
    grad_gates: Matrix,
    grad_candidates: Matrix,
) -> None:
    """``grad_state`` begins as that of the final state, and ends as that of the first.

    ``grad_gates`` is that of the state's terms. Only a GRU's candidates have another for the
    input's terms.
    """
    hidden = weight.width
    sides = cells.width // hidden
    width, most = gates.width // sides, (batch + groups - 1) // groups
    lstm = width == 4 * hidden
    for job in range(first, end):
        side, group = job // groups, job % groups
        count = (batch - group + groups - 1) // groups
        outputs, spare = take(below(room, job), most, hidden)
        memory, spare = take(spare, most, hidden)
        sums, spare = take(spare, most, width)
        laid, spare = take(spare, width, hidden)
        copy(laid, below(weight, side * width), width, 1.0)
        for n in range(count):
            place = side * batch + items[3 * (group + n * groups)]
            copy(below(outputs, n), below(grad_state, place), 1, 1.0)
            copy(below(memory, n), below(grad_state, sides * batch + place), lstm, 1.0)
        active = 0
        for step in range(items[3 * group + 2] - 1, -1, -1):
            while active < count and items[3 * (group + active * groups) + 2] > step:
                active += 1
            for n in range(active):
                rank = group + n * groups
                row, before = _row(items, rank, step, side), _row(items, rank, step - 1, side)
                old, old_cell = (
                    _part(previous, row, side, hidden),
                    _part(cells, before, side, hidden),
                )
                if not step:
                    old_cell = below(state, (sides + side) * batch + items[3 * rank])
                saved = _part(gates, row, side, width)
                for c in range(0, hidden, LANES):
                    a, b, candidate = saved[0, c], saved[0, hidden + c], saved[0, 2 * hidden + c]
                    grad = outputs[n, c] + _part(grad_y, row, side, hidden)[0, c]
                    cell = _part(cells, row, side, hidden)[0, c]
                    slope = 1 - candidate * candidate
                    if lstm:
                        shown, squashed = saved[0, 3 * hidden + c], tanh(cell)
                        sums[n, 3 * hidden + c] = grad * squashed * shown * (1 - shown)
                        grad = fma(grad * shown, 1 - squashed * squashed, memory[n, c])
                        grad_a, grad_b = grad * candidate, grad * old_cell[0, c]
                        memory[n, c], grad_candidate = grad * b, grad * slope
                    else:
                        grad_candidate = grad * (1 - b) * slope
                        grad_a, grad_b = grad_candidate * cell, grad * (old[0, c] - candidate)
                        outputs[n, c] = grad * b
                        _part(grad_candidates, row, side, hidden)[0, c] = grad_candidate
                    _part(sums, n, 0, hidden)[0, c] = grad_a * a * (1 - a)
                    _part(sums, n, 1, hidden)[0, c] = grad_b * b * (1 - b)
                    _part(sums, n, 2, hidden)[0, c] = grad_candidate * a
                copy(_part(grad_gates, row, side, width), below(sums, n), 1, 1.0)
            multiply(outputs, sums, laid, active, not lstm)
        for n in range(count):
            place = side * batch + items[3 * (group + n * groups)]
            copy(below(grad_state, place), below(outputs, n), 1, 1.0)
            copy(below(grad_state, sides * batch + place), below(memory, n), lstm, 1.0)


def forward(
    gates: Tensor, layout: Layout, weight: Tensor, bias: Tensor, state: Tensor, keep: bool
) -> tuple[Any, ...]:
    """The outputs, the final state and what `backward` needs. Directions' weights are joined."""
    _, sides, _, hidden = state.shape
    y = empty_with_room((layout.total, sides * hidden), torch.float32)
    saved = gates, *(y.new_empty(y.shape) if keep else None for _ in range(2))
    final = state.clone(memory_format=torch.contiguous_format)
    lay_out = layout.total >= _MANY_ROWS and layout.batch_size > 1
    shape = (hidden, weight.shape[0] // sides) if lay_out else (0, 0)
    recur(*_operands(layout, weight, sides, saved, shape), y, lay_out, bias, final.flatten(0, 2))
    return y, final, *saved


def backward(
    grads: tuple[Tensor, ...], layout: Layout, weight: Tensor, state: Tensor, *saved: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The results of `recur_backward`, from the gradients of the outputs and the final state."""
    (gates, cells, _), (parts, sides, _, hidden) = saved, state.shape
    grad_state = grads[1].clone(memory_format=torch.contiguous_format)
    grad_gates = empty_with_room(gates.shape, torch.float32)
    grad_candidates = cells.new_empty(cells.shape) if parts == 1 else None
    operands = _operands(layout, weight, sides, saved, (weight.shape[0] // sides, hidden))
    results = grad_state.flatten(0, 2), grad_gates, grad_candidates
    recur_backward(*operands, state.flatten(0, 2), grads[0], *results)
    return grad_state, grad_gates, grad_candidates


def _operands(
    layout: Layout, weight: Tensor, sides: int, saved: tuple[Any, ...], laid: tuple[int, int]
) -> tuple[object, ...]:
    """The jobs, their work, and the arguments that both kernels begin with."""

    def ranked() -> array[int]:
        items = zip(range(batch), accumulate(layout.sizes, initial=0), layout.sizes, strict=False)
        return array("q", chain(*sorted(items, key=lambda item: -item[2])))

    batch, hidden, threads = layout.batch_size, weight.shape[1], torch.get_num_threads()
    groups = min(threads // math.gcd(threads, sides), batch)
    most = -(-batch // groups)
    room = scratch(sides * groups, (most, hidden), (most, hidden), (most, 4 * hidden), laid)
    plan = layout.cached("ranked items", ranked), batch, groups
    return sides * groups, layout.total * weight.numel() // 16, *plan, weight, *saved, room
