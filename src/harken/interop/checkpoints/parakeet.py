"""Parakeet CTC, a relative Conformer on log-mel features (Rekesh et al., 2023)."""

import torch
from torch import Tensor, nn

from harken.interop.checkpoints.conformer import conformer
from harken.interop.checkpoints.folder import Checkpoint
from harken.layers.norms import UtteranceNorm
from harken.layers.subsampling import ConvolutionalSubsampling
from harken.speech.ctc import CTCRecognizer
from harken.speech.features import LogMel

_NAMES = {
    r"^head": "ctc_head",
    r"^frontend\.2\.project": "encoder.subsampling.linear",
    r"^frontend\.2\.stages\.": "encoder.subsampling.layers.#",
    **{rf"#{stage}\.pointwise": str(3 * stage) for stage in range(4)},
    **{f"#{stage}": str(max(3 * stage - 1, 0)) for stage in range(4)},
    r"\.blocks\.": ".layers.",
    r"(\d)\.norm\.": r"\1.norm_out.",
    "first_norm": "norm_feed_forward1",
    "last_norm": "norm_feed_forward2",
    "attention_norm": "norm_self_att",
    "convolution_norm": "norm_conv",
    "first_feed_forward": "feed_forward1",
    "last_feed_forward": "feed_forward2",
    r"(forward\d)\.expand": r"\1.linear1",
    r"(forward\d)\.project": r"\1.linear2",
    r"attention\.(q|k|v|o)\w+": r"self_attn.\1_proj",
    r"attention\.positions\.project": "self_attn.relative_k_proj",
    r"attention\.positions\.content_bias": "self_attn.bias_u",
    r"attention\.positions\.position_bias": "self_attn.bias_v",
    r"convolution\.expand": "conv.pointwise_conv1",
    r"convolution\.project": "conv.pointwise_conv2",
    r"convolution\.depthwise": "conv.depthwise_conv",
    r"convolution\.norm": "conv.norm",
}


def load(checkpoint: Checkpoint) -> nn.Module:
    config, features = checkpoint.config["encoder_config"], checkpoint.preprocessor()
    dim, channels = config["hidden_size"], config["subsampling_conv_channels"]
    config.expect(subsampling_conv_kernel_size=3, subsampling_conv_stride=2)
    config.expect(subsampler_hidden_act="relu")
    with torch.device("meta"):
        mel = LogMel(
            sample_rate=features["sampling_rate"],
            num_mels=config["num_mel_bins"],
            frame_length=features["win_length"],
            hop=features["hop_length"],
            fft_size=features["n_fft"],
            floor=2**-24,
            periodic=False,
            center=True,
            preemphasis=features["preemphasis"] or 0.0,
        )
        subsampling = ConvolutionalSubsampling(
            input_dim=mel.dim,
            dim=dim,
            factor=config["subsampling_factor"],
            channels=channels,
            separable=True,
        )
        model = CTCRecognizer(
            frontend=nn.Sequential(mel, UtteranceNorm(eps=1e-10, unbiased=True), subsampling),
            encoder=conformer(
                config,
                positions=lambda: "relative",
                kernel_size=config["conv_kernel_size"],
                dropout=0.0,
                bias=config["attention_bias"],
                convolution_bias=config.get("convolution_bias", True),
            ),
            vocab_size=checkpoint.config["vocab_size"],
            tokenizer=checkpoint.tokenizer(),
            sample_rate=mel.sample_rate,
            blank=checkpoint.config["pad_token_id"],
        )
    scale = dim**0.5 if config["scale_input"] else 1.0

    def bands_first(weight: Tensor) -> Tensor:
        return weight.unflatten(1, (channels, -1)).mT * scale

    folds = {
        "frontend.2.project.weight": bands_first,
        "frontend.2.project.bias": lambda b: b * scale,
    }
    return checkpoint.fill(model, _NAMES, folds)
