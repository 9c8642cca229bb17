"""What SpeechBrain's recipes put before the encoder: features, their norm, and convolutions."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from harken.blocks.stack import ResizingStack, Stack
from harken.core.parts import resizes
from harken.interop import pytorch
from harken.interop.conversion import Conversion, converts, known_kind
from harken.layers.basic import Linear
from harken.layers.norms import FeatureNorm, UtteranceNorm
from harken.layers.strided import SpectrogramConvolution, SpectrogramResidual
from harken.speech.fbank import Fbank

_FEATURES, _CONVOLUTION = "speechbrain.processing.features", "speechbrain.lobes.models.convolution"
SEQUENCES = tuple(
    f"speechbrain.nnet.containers.{name}" for name in ("Sequential", "LengthsCapableSequential")
)
_CONV2D, _NORM = "speechbrain.nnet.CNN.Conv2d", "speechbrain.nnet.normalization.LayerNorm"


def in_a_row(parts: Iterable[nn.Module]) -> Stack | ResizingStack:
    parts = list(parts)
    return ResizingStack(parts) if any(map(resizes, parts)) else Stack(parts)


converts(*SEQUENCES)(lambda peer, c: in_a_row(map(c.part, peer.values())))


@converts("speechbrain.lobes.features.Fbank")
def _fbank(peer: Any, c: Conversion) -> nn.Module:
    stft = c.expect(peer.compute_STFT, f"{_FEATURES}.STFT")
    bank = c.expect(peer.compute_fbanks, f"{_FEATURES}.Filterbank")
    usual: dict[Any, dict[str, Any]] = {
        peer: {"deltas": False, "context": False, "requires_grad": False},
        stft: {"center": True, "pad_mode": "constant", "normalized_stft": False},
        bank: {"filter_shape": "triangular", "log_mel": True, "multiplier": 10, "db_multiplier": 0},
    }
    for part, settings in usual.items():
        for name, value in settings.items():
            if getattr(part, name) != value:
                c.refuse(
                    peer, f"it has {name}={getattr(part, name)!r}, and only {value!r} converts"
                )
    hamming = torch.hamming_window(stft.win_length, device="cpu")
    if not torch.allclose(stft.window.float().cpu(), hamming):
        c.refuse(peer, "its window is not Hamming's")
    c.discard(peer.compute_deltas.kernel)
    return Fbank(
        sample_rate=stft.sample_rate,
        num_mels=bank.n_mels,
        frame_length=stft.win_length,
        hop=stft.hop_length,
        fft_size=stft.n_fft,
        lowest=bank.f_min,
        highest=bank.f_max,
        floor=bank.amin,
        range_db=bank.top_db,
    )


@converts(f"{_FEATURES}.InputNormalization")
def _normalization(peer: Any, c: Conversion) -> nn.Module:
    if peer.length_dim != 1:
        c.refuse(peer, "its length_dim must be 1")
    least = peer.epsilon
    if peer.norm_type != "global":
        if not peer.std_norm:
            c.refuse(peer, "std_norm=False converts only with norm_type='global'")
        # For an item alone, the batch's statistics are its own.
        return UtteranceNorm(eps=least if peer.norm_type == "batch" else least**2)
    if peer.glob_mean.dim() != 1 or not len(peer.glob_mean):
        c.refuse(peer, "it has no mean for each feature yet. Train it, or load its checkpoint")
    ours = FeatureNorm(dim=len(peer.glob_mean))
    c.link(ours, "mean", peer, "glob_mean")
    fold = (lambda std: std.clamp(min=least)) if peer.std_norm else torch.ones_like
    c.link(ours, "deviation", peer, "glob_std", fold)
    return ours


@converts(f"{_CONVOLUTION}.ConvolutionFrontEnd")
def _front_end(peer: Any, c: Conversion) -> nn.Module:
    ours = in_a_row(map(c.part, peer.values()))
    if len(peer.input_shape) == 3:
        ours.input_dim = peer.input_shape[2]
    return ours


@converts(f"{_CONVOLUTION}.ConvBlock")
def _block(peer: Any, c: Conversion) -> nn.Module:
    axes = 2 if known_kind(peer.convs["conv_0"]) == _CONV2D else 1

    def part(layer: Any) -> nn.Module:
        if known_kind(layer) != _NORM:
            return c.part(layer)
        return c.part(layer.norm, lambda norm, c: pytorch.same(norm, c, axes=axes))

    branch = in_a_row(map(part, peer.convs.values()))
    if peer.reduce_conv is None:
        return branch
    convolution, norm = peer.reduce_conv.values()
    pointwise = c.expect(c.expect(convolution, _CONV2D).conv, nn.Conv2d)
    project = Linear(pointwise.in_channels, pointwise.out_channels)
    c.link_all(project, pointwise, lambda weight: weight.flatten(1))
    ours = SpectrogramResidual(branch=branch, shortcut=Stack([project, part(norm)]))
    return c.graft(ours, dropout=peer.drop)


@converts(_CONV2D)
def _convolution(peer: Any, c: Conversion) -> nn.Module:
    layer = c.expect(peer.conv, nn.Conv2d)
    if peer.swap or peer.skip_transpose or peer.max_norm is not None:
        c.refuse(peer, "it has swap, skip_transpose or max_norm")
    if peer.padding != "same" or peer.padding_mode not in ("reflect", "constant"):
        c.refuse(peer, "only padding='same' converts, with zeros or a reflection")
    if (
        len({*layer.kernel_size}) + len({*layer.stride}) > 2
        or max(*layer.dilation, layer.groups) > 1
    ):
        c.refuse(peer, "only a square kernel and stride convert, without dilation or groups")
    if peer.unsqueeze and layer.out_channels == 1:
        c.refuse(peer, "it drops the axis of its one channel")
    ours = SpectrogramConvolution(
        channels=layer.in_channels,
        output_channels=layer.out_channels,
        kernel_size=layer.kernel_size[0],
        stride=layer.stride[0],
        reflect=peer.padding_mode == "reflect",
        bias=layer.bias is not None,
    )
    return c.link_all(ours, layer, lambda weight: weight.mT)  # SpeechBrain has time last.
