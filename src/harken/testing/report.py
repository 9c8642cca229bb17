"""Run the checks and say how each went."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import nn

from harken.core.checks import check_choice, check_counts, check_instance
from harken.core.errors import Unsupported
from harken.testing.promises import CHECKS
from harken.testing.subject import MakeInputs, Subject


@dataclass
class Report:
    """The checks that ran and passed, and why each of the others did not apply."""

    passed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join(
            [f"FAILED  {name}: {cause}" for name, cause in self.failed.items()]
            + [f"passed  {name}" for name in self.passed]
            + [f"skipped {name}: {reason}" for name, reason in self.skipped.items()]
        )


def check(
    module: nn.Module,
    *,
    dim: int | None = None,
    inputs: MakeInputs | None = None,
    skip: Collection[str] = (),
) -> Report:
    """Check copies of a module, and raise an `AssertionError` that names each broken promise.

    Args:
        module: Called as ``module(x=..., lengths=...)``, with padded batches.
        dim: The features of its input frames.
        inputs: Instead of ``dim``, makes one random item from a length: its ``x``, or a mapping
            such as ``{"x": ..., "memory": ...}``, whose lengths go to ``memory_lengths``.
        skip: Names of checks to leave out.

    >>> print(check(harken.FeedForward(dim=8), dim=8, skip=["export"]))
    passed  alone_equals_batched
    passed  gradients
    ...
    skipped export: left out by the caller
    """
    check_instance("module", module, nn.Module, "a harken.SequenceModule")
    if (dim is None) == (inputs is None):
        raise TypeError("check needs either dim=, the features per frame, or inputs=")
    if dim is not None:
        check_counts(dim=dim)
    for name in [skip] if isinstance(skip, str) else skip:
        check_choice("each name in skip", name, CHECKS)
    subject = Subject(module, inputs or (lambda length: torch.randn(length, dim or 0)))
    with torch.random.fork_rng():  # A module that cannot be called at all has broken no promise.
        subject.module()(**subject.batch(subject.items([20])))
    report, first_error = Report(), None
    for name, run in CHECKS.items():
        try:
            if name in skip:
                raise Unsupported("left out by the caller")
            with torch.random.fork_rng(), torch.enable_grad():
                torch.manual_seed(0)
                run(subject)
            report.passed.append(name)
        except Unsupported as reason:
            report.skipped[name] = str(reason)
        except Exception as error:  # A crash breaks a promise as much as a wrong number does.
            cause = str(error).strip().partition("\n")[0]
            kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
            report.failed[name] = kind + cause
            first_error = first_error or error
    if report.failed:
        raise AssertionError(f"{type(module).__name__} breaks a promise\n{report}") from first_error
    return report
