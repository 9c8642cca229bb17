"""Checks of arguments. Each error names the argument, what arrived and what to do."""

import operator
import reprlib
from collections.abc import Collection, Sequence
from numbers import Real

import torch
from torch import Tensor

Lengths = Tensor | Sequence[int]

MAX_LAYERS = 2048


def describe(value: object) -> str:
    """Say briefly what a value is, for an error message."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"{type(value).__name__} {reprlib.repr(value)}"


def check_counts(*, minimum: int = 1, **counts: object) -> None:
    """Require integers of at least ``minimum``."""
    for name, value in counts.items():
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {describe(value)}")
        if operator.index(value) < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_limit(limit: int, **counts: int) -> None:
    """Refuse sizes that no model has, before they take minutes or gigabytes to build."""
    for name, value in counts.items():
        if value > limit:
            raise ValueError(f"{name} must be at most {limit:,}, got {value:,}")


def check_depth(num_layers: int) -> None:
    """Require from 1 to `MAX_LAYERS` layers."""
    check_counts(num_layers=num_layers)
    check_limit(MAX_LAYERS, num_layers=num_layers)


def check_probabilities(**probabilities: object) -> None:
    """Require numbers from 0 to 1."""
    for name, value in probabilities.items():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number from 0 to 1, got {describe(value)}")
        if not 0 <= float(value) <= 1:
            raise ValueError(f"{name} must be a probability from 0 to 1, got {value}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Require one of ``choices``."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_heads(num_heads: int, **widths: int) -> None:
    """Require widths that split evenly among the heads."""
    check_counts(num_heads=num_heads, minimum=1, **widths)
    for name, width in widths.items():
        if width % num_heads:
            valid = ", ".join(str(n) for n in range(1, 33) if width % n == 0)
            raise ValueError(
                f"{name}={width} does not split into num_heads={num_heads}. "
                f"Change {name} to a multiple of {num_heads}, or num_heads to one of {valid}"
            )


def check_instance(name: str, value: object, kind: type, example: str) -> None:
    """Require an instance of ``kind``, which ``example`` shows how to make."""
    if not isinstance(value, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__}, such as {example}, got {describe(value)}"
        )


def lengths_tensor(name: str, lengths: Lengths, batch_size: int | None) -> Tensor:
    """Return ``lengths`` as integers, one per item, without reading their values."""
    if not isinstance(lengths, Tensor):
        try:
            lengths = torch.tensor(
                lengths, device="cpu", dtype=None if len(lengths) else torch.long
            )
        except TypeError, ValueError, RuntimeError:
            raise TypeError(
                f"{name} must be an integer tensor or a list of integers, got {describe(lengths)}"
            ) from None
    if lengths.dtype == torch.bool:
        raise TypeError(
            f"{name} must count frames, got {describe(lengths)}. "
            "For a mask that is True on real frames pass mask.sum(dim=1)"
        )
    if lengths.is_floating_point() or lengths.is_complex():
        raise TypeError(
            f"{name} must count frames, got floats {reprlib.repr(lengths.tolist())}. "
            f"For relative lengths pass ({name} * x.shape[1]).round().long()"
        )
    if lengths.dim() != 1 or (batch_size is not None and lengths.shape[0] != batch_size):
        raise ValueError(
            f"{name} must hold one count for each of the {batch_size or 'given'} items, "
            f"got shape {list(lengths.shape)}. Inputs are batch-first: [batch, time, ...]"
        )
    return lengths


def check_sizes(name: str, sizes: Sequence[int], length: int) -> None:
    """Require lengths that fit a tensor of ``length`` frames."""
    for item, size in enumerate(sizes):
        if not 0 <= size <= length:
            raise ValueError(
                f"{name}[{item}] is {size}, but the input has {length} frames. "
                f"Pass counts from 0 to {length}, with time on axis 1 of the input"
            )


def holds_tokens(values: Tensor) -> bool:
    """Whether rows are single integers. An empty list becomes floats, so no rows will do too."""
    integers = not values.is_floating_point() and values.dtype != torch.bool
    return values.dim() == 1 and (integers or not len(values))


def check_mask(name: str, mask: object) -> None:
    """Require a boolean tensor over pairs of frames."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise TypeError(
            f"{name} must be a boolean tensor, True where a key is visible, got {describe(mask)}. "
            f"For zeros and ones pass {name}.bool(); scores to add go in the bias"
        )


def check_bias(name: str, bias: object) -> None:
    """Require a floating-point tensor over pairs of frames."""
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        raise TypeError(
            f"{name} must be a floating-point tensor to add to the scores, got {describe(bias)}. "
            "Booleans go in the mask"
        )
