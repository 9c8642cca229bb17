"""The transducer: an encoder, a predictor and a joiner (Graves, 2012)."""

import math
from collections.abc import Sequence
from typing import Literal, Unpack

import torch
from torch import Tensor, nn

from harken.blocks.stack import Stack
from harken.core.checks import Lengths, check_choice, check_counts
from harken.core.context import Context
from harken.core.module import Module, Options
from harken.core.packed import Packed
from harken.core.parts import apply
from harken.core.widths import input_dim, output_dim
from harken.core.window import Window
from harken.layers.activations import Activation, make_activation
from harken.layers.basic import Linear
from harken.layers.convolution import DepthwiseConvolution
from harken.layers.recurrent import RecurrentEncoder
from harken.models.classifiers import FrameClassifier, add_encoder, check_gives_frames
from harken.models.language import Predictor
from harken.models.lattice import Lattice, check_durations, join
from harken.models.tokens import Tokens, as_tokens, check_tokens, tokens_beside
from harken.runtime.modes import beside_view, eval_view
from harken.runtime.scorers import Scorer
from harken.runtime.search import Hypothesis, check_search
from harken.runtime.streaming import Stream, stream
from harken.runtime.transducer_search import GreedySearch, search_beams


class Transducer(Module):
    """An RNN-T or, with ``durations``, a token-and-duration transducer (Xu et al., 2023).

    Args:
        encoder: Any encoder.
        vocab_size: How many tokens, the blank included.
        frontend: As for `CTCModel`.
        predictor: What reads the embedded tokens so far: ``"recurrent"``, an LSTM; ``"stateless"``,
            a convolution of the last two (Ghodsi et al., 2020); or any module on frames, which
            runs under a causal window.
        embedding: The predictor's; by default an `Embedding`.
        joiner_dim: The width in which frames and predictions are added; by default the encoder's.
        activation: Follows that sum.
        durations: The frames that a token or a blank can skip, such as ``(0, 1, 2, 3, 4)``.
        blank: The blank's index. The predictor starts from it too.
        max_tokens_per_frame: A search moves on after this many.
        dim: The width of the encoder's output, if it has no ``dim`` of its own.

    >>> model = Transducer(
    ...     frontend=harken.ConvolutionalSubsampling(input_dim=80, dim=8),
    ...     encoder=harken.ConformerEncoder(dim=8, num_layers=1, num_heads=2),
    ...     vocab_size=11,
    ... )
    >>> x = torch.randn(2, 40, 80)
    >>> harken.transducer_loss(model(x, [40, 21], targets=[[5, 9], [7]])).backward()
    >>> [len(best) for best in model.generate(x, [40, 21], beams=4, n_best=2)]
    [2, 2]
    """

    _window_source = "encoder"
    frontend: nn.Module | None
    encoder: nn.Module

    def __init__(
        self,
        *,
        encoder: nn.Module,
        vocab_size: int,
        frontend: nn.Module | None = None,
        predictor: Literal["recurrent", "stateless"] | nn.Module = "recurrent",
        embedding: nn.Module | None = None,
        joiner_dim: int | None = None,
        activation: Activation = "relu",
        durations: Sequence[int] = (),
        blank: int = 0,
        max_tokens_per_frame: int = 10,
        dim: int | None = None,
    ) -> None:
        super().__init__()
        add_encoder(self, frontend, encoder)
        check_gives_frames(encoder)
        dim = output_dim(encoder, dim)
        width = dim if joiner_dim is None else joiner_dim
        check_counts(vocab_size=vocab_size, minimum=2)
        check_counts(joiner_dim=width, max_tokens_per_frame=max_tokens_per_frame)
        check_counts(blank=blank, minimum=0)
        if blank >= vocab_size:
            raise ValueError(f"blank must be one of the {vocab_size} tokens, got {blank}")
        self.durations = check_durations(durations)
        if self.durations and 1 not in self.durations:
            raise ValueError(f"durations must hold 1, so that every length fits, got {durations}")
        self.vocab_size, self.blank = vocab_size, blank
        self.max_tokens_per_frame = max_tokens_per_frame
        self.project: nn.Module = Linear(dim, width)
        self.predictor: nn.Module = Predictor(
            decoder=_decoder(predictor, width),
            vocab_size=vocab_size,
            output_dim=width,
            embedding=embedding,
        )
        self.joiner: nn.Module = nn.Sequential(
            make_activation(activation), Linear(width, vocab_size + len(self.durations))
        )

    def forward(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None = None,
        *,
        targets: Tokens,
        target_lengths: Lengths | None = None,
        **options: Unpack[Options],
    ) -> Lattice:
        """Return the lattice for `transducer_loss`. A window, mask or bias is the encoder's."""
        tokens = as_tokens(targets, target_lengths, "targets", "target_lengths").to("cpu")
        check_tokens("targets", tokens, self.vocab_size)
        inputs = [[self.blank, *item.tolist()] for item in tokens.unbind()]
        started = tokens_beside(self.predictor, as_tokens(inputs, None, "targets", "lengths"))
        parts = self._encode(x, lengths, **options), self.predictor(started)
        return join(*parts, tokens, joiner=self.joiner, blank=self.blank, durations=self.durations)

    def generate(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None = None,
        *,
        beams: int = 1,
        n_best: int = 1,
        temperature: float = 1.0,
        scorers: Sequence[Scorer] = (),
        window: Window | None = None,
    ) -> list[list[Hypothesis]]:
        """Search in eval mode, and return up to ``n_best`` hypotheses per item, best first.

        Args:
            x, lengths: The input.
            beams: Hypotheses kept per item. One, without scorers, is greedy search.
            n_best: How many to return.
            temperature: Divides the tokens' logits.
            scorers: Other opinions, such as a `LanguageModelScorer`. Their memory is what
                `acoustic_model` gives.
            window: The encoder's window.
        """
        check_search(beams, n_best, scorers, temperature)
        model, scorers = eval_view(self), [beside_view(scorer, self) for scorer in scorers]
        with torch.no_grad():
            frames = model._encode(x, lengths, window=window)
        return [found[:n_best] for found in model._search(frames, beams, scorers, temperature)]

    def acoustic_model(self) -> FrameClassifier:
        """The front end, the encoder and their projection, as one module with the same weights.

        It gives the frames that the joiner takes. `stream` runs it in a transducer's place.
        """
        parts = {"frontend": self.frontend, "encoder": self.encoder, "head": self.project}
        model = FrameClassifier(**parts, dropout=0.0, dim=input_dim(self.project))  # type: ignore[arg-type]
        model.window = self.window
        model.training = model.dropout.training = self.training
        return model

    def exported_parts(self) -> dict[str, nn.Module | Stream]:
        """What `export` writes, by the names of the files."""
        parts = self.acoustic_model(), stream(self.predictor), Stack([self.joiner])
        return dict(zip(("encoder", "predictor", "joiner"), parts, strict=True))

    def _encode(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None,
        *,
        window: Window | None = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        context: Context | None = None,
    ) -> Packed:
        frames, context = self._enter(x, lengths, window, mask, bias, context)
        return self.encoder(apply(self.frontend, frames, context), context=context).map(
            self.project
        )

    def _search(
        self,
        frames: Packed,
        beams: int,
        scorers: Sequence[Scorer],
        temperature: float = 1.0,
        margin: float = math.inf,
    ) -> list[list[Hypothesis]]:
        if beams > 1 or scorers:
            return search_beams(self, frames, beams, temperature, scorers, margin)
        return [[found] for found in GreedySearch(self, len(frames), temperature).advance(frames)]


def _decoder(predictor: str | nn.Module, dim: int) -> nn.Module:
    if isinstance(predictor, nn.Module):
        return predictor
    check_choice("predictor", predictor, ("recurrent", "stateless"))
    if predictor == "recurrent":
        return RecurrentEncoder(hidden_dim=dim)
    return nn.Sequential(DepthwiseConvolution(dim=dim, kernel_size=2, causal=True), nn.ReLU())
