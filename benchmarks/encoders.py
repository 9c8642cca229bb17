"""Two-layer encoders beside the peer that has the same architecture."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from torch import Tensor, nn

import harken
from benchmarks.batches import Batch, draw, runner, with_less_padding
from benchmarks.harness import Contest, Row
from benchmarks.onnx_runtime import in_onnx_runtime

LAYERS, DROPOUT = 2, 0.1
TARGETS = {"mixed": 5, "near-equal": 2.3, "one": 2.3}
# The peers that also run in ONNX Runtime.
EXPORTED = ("conformer-relative", "branchformer", "transformer-pre", "transformer-post")

Pair = tuple[nn.Module, nn.Module, Callable[[Batch], Tensor]]


def _speechbrain_conformer(positions: str, dim: int, heads: int, layers: int) -> Pair:
    from speechbrain.lobes.models.transformer.Conformer import ConformerEncoder
    from speechbrain.nnet.attention import RelPosEncXL

    kind = {"relative": "RelPosMHAXL", "rotary": "RoPEMHA"}[positions]
    peer = ConformerEncoder(layers, dim, 4 * dim, heads, dropout=DROPOUT, attention_type=kind)
    table = RelPosEncXL(dim) if positions == "relative" else lambda x: None
    ours = harken.ConformerEncoder(
        dim=dim, num_layers=layers, num_heads=heads, dropout=DROPOUT, positions=positions
    )
    peer.table = table  # Moves to a device with it.
    return ours, peer, lambda b: peer(b.x, src_key_padding_mask=b.padding, pos_embs=table(b.x))[0]


def _speechbrain_branchformer(dim: int, heads: int, layers: int) -> Pair:
    from speechbrain.lobes.models.transformer.Branchformer import BranchformerEncoder
    from speechbrain.nnet.attention import RelPosEncXL

    peer = BranchformerEncoder(layers, dim, heads, dropout=DROPOUT, csgu_linear_units=6 * dim)
    table = RelPosEncXL(dim)
    ours = harken.BranchformerEncoder(dim=dim, num_layers=layers, num_heads=heads, dropout=DROPOUT)
    return ours, peer, lambda b: peer(b.x, src_key_padding_mask=b.padding, pos_embs=table(b.x))[0]


def _torchaudio_conformer(dim: int, heads: int, layers: int) -> Pair:
    from torchaudio.models import Conformer

    peer = Conformer(dim, heads, 4 * dim, layers, 31, DROPOUT)
    ours = harken.ConformerEncoder(
        dim=dim,
        num_layers=layers,
        num_heads=heads,
        dropout=DROPOUT,
        positions=None,
        convolution=partial(harken.ConformerConvolution, norm="batch"),
    )
    return ours, peer, lambda b: peer(b.x, b.lengths)[0]


def _torch_transformer(norm_first: bool, dim: int, heads: int, layers: int) -> Pair:
    # With post-norm, torch.nn's fast path drops the padding too, outside attention.
    layer = nn.TransformerEncoderLayer(
        dim, heads, 4 * dim, DROPOUT, batch_first=True, norm_first=norm_first
    )
    norm = nn.LayerNorm(dim) if norm_first else None
    peer = nn.TransformerEncoder(layer, layers, norm, enable_nested_tensor=not norm_first)
    ours = harken.TransformerEncoder(
        dim=dim,
        num_layers=layers,
        num_heads=heads,
        dropout=DROPOUT,
        positions=None,
        norm_first=norm_first,
    )
    return (
        ours,
        peer,
        lambda b: peer(b.x, src_key_padding_mask=b.padding if b.x.shape[0] > 1 else None),
    )


ENCODERS = {
    "conformer-relative": ("SpeechBrain", partial(_speechbrain_conformer, "relative")),
    "conformer-rotary": ("SpeechBrain", partial(_speechbrain_conformer, "rotary")),
    "conformer-plain": ("torchaudio", _torchaudio_conformer),
    "branchformer": ("SpeechBrain", _speechbrain_branchformer),
    "transformer-pre": ("torch.nn", partial(_torch_transformer, True)),
    "transformer-post": ("torch.nn", partial(_torch_transformer, False)),
}


def encoder_flops(encoder: nn.Module, mode: str, batch: Batch) -> float:
    """Count each projection once per real frame, and attention's products per real pair."""
    lengths = batch.lengths.tolist()
    frames, pairs = sum(lengths), sum(n * n for n in lengths)
    total = 0
    for module in encoder.modules():
        if isinstance(module, nn.Linear):
            total += 2 * frames * module.weight.numel()
        elif isinstance(module, harken.MultiHeadAttention):
            total += 2 * 2 * pairs * module.query.out_features
        elif isinstance(module, harken.RelativePositions):
            # Its projection, counted above per frame, runs once per distance instead.
            total += 2 * (2 * max(lengths) - frames) * module.project.weight.numel()
            total += 2 * pairs * module.project.out_features
    return total * (3 if mode == "train" else 1)


def _contest(name: str, dim: int, shape: str, mode: str) -> Contest:
    _, make = ENCODERS[name]
    ours, peer, call_peer = make(dim, 8 if dim >= 512 else 4, LAYERS)
    padded = runner(peer, call_peer, mode)
    others = with_less_padding(padded, shape)
    if mode == "infer" and name in EXPORTED:
        others |= in_onnx_runtime(peer, call_peer, dim, shape)
    return Contest(
        draw=draw(shape, dim),
        ours=runner(ours, lambda b: ours(b.x, b.lengths), mode),
        peer=padded,
        flops=partial(encoder_flops, ours, mode),
        others=others,
    )


def rows() -> Iterator[Row]:
    sizes = [(dim, "mixed") for dim in (144, 256, 512)]
    sizes += [(256, shape) for shape in ("near-equal", "one", "tiny", "many-short")]
    for (name, (peer, _)), (dim, shape), mode in product(
        ENCODERS.items(), sizes, ("infer", "train")
    ):
        contest = partial(_contest, name, dim, shape, mode)
        yield Row(f"{name} {dim} {shape} {mode}", peer, contest, TARGETS.get(shape, 1))
