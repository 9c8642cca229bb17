"""Wav2Vec2-Conformer with a CTC head, rotary or relative (Wang et al., 2020)."""

from typing import Any

import torch
from torch import nn

from harken.interop.checkpoints.conformer import conformer
from harken.interop.checkpoints.folder import Checkpoint
from harken.layers.activations import make_activation
from harken.layers.basic import Dropout, Linear
from harken.layers.norms import UtteranceNorm
from harken.layers.strided import StridedConvolution
from harken.speech.ctc import CTCRecognizer
from harken.speech.positions import StoredRotaryPositions
from harken.speech.tokenizer import from_parts

_NAMES = {
    r"^frontend\.1\.(\d+)\.0": r"feature_extractor.conv_layers.\1.conv",
    r"^frontend\.1\.(\d+)\.1": r"feature_extractor.conv_layers.\1.layer_norm",
    r"^frontend\.2": "feature_projection.layer_norm",
    r"^frontend\.3": "feature_projection.projection",
    r"^encoder\.norm": "encoder.layer_norm",
    "^(?!head)": "wav2vec2_conformer.",
    "^head": "lm_head",
    r"\.blocks\.": ".layers.",
    r"(\d)\.norm\.": r"\1.final_layer_norm.",
    "first_norm": "ffn1_layer_norm",
    "last_norm": "ffn2_layer_norm",
    "attention_norm": "self_attn_layer_norm",
    "convolution_norm": "conv_module.layer_norm",
    "first_feed_forward": "ffn1",
    "last_feed_forward": "ffn2",
    r"(ffn\d)\.expand": r"\1.intermediate_dense",
    r"(ffn\d)\.project": r"\1.output_dense",
    r"attention\.(q|k|v|out)\w+": r"self_attn.linear_\1",
    r"attention\.positions\.project": "self_attn.linear_pos",
    r"attention\.positions\.content_bias": "self_attn.pos_bias_u",
    r"attention\.positions\.position_bias": "self_attn.pos_bias_v",
    r"convolution\.expand": "conv_module.pointwise_conv1",
    r"convolution\.project": "conv_module.pointwise_conv2",
    r"convolution\.depthwise": "conv_module.depthwise_conv",
    r"convolution\.norm": "conv_module.batch_norm",
}
_FREQUENCIES = "wav2vec2_conformer.encoder.embed_positions.inv_freq"
# The original never reads the first, and masks frames with the third. The second is an argument.
_UNUSED = "pos_conv_embed|inv_freq|masked_spec_embed"


def load(checkpoint: Checkpoint) -> nn.Module:
    config, features = checkpoint.config, checkpoint.preprocessor()
    config.expect(feat_extract_norm="layer", add_adapter=False)
    dim, eps, widths = config["hidden_size"], config["layer_norm_eps"], config["conv_dim"]

    def positions() -> Any:
        if config["position_embeddings_type"] != "rotary":
            return config["position_embeddings_type"]
        return StoredRotaryPositions(frequencies=checkpoint.weight(_FREQUENCIES).tolist())

    def stage(before: int, after: int, kernel_size: int, stride: int) -> nn.Module:
        return nn.Sequential(
            StridedConvolution(
                dim=before,
                output_dim=after,
                kernel_size=kernel_size,
                stride=stride,
                padded=False,
                bias=config["conv_bias"],
            ),
            nn.LayerNorm(after),
            make_activation(config.activation("feat_extract_activation")),
        )

    with torch.device("meta"):
        model = CTCRecognizer(
            frontend=nn.Sequential(
                UtteranceNorm(eps=1e-7) if features["do_normalize"] else nn.Identity(),
                nn.Sequential(
                    *map(
                        stage,
                        [1, *widths],
                        widths,
                        config["conv_kernel"],
                        config["conv_stride"],
                        strict=False,
                    )
                ),
                nn.LayerNorm(widths[-1], eps),
                Linear(widths[-1], dim),
                Dropout(config["feat_proj_dropout"]),
            ),
            encoder=conformer(
                config,
                positions=positions,
                kernel_size=config["conv_depthwise_kernel_size"],
                dropout=config["hidden_dropout"],
                bias=True,
                convolution_bias=False,
                norm=nn.LayerNorm(dim, eps),
            ),
            vocab_size=config["vocab_size"],
            tokenizer=_tokenizer(checkpoint),
            sample_rate=features["sampling_rate"],
            blank=config["pad_token_id"],
        )
    return checkpoint.fill(model, _NAMES, unused=_UNUSED)


def _tokenizer(checkpoint: Checkpoint) -> Any:
    """Characters, among which a bar stands for the space."""
    stored = checkpoint.settings("vocab.json")
    vocabulary = {" " if token == "|" else token: index for token, index in stored.items()}
    special = [token for token in vocabulary if token[0] + token[-1] in ("<>", "[]")]
    unknown = next((token for token in special if "unk" in token.lower()), None)
    letters = "".join(token for token in vocabulary if len(token) == 1)
    capitals = [
        {"type": "Replace", "pattern": {"String": letter.lower()}, "content": letter}
        for letter in letters
        if letter.isupper()
    ]
    return from_parts(
        model={"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": unknown},
        normalizer={"type": "Sequence", "normalizers": capitals} if letters.isupper() else None,
        decoder={"type": "Fuse"},
        special=special,
    )
