"""Models of the next token: a language model, and a transducer's predictor."""

from typing import Any

import torch
from torch import Tensor, nn

from harken.core import widths
from harken.core.checks import Lengths, check_counts, check_instance
from harken.core.context import Context
from harken.core.devices import integers
from harken.core.errors import Unsupported
from harken.core.module import SequenceModule, own_windows
from harken.core.packed import Packed, pack
from harken.core.parts import apply, check_part
from harken.core.widths import check_joins, input_dim
from harken.core.window import CAUSAL
from harken.layers.basic import Linear
from harken.layers.embedding import Embedding, tie
from harken.models.tokens import Tokens, as_tokens, tokens_beside
from harken.runtime.prefixes import Prefixes
from harken.runtime.search import Hypothesis, check_not_nan, check_search, log_probabilities


class Predictor(SequenceModule):
    """From tokens to a vector after each, which depends on no later token.

    Args:
        decoder: Any module on frames. Parts without a window of their own run under a causal one.
        vocab_size: How many tokens.
        output_dim: Features per output.
        embedding: By default an `Embedding` as wide as the decoder's input.
        dim: The width of the decoder's output, if it does not say.

    >>> lstm = harken.RecurrentEncoder(hidden_dim=8)
    >>> predictor = Predictor(decoder=lstm, vocab_size=9, output_dim=4)
    >>> predictor(torch.tensor([[0, 5, 2]])).shape
    torch.Size([1, 3, 4])
    """

    def __init__(
        self,
        *,
        decoder: nn.Module,
        vocab_size: int,
        output_dim: int,
        embedding: nn.Module | None = None,
        dim: int | None = None,
    ) -> None:
        super().__init__()
        check_instance("decoder", decoder, nn.Module, "harken.RecurrentEncoder(hidden_dim=512)")
        check_counts(vocab_size=vocab_size, minimum=2)
        check_counts(output_dim=output_dim)
        check_joins(embedding, decoder, ("embedding", "decoder"))
        for window in filter(None, own_windows(decoder)):
            if window.right != 0 or window.chunk != 1:
                raise Unsupported(
                    f"under {window}, decoder would see the token that it must predict"
                )
        if any(getattr(part, "cross_attention", None) is not None for part in decoder.modules()):
            raise ValueError(
                "decoder has no memory to read here. Build it with cross_attention=None"
            )
        dim = widths.output_dim(decoder, dim or getattr(decoder, "dim", None) or input_dim(decoder))
        if embedding is None:
            embedding = Embedding(vocab_size=vocab_size, dim=input_dim(decoder) or dim)
        self.vocab_size, self.dim = vocab_size, output_dim
        self.embedding = check_part("embedding", embedding)
        self.decoder = check_part("decoder", decoder)
        self.head: nn.Module = Linear(dim, output_dim)

    def example_input(self, length: int) -> Tensor:
        return torch.full((length,), self.vocab_size - 1)

    def compute(self, x: Packed, context: Context) -> Packed:
        context = context.replace(default_window=CAUSAL)
        return apply(self.decoder, apply(self.embedding, x, context), context).map(self.head)


class LanguageModel(Predictor):
    """From tokens to the logits of the token after each.

    Args:
        decoder: A ``TransformerDecoder(cross_attention=None)``, a `RecurrentEncoder`, or any
            encoder, which then runs under a causal window.
        vocab_size: How many tokens.
        embedding: By default an `Embedding` as wide as the decoder's input.
        tie_embeddings: Use the embedding's table as the weight of ``head``.
        dim: The width of the decoder's output, if it does not say.

    >>> decoder = harken.TransformerDecoder(dim=8, num_layers=1, num_heads=2, cross_attention=None)
    >>> model = LanguageModel(decoder=decoder, vocab_size=9)
    >>> model(torch.tensor([[0, 5, 2], [0, 7, 0]]), [3, 2]).shape
    torch.Size([2, 3, 9])
    >>> [len(best.tokens) for best in model.generate([[0, 5], [0]], max_length=4)]
    [4, 4]
    """

    def __init__(
        self,
        *,
        decoder: nn.Module,
        vocab_size: int,
        embedding: nn.Module | None = None,
        tie_embeddings: bool = False,
        dim: int | None = None,
    ) -> None:
        super().__init__(
            decoder=decoder,
            vocab_size=vocab_size,
            output_dim=vocab_size,
            embedding=embedding,
            dim=dim,
        )
        if tie_embeddings:
            self.head.register_parameter("bias", None)
            tie(self.head, self.embedding)

    @torch.no_grad()
    def generate(
        self,
        prompts: Tokens,
        lengths: Lengths | None = None,
        *,
        max_length: int,
        eos: int | None = None,
        sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> list[Hypothesis]:
        """Continue each prompt in eval mode, with the likeliest tokens or with samples.

        A hypothesis has the new tokens, without ``eos``, and their log-probability with it.

        Args:
            prompts, lengths: Token lists, ``[batch, tokens]`` or `Packed`, from the start token on.
            max_length: The most new tokens.
            eos: The token that ends a text.
            sample: Draw each token, instead of taking the likeliest.
            temperature: Divides the logits.
            top_k: Draw only from this many of the likeliest tokens.
            top_p: Draw only from the fewest likeliest tokens that have this much probability.
            generator: The source of the draws, on the model's device.
        """
        check_search(1, 1, (), temperature)
        check_counts(max_length=max_length, minimum=0)
        check_counts(top_k=1 if top_k is None else top_k)
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p must lie above 0 and at most at 1, got {top_p}")
        if not sample and (top_k, top_p, generator) != (None, 1, None):
            raise ValueError("top_k, top_p and generator apply to draws. Pass sample=True")
        if eos is not None and eos not in range(self.vocab_size):
            raise ValueError(f"eos must be one of the {self.vocab_size} tokens, got {eos}")
        x = tokens_beside(self, as_tokens(prompts, lengths, "prompts", "lengths"))
        if 0 in x.layout.sizes:
            raise ValueError(
                f"prompts[{x.layout.sizes.index(0)}] is empty. Give it the start token"
            )
        stream, texts = Prefixes(self).stream, [list[int]() for _ in range(len(x))]
        scores, items, states = [0.0] * len(x), list(range(len(x))), None
        for _ in range(max_length if items else 0):
            logits, states = stream.step(x, states)
            last = log_probabilities(logits.values[x.layout.offsets + x.lengths - 1], temperature)
            check_not_nan(last[:, 0].tolist())
            tokens = _drawn(last, top_k, top_p, generator) if sample else last.argmax(1, True)
            for item, token, score in zip(
                items, tokens[:, 0].tolist(), last.gather(1, tokens)[:, 0].tolist(), strict=True
            ):
                texts[item].append(token)
                scores[item] += score
            going = [place for place, item in enumerate(items) if texts[item][-1] != eos]
            items, states = [items[place] for place in going], [states[place] for place in going]
            if not items:
                break
            x = pack(tokens[integers(going, tokens.device)])
        return [
            Hypothesis(text if item in items else text[:-1], score, item in items)
            for item, (text, score) in enumerate(zip(texts, scores, strict=True))
        ]


def _drawn(scores: Tensor, top_k: int | None, top_p: float, generator: Any) -> Tensor:
    scores, tokens = scores.topk(min(top_k or scores.shape[1], scores.shape[1]))
    chances = scores.softmax(1)
    if top_p < 1:
        chances = chances.masked_fill(chances.cumsum(1) - chances >= top_p, 0)
    return tokens.gather(1, chances.multinomial(1, generator=generator))
