import io

import pytest
import sentencepiece

from harken.speech.tokenizer import compiled, from_json, incremental_decoder, to_json

TEXTS = ["the cat sat on the mat", "that ﬁne cat  ate the hat ", "a naïve man met ten men"]


def trained(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        hard_vocab_limit=False,
        minloglevel=2,
        **{"vocab_size": 30} | options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({"model_type": "unigram"}, ["the mean oaf"]),
        ({"model_type": "bpe"}, ["the mean oaf"]),
        ({"model_type": "char"}, ["the mean oaf"]),
        ({"model_type": "word"}, []),
        ({"model_type": "bpe", "byte_fallback": True, "vocab_size": 290}, ["the 你 cat"]),
    ],
    ids=str,
)
def test_sentencepiece_models_keep_their_tokens_and_texts(options, more):
    peer = trained(**options)
    ours = from_json(to_json(compiled(peer)).decode())
    assert ours.get_vocab_size() == peer.vocab_size()
    for text in TEXTS + more:
        tokens, decode = peer.encode(text), incremental_decoder(ours)
        assert ours.encode(text).ids == tokens
        assert ours.decode([peer.bos_id(), *tokens, peer.eos_id()]) == peer.decode(tokens)
        assert "".join(decode(token) or "" for token in tokens) == peer.decode(tokens)
