"""Parakeet and Nemotron: relative Conformers on log-mel features (Rekesh et al., 2023)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harken.core.window import Window
from harken.interop.checkpoints.conformer import conformer
from harken.interop.checkpoints.folder import Checkpoint
from harken.layers.embedding import Embedding
from harken.layers.norms import UtteranceNorm
from harken.layers.recurrent import RecurrentEncoder
from harken.layers.subsampling import ConvolutionalSubsampling
from harken.speech.ctc import CTCRecognizer
from harken.speech.features import LogMel
from harken.speech.transducer import TransducerRecognizer

_NAMES = {
    r"^head": "ctc_head",
    r"^project": "encoder_projector",
    r"^predictor\.embedding\.table": "decoder.embedding",
    r"^predictor\.decoder\.layers\.(\d+)\.(\w+)0": r"decoder.lstm.\2\1",
    r"^predictor\.head": "decoder.decoder_projector",
    r"^joiner\.1": "joint.head",
    r"^frontend\.\d\.project": "encoder.subsampling.linear",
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
_NEMOTRON_NAMES = {
    r"^frontend\.1\.stages\.0": "encoder.subsampling.conv_in",
    **{
        rf"^frontend\.1\.stages\.{n + 1}\.{ours}": f"encoder.subsampling.layers.{n}.{theirs}."
        for ours, theirs in ((r"pointwise\.", "pointwise_conv"), ("", "depthwise_conv"))
        for n in range(3)
    },
    **_NAMES,
}


def load_ctc(checkpoint: Checkpoint) -> nn.Module:
    with torch.device("meta"):
        blank = checkpoint.config["pad_token_id"]
        model = CTCRecognizer(**_shared_parts(checkpoint, streaming=False), blank=blank)
    return checkpoint.fill(model, _NAMES, _folds(checkpoint, model))


def load_transducer(checkpoint: Checkpoint, *, streaming: bool = False) -> nn.Module:
    config = checkpoint.config
    width = config["decoder_hidden_size"]
    with torch.device("meta"):
        model = TransducerRecognizer(
            **_shared_parts(checkpoint, streaming=streaming),
            predictor=RecurrentEncoder(hidden_dim=width, num_layers=config["num_decoder_layers"]),
            embedding=Embedding(vocab_size=config["vocab_size"], dim=width, scale=1.0),
            joiner_dim=width,
            activation=config.activation("hidden_act"),
            durations=tuple(config.get("durations", ())),
            blank=config["blank_token_id"],
            max_tokens_per_frame=config["max_symbols_per_step"],
        )
    return checkpoint.fill(
        model, _NEMOTRON_NAMES if streaming else _NAMES, _folds(checkpoint, model)
    )


def _shared_parts(checkpoint: Checkpoint, *, streaming: bool) -> dict[str, Any]:
    config, features = checkpoint.config["encoder_config"], checkpoint.preprocessor()
    config.expect(subsampling_conv_kernel_size=3, subsampling_conv_stride=2)
    config.expect(subsampler_hidden_act="relu")
    mel = LogMel(
        sample_rate=features["sampling_rate"],
        num_mels=config["num_mel_bins"],
        frame_length=features["win_length"],
        hop=features["hop_length"],
        fft_size=features["n_fft"],
        floor=2**-24,
        periodic=False,
        center=True,
        delay=streaming,
        preemphasis=features["preemphasis"] or 0.0,
    )
    subsampling = ConvolutionalSubsampling(
        input_dim=mel.dim,
        dim=config["hidden_size"],
        factor=config["subsampling_factor"],
        channels=config["subsampling_conv_channels"],
        separable=True,
        padding="delayed" if streaming else "same",
    )
    norms, window = [UtteranceNorm(eps=1e-10, unbiased=True)], None
    if streaming:
        chunk, left = config["default_num_lookahead_tokens"] + 1, config["sliding_window"] - 1
        norms, window = [], Window.chunked(chunk, left // chunk if left >= 0 else None)
    return {
        "frontend": nn.Sequential(mel, *norms, subsampling),
        "encoder": conformer(
            config,
            positions=lambda: "relative",
            kernel_size=config["conv_kernel_size"],
            dropout=0.0,
            bias=config["attention_bias"],
            convolution_bias=config.get("convolution_bias", True),
            window=window,
        ),
        "vocab_size": checkpoint.config["vocab_size"],
        "tokenizer": checkpoint.tokenizer(),
        "sample_rate": mel.sample_rate,
    }


def _folds(checkpoint: Checkpoint, model: Any) -> dict[str, Callable[[Tensor], Tensor]]:
    config = checkpoint.config["encoder_config"]
    scale = config["hidden_size"] ** 0.5 if config["scale_input"] else 1.0

    def bands_first(weight: Tensor) -> Tensor:
        return weight.unflatten(1, (config["subsampling_conv_channels"], -1)).mT * scale

    project = f"frontend.{len(model.frontend) - 1}.project"
    return {f"{project}.weight": bands_first, f"{project}.bias": lambda bias: bias * scale}
