"""Each check catches a module that is written to break its promise."""

import pytest
import torch
from torch import nn

import harken
from harken.testing import check
from harken.testing.promises import CHECKS


class Faulty(harken.SequenceModule):
    def __init__(self, fault):
        super().__init__()
        self.linear, self.fault = nn.Linear(4, 4), fault

    def compute(self, x, context):
        return self.fault(x).map(self.linear)


class MasksByMultiplying(nn.Module):
    def forward(self, x, lengths):
        return x * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]


def shares_gradients(x):
    mean = x.values.mean(0)
    return x + (mean - mean.detach())


def per_item(function):
    return lambda x: x.with_values(torch.cat([function(item) for item in x.unbind()]))


class CentresInTraining(harken.SequenceModule):
    def compute(self, x, context):
        return x - x.values.mean(0) * self.training


class CachesATable(harken.SequenceModule):
    table = None

    def compute(self, x, context):
        if self.table is None and torch.is_inference_mode_enabled():
            self.table = torch.ones(4, dtype=x.values.dtype)
        return x * (1 if self.table is None else self.table)


class HalfDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


class KeepsItsInput(Faulty):
    def compute(self, x, context):
        self.latest = x
        y = x.map(self.linear)
        return y + self.latest


class ReturnsAView(nn.Module):
    def forward(self, x, lengths):
        return harken.pack(x, lengths).padded(x.shape[1]).repeat(1, 1, 2)[..., :4]


def reads_ahead(frame):
    return lambda x: x + x.values.roll(-1, 0) * (x.layout.positions == frame)[:, None]


FAULTS = [
    *(("windows_hide_the_future", Faulty(reads_ahead(frame))) for frame in (0, 10, 15, 190)),
    ("second_derivatives", Faulty(lambda x: x.map(HalfDifferentiable.apply))),
    ("threads", KeepsItsInput(None)),
    ("results_own_their_storage", ReturnsAView()),
    ("alone_equals_batched", CentresInTraining()),
    ("gradients", CachesATable()),
    ("long_items", Faulty(lambda x: x + torch.ones(5000, 4)[x.layout.positions])),
    ("alone_equals_batched", Faulty(lambda x: x - x.values.mean(0))),
    ("alone_equals_batched", Faulty(lambda x: x * (1 + torch.is_grad_enabled()))),
    ("gradients", Faulty(shares_gradients)),
    ("poisoned_padding", MasksByMultiplying()),
    ("empty_items", Faulty(per_item(lambda item: item - item[0]))),
    ("windows_hide_the_future", Faulty(per_item(lambda item: item.flip(0)))),
    ("streamed_equals_offline", Faulty(lambda x: x + x.layout.positions[:, None])),
    ("dtypes", Faulty(lambda x: x.map(torch.Tensor.float))),
    ("inputs_untouched", Faulty(lambda x: x.map(torch.Tensor.relu_))),
    ("export", Faulty(per_item(torch.tanh))),
    ("export", Faulty(lambda x: x * (1 + torch.compiler.is_exporting()))),
]


@pytest.mark.parametrize(("name", "module"), FAULTS)
def test_each_check_can_fail(name, module):
    others = set(CHECKS) - {name}
    assert check(Faulty(lambda x: x), dim=4, skip=others).passed == [name]
    with pytest.raises(AssertionError, match=f"FAILED  {name}: "):
        check(module, dim=4, skip=others)


def test_every_check_has_a_faulty_module():
    assert {name for name, _ in FAULTS} == set(CHECKS)


def test_one_score_per_frame_and_one_result_per_item_raise_no_false_alarm():
    class Scores(harken.SequenceModule):
        def compute(self, x, context):
            return x.map(lambda frames: frames.sum(1))

    class Sums(nn.Module):
        def forward(self, x, lengths):
            return harken.pack(x, lengths).padded().sum(1)

    for module in Scores(), Sums():
        assert "alone_equals_batched" in check(module, dim=20, skip=["export"]).passed


def test_a_wrong_dim_is_not_a_broken_promise():
    with pytest.raises(ValueError, match=r"x must be \[batch, time, 4\]"):
        check(harken.FeedForward(dim=4), dim=5)


def test_says_why_a_check_does_not_apply():
    report = check(MasksByMultiplying(), dim=4, skip=["poisoned_padding", "export"])
    assert "take a window" in report.skipped["windows_hide_the_future"]


def test_leaves_the_module_and_the_generator_alone():
    module = harken.ConformerConvolution(dim=4, norm="batch")
    before = {name: x.clone() for name, x in module.state_dict().items()}, torch.get_rng_state()
    check(module, dim=4, skip=["export"])
    torch.testing.assert_close((module.state_dict(), torch.get_rng_state()), before)
    assert module.training


@pytest.mark.parametrize(
    ("options", "message"), [({}, "dim="), ({"dim": 4, "skip": ["x"]}, "skip")]
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(harken.FeedForward(dim=4), **options)


def test_a_frozen_model_keeps_the_promises():
    report = harken.testing.check(
        harken.freeze(harken.FeedForward(dim=64)), dim=64, skip=["export"]
    )
    assert "poisoned_padding" in report.passed
