"""Shared heads, gated layers, ALiBi, dilation and a converted front end, beside their peers."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

import harken
from benchmarks.batches import Batch, draw, runner, with_less_padding
from benchmarks.harness import Contest, Row

DIM = 256
Pair = tuple[nn.Module, nn.Module, Callable[[Batch], Tensor]]


def _llama() -> Pair:
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": DIM, "intermediate_size": 688, "num_hidden_layers": 2, "vocab_size": 8}
    peer = LlamaModel(LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2))
    ours = harken.TransformerEncoder(
        dim=DIM,
        num_layers=2,
        num_heads=8,
        dropout=0.0,
        positions="rotary",
        window=harken.Window.causal(),
        activation="silu",
        norm=nn.RMSNorm,
        attention=partial(harken.MultiHeadAttention, num_kv_heads=2, bias=False),
        feed_forward=partial(harken.GatedFeedForward, bias=False),
    )
    return ours, peer, lambda b: peer(inputs_embeds=b.x, use_cache=False).last_hidden_state


def _alibi() -> Pair:
    peer = nn.MultiheadAttention(DIM, 4, batch_first=True)
    slopes = torch.tensor(harken.AlibiPositions.slopes(4))[:, None, None]

    def call(b: Batch) -> Tensor:
        times = torch.arange(b.x.shape[1])
        bias = (-slopes * (times[:, None] - times).abs()).masked_fill(
            b.padding[:, None, None], -1e9
        )
        return peer(b.x, b.x, b.x, attn_mask=bias.flatten(0, 1), need_weights=False)[0]

    return harken.MultiHeadAttention(dim=DIM, num_heads=4, positions="alibi"), peer, call


def _dilated(groups: int) -> Pair:
    peer = nn.Conv1d(DIM, DIM, 5, padding=6, dilation=3, groups=groups)
    ours = harken.Convolution(dim=DIM, kernel_size=5, dilation=3, groups=groups)
    return ours, peer, lambda b: peer(b.x.mT).mT


def _downsampled() -> Pair:
    peer = harken.ConformerEncoder(dim=DIM, num_layers=2, num_heads=4)
    return harken.Downsampled(peer, factor=2), peer, lambda b: peer(b.x, b.lengths)


def _front_end() -> Pair:
    from speechbrain.lobes.features import Fbank
    from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
    from speechbrain.nnet.containers import Sequential

    blocks = ConvolutionFrontEnd(
        (1, 10, 80), 2, 1, (64, 32), strides=(2, 2), residuals=(False,) * 2
    )
    peer = Sequential(Fbank(n_mels=80), blocks)
    return harken.convert(peer), peer, lambda b: peer(b.x)


CASES = {
    "llama": ("transformers", _llama),
    "alibi": ("torch.nn", _alibi),
    "dilated": ("torch.nn", partial(_dilated, 1)),
    "dilated-depthwise": ("torch.nn", partial(_dilated, DIM)),
    "downsampled": ("the same encoder at the full rate", _downsampled),
    "front-end": ("SpeechBrain", _front_end),
}


def _contest(name: str, shape: str, mode: str) -> Contest:
    ours, peer, call_peer = CASES[name][1]()

    def call(b: Batch) -> Tensor:
        y = ours(b.x, b.lengths)
        return y[0] if isinstance(y, tuple) else y

    padded = runner(peer, call_peer, mode)
    batches = draw(shape, "samples" if name == "front-end" else DIM)
    return Contest(
        batches, runner(ours, call, mode), padded, others=with_less_padding(padded, shape)
    )


def rows() -> Iterator[Row]:
    for name, shape, mode in product(CASES, ("tiny", "mixed", "tenfold"), ("infer", "train")):
        yield Row(
            f"option {name} {shape} {mode}", CASES[name][0], partial(_contest, name, shape, mode)
        )
