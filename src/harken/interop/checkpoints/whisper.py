"""Whisper, a Transformer encoder and decoder (Radford et al., 2022)."""

from functools import partial
from typing import Any

import torch
from torch import nn

from harken.blocks.decoder import TransformerDecoder
from harken.blocks.transformer import TransformerEncoder
from harken.interop.checkpoints.folder import Checkpoint
from harken.interop.checkpoints.whisper_settings import decoding_settings
from harken.layers.attention import MultiHeadAttention
from harken.layers.convolution import Convolution
from harken.layers.embedding import Embedding
from harken.layers.feed_forward import FeedForward
from harken.layers.strided import StridedConvolution
from harken.speech.whisper import WhisperRecognizer
from harken.speech.whisper_features import WhisperFeatures

_NAMES = {
    r"^source\.1": "encoder.conv1",
    r"^source\.3": "encoder.conv2",
    r"^(target\.table|head)": "decoder.embed_tokens",
    "^": "model.",
    r"positions\.embedding": "embed_positions",
    r"coder\.norm": "coder.layer_norm",
    r"\.blocks\.": ".layers.",
    "cross_attention": "encoder_attn",
    "attention": "self_attn",
    "attn_norm": "attn_layer_norm",
    r"attn\.(q|k|v|out)\w+": r"attn.\1_proj",
    "feed_forward_norm": "final_layer_norm",
    r"feed_forward\.expand": "fc1",
    r"feed_forward\.project": "fc2",
}


def load(checkpoint: Checkpoint) -> nn.Module:
    config, generation = checkpoint.config, checkpoint.settings("generation_config.json")
    config.expect(scale_embedding=False, tie_word_embeddings=True)
    checkpoint.preprocessor().expect(sampling_rate=16_000, hop_length=160, n_fft=400)
    dim, bands, vocab_size = config["d_model"], config["num_mel_bins"], config["vocab_size"]
    bias = ("query", "value", "output")
    attention = partial(MultiHeadAttention, bias=bias, dropout=config["attention_dropout"])

    def sizes(side: str, max_length: int) -> dict[str, Any]:
        return {
            "dim": dim,
            "num_layers": config[f"{side}_layers"],
            "num_heads": config[f"{side}_attention_heads"],
            "ffn_dim": config[f"{side}_ffn_dim"],
            "layer_drop": config[f"{side}_layerdrop"],
            "dropout": config["dropout"],
            "positions": "learned",
            "max_length": max_length,
            "activation": config.activation("activation_function"),
            "attention": attention,
            "feed_forward": partial(FeedForward, dropout=config["activation_dropout"]),
        }

    settings = decoding_settings(generation)
    frames = config["max_source_positions"]
    with torch.device("meta"):
        encoder: Any = TransformerEncoder(**sizes("encoder", frames))
        model = WhisperRecognizer(
            source=nn.Sequential(
                WhisperFeatures(num_mels=bands, frames=2 * frames),
                Convolution(dim=bands, output_dim=dim, kernel_size=3),
                nn.GELU(),
                StridedConvolution(dim=dim, output_dim=dim, kernel_size=3, stride=2),
                nn.GELU(),
            ),
            encoder=encoder,
            target=Embedding(vocab_size=vocab_size, dim=dim, scale=1.0),
            decoder=TransformerDecoder(
                **sizes("decoder", config["max_target_positions"]), cross_attention=attention
            ),
            vocab_size=vocab_size,
            tokenizer=checkpoint.tokenizer(),
            settings=settings,
        )
    encoder.positions.requires_grad_(False)  # They are sinusoids.
    checkpoint.fill(model, _NAMES, unused="proj_out")
    model.tie()
    return model
