import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from tests import reference
from tests.reference import randomized


def recurrent(**options):
    return harken.RecurrentEncoder(input_dim=3, hidden_dim=4, **options)


def test_an_item_is_embedded_encoded_pooled_and_classified():
    model = harken.Classifier(
        frontend=harken.Embedding(vectors=(vectors := torch.randn(9, 3))),
        encoder=recurrent(bidirectional=True),
        pooling="ends",
        num_classes=5,
    ).eval()
    logits = model(torch.tensor([[1, 2, -1], [3, 4, 5], [-1, -1, -1]]), [2, 3, 0])
    for row, tokens in zip(logits, ([1, 2], [3, 4, 5]), strict=False):
        _, (final, _) = model.encoder.layers[0](vectors[tokens])
        assert_close(row, model.head(final.flatten()))
    assert_close(logits[2], model.head.bias)


@pytest.mark.parametrize(
    "head",
    [nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), harken.TwoLayer(dim=4)],
)
def test_any_head_serves_items_and_frames(head):
    encoder, x = recurrent(), torch.randn(2, 5, 3)
    frames = encoder.layers[0](x[1:, :3])[0]
    logits = harken.Classifier(encoder=encoder, head=head).eval()(x, [5, 3])
    assert_close(logits[1], head(frames.mean(1, keepdim=True))[0, 0])
    logits, lengths = harken.FrameClassifier(encoder=encoder, head=head).eval()(x, [5, 3])
    assert_close(logits[1:, :3], head(frames))
    assert lengths.tolist() == [5, 3]
    assert not logits[1, 3:].any()


def test_frame_logits_have_the_subsampled_lengths():
    frontend = harken.ConvolutionalSubsampling(input_dim=8, dim=3, factor=2)
    model = harken.FrameClassifier(frontend=frontend, encoder=recurrent(), num_classes=2)
    logits, lengths = model(torch.randn(2, 9, 8), [9, 4])
    assert (logits.shape, lengths.tolist()) == ((2, 5, 2), [5, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": None}, "either num_classes"),
        ({"head": nn.Linear(4, 2)}, "either num_classes"),
        ({"num_classes": None, "head": nn.Linear(5, 2)}, "must take 4 features"),
        ({"num_classes": None, "head": nn.Conv1d(4, 2, 1)}, "head holds a Conv1d"),
        ({"frontend": nn.Linear(2, 7)}, "gives 7 features"),
        ({"encoder": nn.LSTM(3, 4)}, "encoder"),
        ({"encoder": harken.PooledEncoder(encoder=recurrent()), "pooling": "max"}, "pools them"),
        ({"pooling": "ends"}, "pooling='last'"),
        ({"pooling": "ends", "encoder": recurrent(bidirectional=True, merge="sum")}, "'concat'"),
    ],
)
def test_mistakes_are_named_when_built(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        harken.Classifier(**{"encoder": recurrent(), "num_classes": 2} | options)


def test_a_token_to_token_transformer_shares_its_embedding_and_follows_the_formulas():
    sizes = {"dim": 8, "num_layers": 1, "num_heads": 2, "norm": harken.ScaleNorm}
    embedding = harken.Embedding(vocab_size=9, dim=8)
    model = harken.SequenceToSequence(
        source=embedding,
        target=embedding,
        encoder=harken.TransformerEncoder(**sizes),
        decoder=harken.TransformerDecoder(**sizes),
        vocab_size=9,
    )
    model = randomized(model).double()
    assert sum(isinstance(part, nn.Embedding) for part in model.modules()) == 1

    def embed(tokens):
        times = torch.stack([reference.sinusoid(time, 8) for time in range(len(tokens))])
        return embedding.table.weight[tokens] * 8**0.5 + times

    def norm(layer, x):
        return layer.gain * x / (x.square().sum(1, keepdim=True) + 1e-5).sqrt()

    def attend(block, name, x, **options):
        normed = norm(getattr(block, f"{name}_norm"), x)
        return x + reference.attention(getattr(block, name), None, normed, **options)[0]

    def finish(stack, x):
        block = stack.blocks[0]
        hidden = block.feed_forward.expand(norm(block.feed_forward_norm, x)).relu()
        return norm(stack.norm, x + block.feed_forward.project(hidden))

    source, targets = torch.randint(9, (2, 7)), torch.randint(9, (2, 4))
    encoding, decoding = model.encoder.blocks[0], model.decoder.blocks[0]
    memory = finish(model.encoder, attend(encoding, "attention", embed(source[1, :5])))
    y = attend(decoding, "attention", embed(targets[1, :3]), window=harken.Window.causal())
    y = finish(model.decoder, attend(decoding, "cross_attention", y, memory=memory))
    assert_close(
        model(source, [7, 5], targets=targets, target_lengths=[4, 3])[1, :3], model.head(y)
    )
