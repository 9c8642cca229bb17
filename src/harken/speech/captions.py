"""Text that grows as sound arrives."""

from collections.abc import Sequence

from torch import Tensor, nn

from harken.core.checks import check_counts, describe
from harken.core.window import Window
from harken.runtime.streaming import stream


class Captions:
    """Stream one recording through a CTC model. Text that it has given never changes.

    Args:
        model: A `CTCModel`. With `LogMel` in its front end it takes samples.
        vocabulary: Each token's text. SentencePiece's ``▁`` is a space.
        blank: The blank's index.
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
        vocabulary: Sequence[str],
        *,
        blank: int = 0,
        window: Window | None = None,
    ) -> None:
        check_counts(blank=blank, minimum=0)
        self.stream = stream(model, window=window)
        self._pieces = [piece.replace("▁", " ") for piece in vocabulary]
        self._blank = self._previous = blank

    def push(self, x: Tensor) -> str:
        """Take ``[time, ...]`` samples or frames, and return the text that they add."""
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {describe(x)}. Pass torch.as_tensor(x)")
        return self._read(self.stream.push(x[None])[0])

    def flush(self) -> str:
        """Return the last text, and begin another recording."""
        text = "" if self.stream.states is None else self._read(self.stream.flush()[0])
        self._previous = self._blank
        return text

    def _read(self, logits: Tensor) -> str:
        size = logits.shape[1]
        if len(self._pieces) < size - (self._blank == size - 1) or self._blank >= size:
            raise ValueError(
                f"the model has {size} tokens, but vocabulary has {len(self._pieces)} and blank "
                f"is {self._blank}"
            )
        pieces = []
        for token in logits.argmax(1).tolist():
            if token not in (self._blank, self._previous):
                pieces.append(self._pieces[token])
            self._previous = token
        return "".join(pieces)
