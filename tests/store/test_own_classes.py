import pytest
import torch
from torch import nn

import harken


class Block(harken.SequenceModule):
    def __init__(self, *, dim, gain=1.0):
        super().__init__()
        self.project, self._gain = harken.Linear(dim, dim), gain

    def compute(self, x, context):
        return x.map(self.project) * self._gain


class Shift(nn.Module):
    def __init__(self, amount=0.0):
        super().__init__()
        self.amount = amount

    def forward(self, x):
        return x + self.amount


class Forgetful(Shift):
    def __init__(self, part=0.0):
        super().__init__(2 * part)


def test_they_are_named_at_saving_and_given_at_loading(tmp_path, caplog):
    encoder = harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2, feed_forward=Block)
    model, x = harken.Stack([encoder, Block(dim=8, gain=3), Shift(2)]).eval(), torch.randn(1, 5, 8)
    harken.save(model, tmp_path)
    assert "classes=[Block, Shift]" in caplog.text
    with pytest.raises(harken.Unsupported, match=r"classes=\[Block, Shift\]"):
        harken.load(tmp_path, classes=[Block])
    assert torch.equal(harken.load(tmp_path, classes=[Shift, Block])(x), model(x))


@pytest.mark.parametrize(
    ("make", "change", "cause"),
    [
        (lambda: Forgetful(1), lambda part: None, "keeps no attribute"),
        (lambda: Block(dim=8), lambda part: setattr(part, "_gain", 5), "_gain"),
        (Shift, lambda part: setattr(part, "table", torch.ones(3)), "table"),
        (Shift, lambda part: part.register_buffer("b", torch.ones(3), persistent=False), "changed"),
    ],
)
def test_what_cannot_be_built_again_is_said_at_saving(make, change, cause, tmp_path, caplog):
    change(part := make())
    harken.save(harken.Stack([part]), tmp_path)
    assert "weights only" in caplog.text
    assert cause in caplog.text
