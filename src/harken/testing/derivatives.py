"""The checks of first and second derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.errors import Unsupported
from harken.testing.subject import LENGTHS, Item, Subject, expect


def gradients(subject: Subject) -> None:
    # In float64, where rounding does not push a ReLU's input across zero.
    module, items = subject.module(torch.float64), subject.items(LENGTHS, torch.float64)
    with torch.inference_mode():  # Whatever this caches must still serve in training.
        subject.run(module, subject.batch(items))
    batched = gradients_of(subject, module, items)
    if not batched:
        raise Unsupported("nothing in the module or its inputs takes a gradient")
    alone = [gradients_of(subject, module, [item]) for item in items]
    for name, actual in batched.items():
        parts = [result[name] for result in alone]
        expected = torch.cat(parts) if name in items[0] else torch.stack(parts).sum(0)
        expect([actual], [expected], f"gradients of {name}, batched and alone,", 1e-6)


def second_derivatives(subject: Subject) -> None:
    """A Hessian-vector product agrees with differences of gradients, unless it is refused."""
    module = subject.module(torch.float64)
    call = subject.batch(subject.items(LENGTHS, torch.float64))
    sources = [x.requires_grad_() for x in call.values() if x.is_floating_point()]
    sources += [weight for weight in module.parameters() if weight.requires_grad]
    origins = [x.detach().clone() for x in sources]

    def loss_and_gradients(directions: list[Tensor], step: float) -> tuple[Tensor, list[Tensor]]:
        with torch.no_grad():
            for x, origin, direction in zip(sources, origins, directions, strict=True):
                x.copy_(origin + step * direction)
        loss = torch.stack([y.sin().sum() for y in subject.run(module, call)]).sum()
        if not loss.requires_grad:
            raise Unsupported("nothing in the module or its inputs takes a gradient")
        grads = torch.autograd.grad(loss, sources, create_graph=not step, materialize_grads=True)
        return loss, list(grads)

    def compare() -> None:
        directions, step = [torch.randn_like(x) for x in sources], 1e-7
        (above, higher), (below, lower) = (loss_and_gradients(directions, s) for s in (step, -step))
        try:
            _, grads = loss_and_gradients(directions, 0.0)
            slope = sum((g * d).sum() for g, d in zip(grads, directions, strict=True))
            slope = torch.as_tensor(slope) + 0 * sources[0].sum()
            products = torch.autograd.grad(slope, sources, materialize_grads=True)
        except RuntimeError:
            return
        if not torch.isclose(slope, (above - below) / (2 * step), rtol=1e-7, atol=2e-5):
            raise Unsupported("the module stops some of its gradients, so differences say nothing")
        differences = [(a - b) / (2 * step) for a, b in zip(higher, lower, strict=True)]
        expect(products, differences, "second derivatives and differences of gradients", 1e-4)

    try:
        compare()
    except AssertionError, Unsupported:  # That step may have crossed a kink, such as a ReLU's.
        compare()


def gradients_of(
    subject: Subject, module: nn.Module, items: Sequence[Item], fill: float = 0.0, extra: int = 0
) -> dict[str, Tensor]:
    """Of a loss that sums over items: each weight's gradient, and each input's on real frames."""
    call = subject.batch(items, fill, extra)
    sources: dict[str, Any] = {k: call[k] for k in items[0] if call[k].is_floating_point()}
    for x in sources.values():
        x.requires_grad_()
    sources |= {f"weight {k}": p for k, p in module.named_parameters() if p.requires_grad}
    # Not a plain sum, whose gradient through a final norm is zero.
    loss = torch.stack([y.sin().sum() for y in subject.run(module, call)]).sum()
    if not loss.requires_grad:
        grads = tuple(map(torch.zeros_like, sources.values()))
    else:
        grads = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
    return {
        name: torch.cat([row[: len(item[name])] for row, item in zip(grad, items, strict=True)])
        if name in items[0]
        else grad
        for name, grad in zip(sources, grads, strict=True)
    }
