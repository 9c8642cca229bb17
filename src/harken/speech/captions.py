"""Text that grows as sound arrives."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from harken.core.checks import check_counts, describe
from harken.core.packed import pack
from harken.core.window import Window
from harken.models.transducer import Transducer
from harken.runtime.modes import eval_view
from harken.runtime.streaming import stream
from harken.runtime.transducer_search import GreedySearch
from harken.speech.tokenizer import incremental_decoder


class Captions:
    """Stream one recording through a CTC model or a transducer. Its text only grows.

    Args:
        model: A `CTCModel` or a `Transducer`. With `LogMel` in its front end it takes samples.
        vocabulary: Each token's text. SentencePiece's ``▁`` is a space. By default the
            model's tokenizer gives the text.
        blank: The blank's index; by default the model's, or else 0.
        window: As for `stream`.

    Attributes:
        stream: The model's `Stream`.

    >>> model = harken.CTCModel(encoder=harken.RecurrentEncoder(hidden_dim=8), vocab_size=3)
    >>> captions = Captions(model, ["", "a", "b"])
    >>> text = captions.push(torch.randn(20, 8)) + captions.flush()
    """

    def __init__(
        self,
        model: nn.Module,
        vocabulary: Sequence[str] | None = None,
        *,
        blank: int | None = None,
        window: Window | None = None,
    ) -> None:
        blank = getattr(model, "blank", 0) if blank is None else blank
        check_counts(blank=blank, minimum=0)
        self.stream = stream(model, window=window)
        self._tokenizer = getattr(model, "tokenizer", None) if vocabulary is None else None
        if vocabulary is None and self._tokenizer is None:
            raise TypeError("a model without a tokenizer needs vocabulary=, each token's text")
        self._pieces = [piece.replace("▁", " ") for piece in vocabulary or ()]
        self._decode: Any = None
        self._blank = self._previous = blank
        self._transducer = eval_view(model) if isinstance(model, Transducer) else None
        self._search: GreedySearch | None = None

    def push(self, x: Tensor) -> str:
        """Take ``[time, ...]`` samples or frames, and return the text that they add."""
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {describe(x)}. Pass torch.as_tensor(x)")
        return self._read(self.stream.push(x[None])[0])

    def flush(self) -> str:
        """Return the last text, and begin another recording."""
        text = "" if self.stream.states is None else self._read(self.stream.flush()[0])
        self._previous, self._search, self._decode = self._blank, None, None
        return text

    def _read(self, frames: Tensor) -> str:
        if self._tokenizer is None:
            size = frames.shape[1] if self._transducer is None else self._transducer.vocab_size
            if len(self._pieces) < size - (self._blank == size - 1) or self._blank >= size:
                raise ValueError(
                    f"the model has {size} tokens, but vocabulary has {len(self._pieces)} and "
                    f"blank is {self._blank}"
                )
            return "".join(self._pieces[token] for token in self._tokens(frames))
        self._decode = self._decode or incremental_decoder(self._tokenizer)
        return "".join(self._decode(token) or "" for token in self._tokens(frames))

    def _tokens(self, frames: Tensor) -> list[int]:
        if self._transducer is not None:
            self._search = self._search or GreedySearch(self._transducer, 1)
            return self._search.advance(pack([frames]))[0].tokens
        path = [self._previous, *frames.argmax(1).tolist()]
        self._previous = path[-1]
        return [token for before, token in pairwise(path) if token not in (self._blank, before)]
