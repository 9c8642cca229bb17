"""An encoder and a decoder, with their search."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack, overload

import torch
from torch import Tensor, nn

from harken.core.checks import Lengths, check_counts, check_instance
from harken.core.context import Context
from harken.core.cross import CrossModule
from harken.core.module import Module, Options
from harken.core.packed import Packed, as_packed
from harken.core.parts import apply, check_part
from harken.core.widths import check_joins, input_dim, output_dim
from harken.core.window import CAUSAL, Window
from harken.layers.basic import Linear
from harken.layers.embedding import Embedding, tie
from harken.layers.positions import LearnedPositions
from harken.models.tokens import Tokens, as_tokens, tokens_beside
from harken.runtime.decoding import Decoding
from harken.runtime.modes import beside_view, eval_view
from harken.runtime.scorers import Scorer
from harken.runtime.search import Hypothesis, Search


class SequenceToSequence(Module):
    """Encode a source, and predict each next token of the targets.

    Args:
        encoder: Any encoder.
        decoder: A `TransformerDecoder`, a `RecurrentDecoder`, or any `CrossModule`.
        vocab_size: How many target tokens. With None there is no embedding and no ``head``, and
            the model returns the decoder's states.
        source: Turns the input into the encoder's frames: an `Embedding`, subsampling, a layer
            that treats each frame alone, or a `torch.nn.Sequential` of those.
        target: Likewise for the decoder; by default an `Embedding`.
        tie_embeddings: Use the target embedding's table as the weight of ``head``.
        dim: The width of the decoder's output, if it does not say.

    >>> model = SequenceToSequence(
    ...     source=harken.Embedding(vocab_size=30, dim=8),
    ...     encoder=harken.TransformerEncoder(dim=8, num_layers=1, num_heads=2),
    ...     decoder=harken.TransformerDecoder(dim=8, num_layers=1, num_heads=2),
    ...     vocab_size=12,
    ... )
    >>> x, targets = torch.randint(30, (2, 7)), torch.randint(12, (2, 4))
    >>> model(x, [7, 3], targets=targets, target_lengths=[2, 4]).shape
    torch.Size([2, 4, 12])
    >>> [len(best) for best in model.generate(x, [7, 3], bos=0, eos=1, beams=4, n_best=2)]
    [2, 2]
    """

    _window_source = "encoder"

    def __init__(
        self,
        *,
        encoder: nn.Module,
        decoder: nn.Module,
        vocab_size: int | None,
        source: nn.Module | None = None,
        target: nn.Module | None = None,
        tie_embeddings: bool = False,
        dim: int | None = None,
    ) -> None:
        super().__init__()
        check_instance("encoder", encoder, Module, "harken.ConformerEncoder(...)")
        check_instance("decoder", decoder, CrossModule, "harken.TransformerDecoder(...)")
        check_joins(source, encoder, ("source", "encoder"))
        check_joins(target, decoder, ("target", "decoder"))
        gives, takes = getattr(encoder, "dim", None), getattr(decoder, "memory_dim", None)
        if None not in (gives, takes) and gives != takes:
            raise ValueError(
                f"encoder gives {gives} features, but decoder reads a memory of {takes}. "
                f"Build it, or its attention, with memory_dim={gives}"
            )
        self.input_dim = input_dim(encoder if source is None else source)
        self.source = check_part("source", source)
        self.encoder = encoder
        self.target = check_part("target", target)
        self.decoder: Any = decoder
        self.head: nn.Module | None = None
        if vocab_size is not None:
            check_counts(vocab_size=vocab_size, minimum=2)
            dim = output_dim(decoder, dim)
            if target is None:
                self.target = Embedding(vocab_size=vocab_size, dim=input_dim(decoder) or dim)
            self.head = Linear(dim, vocab_size, bias=not tie_embeddings)
        if tie_embeddings:
            self.tie()

    def forward(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None = None,
        *,
        targets: Tokens,
        target_lengths: Lengths | None = None,
        **options: Unpack[Options],
    ) -> Tensor | Packed:
        """Return the logits that follow each token of ``targets``, which begin with a start token.

        They are padded if the targets are a tensor, and else `Packed`. A window, mask or bias
        applies to the encoder.
        """
        tokens = self._targets(targets, target_lengths, "target_lengths")
        memory = self._encode(x, lengths, **options)
        if tokens.layout.batch_size != memory.layout.batch_size:
            raise ValueError(
                f"targets must have one item for each of the {len(memory)} in x, got {len(tokens)}"
            )
        y = self.decode(tokens, memory=memory)
        return y.padded(targets.shape[1]) if isinstance(targets, Tensor) else y

    @overload
    def encode(self, x: Packed, **options: Unpack[Options]) -> Packed: ...
    @overload
    def encode(
        self, x: Tensor, lengths: Lengths | None = None, **options: Unpack[Options]
    ) -> tuple[Tensor, Tensor]: ...
    def encode(
        self, x: Tensor | Packed, lengths: Lengths | None = None, **options: Unpack[Options]
    ) -> Packed | tuple[Tensor, Tensor]:
        """Return the memory: `Packed`, or ``(memory, lengths)`` for padded input."""
        y = self._encode(x, lengths, **options)
        return y if isinstance(x, Packed) else (y.padded(y.layout.padded_length), y.lengths)

    @overload
    def decode(self, targets: Tensor, lengths: Lengths | None = None, **options: Any) -> Tensor: ...
    @overload
    def decode(
        self, targets: Packed | Sequence[Sequence[int] | Tensor], **options: Any
    ) -> Packed: ...
    def decode(
        self, targets: Tokens, lengths: Lengths | None = None, **options: Any
    ) -> Tensor | Packed:
        """The second half of `forward`. It takes ``memory=`` and the decoder's other keywords."""
        tokens = self._targets(targets, lengths, "lengths")
        context = options.get("context") or Context()
        # A target module that mixes frames must not see the tokens that are to be predicted.
        if context.visibility.window is None:
            window = options.get("window") or self.decoder.window or CAUSAL
            context = context.replace(visibility=context.visibility._replace(window=window))
        y = self.decoder(apply(self.target, tokens, context), **options)
        y = y if self.head is None else y.map(self.head)
        return y.padded(targets.shape[1]) if isinstance(targets, Tensor) else y

    def generate(
        self,
        x: Tensor | Packed,
        lengths: Lengths | None = None,
        *,
        bos: int,
        eos: int,
        beams: int = 1,
        n_best: int = 1,
        max_length: int | None = None,
        min_length: int = 0,
        length_penalty: float = 1.0,
        temperature: float = 1.0,
        scorers: Sequence[Scorer] = (),
        window: Window | None = None,
        cache: bool = True,
    ) -> list[list[Hypothesis]]:
        """Search in eval mode, and return up to ``n_best`` hypotheses per item, best first.

        Args:
            x, lengths: The source.
            bos, eos: The start and end tokens, which may be the same.
            beams: Hypotheses kept per item. One is greedy search.
            n_best: How many to return.
            max_length: The most tokens; by default ten more than twice the item's memory.
            min_length: The fewest tokens.
            length_penalty: Scores are divided by their length to this power.
            temperature: Divides the decoder's logits. Above 1 it gives other tokens more chance.
            scorers: Other opinions, such as a `CTCPrefixScorer`.
            window: The encoder's window.
            cache: With False, run each whole prefix again, which gives the same result slowly.
        """
        if self.head is None:
            raise ValueError("generate needs logits. Set model.head to the output projection")
        search = Search(
            bos=bos,
            eos=eos,
            beams=beams,
            n_best=n_best,
            min_length=min_length,
            length_penalty=length_penalty,
            temperature=temperature,
            scorers=scorers,
        )
        if isinstance(self.target, Embedding) and bos >= self.target.vocab_size:
            raise ValueError(f"bos must be one of the {self.target.vocab_size} tokens, got {bos}")
        most = self._most_tokens()
        if max_length is not None:
            check_counts(max_length=max_length, minimum=min_length)
            if max_length > most:
                raise ValueError(f"max_length={max_length}, but learned positions allow {most}")
        model = eval_view(self)
        search = dataclasses.replace(search, scorers=[beside_view(s, self) for s in scorers])
        with torch.no_grad():
            memory = model._encode(x, lengths, window=window)
            limits = [
                int(min(max(2 * n + 10, min_length), most)) if max_length is None else max_length
                for n in memory.layout.sizes
            ]
            return search.run(Decoding(model.decode, memory, beams=beams, cache=cache), limits)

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
        return self.encoder(apply(self.source, frames, context), context=context)

    def _targets(self, targets: Tokens, lengths: Lengths | None, lengths_name: str) -> Packed:
        if isinstance(targets, Tensor | Packed):
            return as_packed(targets, lengths, "targets", lengths_name)
        return tokens_beside(self.decoder, as_tokens(targets, lengths, "targets", lengths_name))

    def _most_tokens(self) -> float:
        tables = (m for m in self.decoder.modules() if isinstance(m, LearnedPositions))
        return min((table.max_length - 1 for table in tables), default=torch.inf)

    def tie(self) -> None:
        """Make the target embedding's table the weight of ``head``."""
        tie(self.head, self.target)
