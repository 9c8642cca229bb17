import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("merge", [None, "concat", "sum"])
def test_stacked_layers_and_their_states_equal_pytorchs_on_each_item(cell, merge):
    options = {"num_layers": 2, "bidirectional": merge is not None}
    ours = harken.RecurrentEncoder(
        input_dim=3, hidden_dim=4, cell=cell, merge=merge or "concat", **options
    )
    theirs = getattr(nn, cell.upper())(3, 4, **options)
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(ours.parameters()), theirs.parameters()
    )
    x, lengths = torch.randn(4, 9, 3), [3, 9, 5, 0]
    x[0, 3:] = torch.nan
    y, states = ours.with_states(x, lengths)
    assert_close(ours(x, lengths), y)
    for item, length in enumerate(lengths[:3]):
        expected, final = theirs(x[item, :length])
        expected = expected[:, :4] + expected[:, 4:] if merge == "sum" else expected
        assert_close(y[item, :length], expected)
        actual = [part[:, item] for part in states if part is not None]
        assert_close(actual, final if cell == "lstm" else [final])
    assert not y[3].any()
    assert not states.hidden[:, 3].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell": "rnn"}, "'lstm'"),
        ({"merge": "sum"}, "merge"),
        ({"input_dim": 3, "embedding": harken.Embedding(vocab_size=5, dim=6)}, "gives 6"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        harken.RecurrentEncoder(hidden_dim=4, **options)


def test_reading_backwards_takes_no_window():
    encoder = harken.RecurrentEncoder(hidden_dim=4, bidirectional=True)
    with pytest.raises(harken.Unsupported, match="no window"):
        encoder(torch.randn(1, 3, 4), window=harken.Window.causal())
