"""Single layers and decoders, each beside the SpeechBrain module that it was converted from."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

import harken
from benchmarks.batches import Batch, draw, runner
from benchmarks.harness import Contest, Row

DIM, HEADS = 256, 4

Calls = tuple[nn.Module, Callable[[Batch], Tensor]]


def _mixer(name: str) -> Calls:
    from speechbrain.nnet import attention, hypermixing

    peer: Any = {
        "attention-regular": partial(attention.MultiheadAttention, HEADS, DIM),
        "attention-relative": partial(attention.RelPosMHAXL, DIM, HEADS),
        "attention-rotary": partial(attention.RoPEMHA, DIM, HEADS),
        "hypermixing": partial(hypermixing.HyperMixing, DIM, 4 * DIM, num_heads=HEADS),
    }[name]()
    table = attention.RelPosEncXL(DIM) if name == "attention-relative" else lambda x: None
    return peer, lambda b: peer(b.x, b.x, b.x, key_padding_mask=b.padding, pos_embs=table(b.x))[0]


def _framewise(name: str) -> Calls:
    from speechbrain.lobes.models.transformer import Branchformer, Conformer
    from speechbrain.nnet.attention import PositionalwiseFeedForward

    peer = {
        "feed-forward": partial(PositionalwiseFeedForward, 4 * DIM, input_size=DIM),
        "convolution": partial(Conformer.ConvolutionModule, DIM),
        "gating": partial(Branchformer.ConvolutionBranch, DIM, 6 * DIM),
    }[name]()
    return peer, lambda b: peer(b.x)


def _convolutional_block(name: str) -> Calls:
    from speechbrain.lobes.models.transformer.Transformer import TransformerEncoderLayer

    peer = TransformerEncoderLayer(4 * DIM, HEADS, DIM, ffn_type="1dcnn")
    return peer, lambda b: peer(b.x, src_key_padding_mask=b.padding)[0]


def _targets(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """A token for about six frames."""
    return batch.x[:, ::6], (batch.lengths + 5) // 6, batch.padding[:, ::6]


def _decoder(name: str) -> Calls:
    from speechbrain.lobes.models.transformer import Transformer

    peer = Transformer.TransformerDecoder(2, HEADS, 4 * DIM, DIM, dropout=0.1)

    def call(b: Batch) -> Tensor:
        x, _, padding = _targets(b)
        return peer(x, b.x, Transformer.get_lookahead_mask(x).bool(), None, padding, b.padding)[0]

    return peer, call


def _recurrent_decoder(name: str) -> Calls:
    from speechbrain.nnet.RNN import AttentionalRNNDecoder

    kind = name.removeprefix("decoder-")
    peer = AttentionalRNNDecoder("gru", kind, DIM, DIM, 1, DIM, DIM, channels=10, kernel_size=15)
    return peer, lambda b: peer(_targets(b)[0], b.x, b.lengths / b.x.shape[1])[0]


LAYERS = {
    **dict.fromkeys(("attention-regular", "attention-relative", "attention-rotary"), _mixer),
    "hypermixing": _mixer,
    **dict.fromkeys(("feed-forward", "convolution", "gating"), _framewise),
    "block-convolutional": _convolutional_block,
    "decoder-transformer": _decoder,
    **{f"decoder-{kind}": _recurrent_decoder for kind in ("content", "location", "keyvalue")},
}


def _contest(name: str, shape: str, mode: str) -> Contest:
    peer, call_peer = LAYERS[name](name)
    ours = harken.convert(peer)

    def call(b: Batch) -> Tensor:
        if name.startswith("decoder"):
            return ours(*_targets(b)[:2], memory=b.x, memory_lengths=b.lengths)
        return ours(b.x, b.lengths)

    return Contest(draw(shape, DIM), runner(ours, call, mode), runner(peer, call_peer, mode))


def rows() -> Iterator[Row]:
    for name, shape, mode in product(LAYERS, ("mixed", "one", "tiny"), ("infer", "train")):
        yield Row(
            f"layer {name} {shape} {mode}", "SpeechBrain", partial(_contest, name, shape, mode)
        )
