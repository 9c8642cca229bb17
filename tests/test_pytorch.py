"""harken's modules work with the tools that ordinary modules work with."""

import copy
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import harken
from tests.reference import randomized


def conformer(**options):
    return randomized(harken.ConformerEncoder(dim=16, num_layers=2, num_heads=2, **options))


def results(module, x, lengths):
    torch.manual_seed(0)
    y = module(x, lengths)
    return y, torch.autograd.grad(y.sin().sum(), list(module.parameters()))


def test_activation_checkpointing_with_dropout():
    plain, x = conformer().train(), torch.randn(3, 90, 16)
    wrapped = copy.deepcopy(plain)
    for index, block in enumerate(wrapped.blocks):
        wrapped.blocks[index] = checkpoint_wrapper(block)
    assert_close(results(wrapped, x, [90, 0, 7]), results(plain, x, [90, 0, 7]))


def test_checkpointing_does_not_record_twice():
    module = conformer()
    module.blocks[0] = checkpoint_wrapper(module.blocks[0])
    with harken.record(module) as recording:
        y = module(torch.randn(2, 5, 16), [5, 3])
    maps = list(recording.attention.values())
    y.sum().backward()
    assert all(a is b for a, b in zip(maps, recording.attention.values(), strict=True))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiles_once_for_three_lengths(fullgraph):
    torch.compiler.reset()
    module = conformer(window=harken.Window.chunked(4, 2))
    compiled = torch.compile(module, backend="aot_eager", dynamic=True, fullgraph=fullgraph)
    for call, lengths in enumerate([[21, 9, 14], [5, 33, 0, 12, 7], [100, 61]]):
        x, lengths = torch.randn(len(lengths), max(lengths), 16), torch.tensor(lengths)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            actual = results(compiled, x, lengths)
        assert_close(actual, results(module, x, lengths), atol=1e-4, rtol=1e-4)


def test_an_exported_module_refuses_lengths_past_its_input():
    x = torch.randn(2, 5, 16)
    exported = torch.export.export(harken.FeedForward(dim=16), (x, torch.tensor([5, 3]))).module()
    with pytest.raises(RuntimeError, match="lengths must lie between"):
        exported(x, torch.tensor([6, 3]))


def test_functional_gradients():
    module, x = conformer(), torch.randn(2, 5, 16, requires_grad=True)

    def loss(x):
        return module(x, [5, 3]).sin().sum()

    assert_close(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0])


def test_a_lora_step_and_merge():
    import peft

    module, x = conformer(), torch.randn(2, 9, 16)
    before = module(x, [9, 4])
    model = peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules="all-linear"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model(x, [9, 4]).sin().sum().backward()
    optimizer.step()
    adapters = [p for name, p in model.named_parameters() if "lora_B" in name]
    assert len(adapters) == 2 * 11
    assert all(p.count_nonzero() for p in adapters)
    tuned = model.eval()(x, [9, 4])
    assert tuned.sin().sum() < before.sin().sum()
    assert_close(model.merge_and_unload()(x, [9, 4]), tuned)


@pytest.mark.filterwarnings("ignore")
def test_reentrant_checkpointing_is_refused_rather_than_silently_frozen():
    module = conformer()
    module.blocks[0] = checkpoint_wrapper(module.blocks[0], CheckpointImpl.REENTRANT)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        module(torch.randn(2, 5, 16), [5, 3])


def test_selective_checkpointing_keeps_attention_off_the_grid():
    module, x, seen = conformer(dropout=0), torch.randn(2, 99, 16), set()

    def policy(ctx, operator, *args, **kwargs):
        seen.add(str(operator))
        return CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    y = checkpoint(module, x, [99, 4], use_reentrant=False, context_fn=contexts)
    grads = torch.autograd.grad(y.sin().sum(), list(module.parameters()))
    assert_close((y, grads), results(module, x, [99, 4]), atol=1e-4, rtol=1e-4)
    assert "harken.attend.default" in seen


def test_forward_mode_and_vmap():
    module, x = conformer(), torch.randn(2, 5, 16)
    assert_close(torch.vmap(lambda item: module(item[None])[0])(x), module(x))
    _, tangent = torch.func.jvp(lambda x: module(x, [5, 3]).sin().sum(), (x,), (x.cos(),))
    (grad,) = torch.autograd.grad(module(x.requires_grad_(), [5, 3]).sin().sum(), x)
    assert_close(tangent, (grad * x.cos()).sum(), atol=1e-4, rtol=1e-4)
