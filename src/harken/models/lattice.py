"""The loss of a transducer (Graves, 2012), also with durations (Xu et al., 2023)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from harken.core.checks import Lengths, check_choice, check_counts, check_instance, describe
from harken.core.devices import integers
from harken.core.packed import Packed
from harken.models.tokens import (
    REDUCTIONS,
    Reduction,
    Tokens,
    as_tokens,
    check_no_blank,
    check_tokens,
    reduced,
)
from harken.ops.dispatch import at_least_float32
from harken.ops.lattice import sum_paths

# Pairs in one call of the joiner. On the CPU their logits should stay in the cache.
_CPU_PAIRS, _DEVICE_PAIRS = 1024, 16_384

# Some frames of one item, its predictions, and the token that follows each of those.
_Piece = tuple[Tensor, Tensor, Tensor]


# A dataclass, because that is where DDP and FSDP2 look for tensors.
@dataclass(frozen=True, eq=False)
class Lattice:
    """What `join` gives and `transducer_loss` takes.

    Attributes:
        scores: A row for each real pair of a frame and a prediction, item by item and frame by
            frame. It has the log-probabilities of the blank, the next token and each duration.
        frames, tokens: How many each item has.
        durations: In frames. An RNN-T has none.
    """

    scores: Tensor
    frames: tuple[int, ...]
    tokens: tuple[int, ...]
    durations: tuple[int, ...]


def join(
    frames: Packed,
    predictions: Packed,
    targets: Tokens,
    target_lengths: Lengths | None = None,
    *,
    joiner: Callable[[Tensor], Tensor],
    blank: int = 0,
    durations: Sequence[int] = (),
) -> Lattice:
    """Run a joiner on each real pair of a frame and a prediction, and keep what the loss needs.

    It runs on some pairs at a time, and again in the backward pass, so the logits are never held.

    Args:
        frames: The encoder's output, ``[dim]`` each.
        predictions: For each item, one before its first token and one after each, ``[dim]`` each.
        targets: A list of token lists, ``[batch, tokens]`` or `Packed`.
        target_lengths: The tokens of padded targets.
        joiner: From sums of a frame and a prediction, ``[rows, dim]``, to logits: those of the
            tokens, then those of the durations.
        blank: The blank's index.
        durations: The frames that a token-and-duration transducer can skip, such as (0, 1, 2).

    >>> frames, predictions = (harken.pack([torch.zeros(n, 8)]) for n in (5, 3))
    >>> join(frames, predictions, [[4, 1]], joiner=harken.Linear(8, 10)).scores.shape
    torch.Size([15, 2])
    """
    if torch.compiler.is_compiling():  # Its loop depends on the lengths.
        options = {"joiner": joiner, "blank": blank, "durations": durations}
        return torch.compiler.disable(join)(frames, predictions, targets, target_lengths, **options)
    check_counts(blank=blank, minimum=0)
    durations = check_durations(durations)
    tokens = as_tokens(targets, target_lengths, "targets", "target_lengths").to("cpu")
    _check_parts(frames, predictions, tokens, joiner)
    check_no_blank(tokens, blank)
    highest = max(tokens.values.tolist(), key=lambda token: (token < 0, token), default=blank)

    def score(pieces: list[_Piece]) -> Tensor:
        sums = [(some[:, None] + own).flatten(0, 1) for some, own, _ in pieces]
        logits = joiner(sums[0] if len(sums) == 1 else torch.cat(sums))
        vocab_size = _vocab_size(logits, sum(map(len, sums)), blank, len(durations))
        if not 0 <= highest < vocab_size:
            check_tokens("targets", tokens, vocab_size)
        dtype = at_least_float32(logits.dtype)
        wanted = torch.cat([picks.repeat(len(some), 1) for some, _, picks in pieces])
        if not durations:
            return logits.log_softmax(1, dtype=dtype).gather(1, wanted)
        parts = logits.split_with_sizes([vocab_size, len(durations)], 1)
        of_tokens, of_durations = (part.log_softmax(1, dtype=dtype) for part in parts)
        return torch.cat([of_tokens.gather(1, wanted), of_durations], 1)

    scores = [
        checkpoint(score, pieces, use_reentrant=False) if torch.is_grad_enabled() else score(pieces)
        for pieces in _batches(frames, predictions, tokens, blank)
    ]
    return Lattice(torch.cat(scores), frames.layout.sizes, tokens.layout.sizes, durations)


def transducer_loss(
    lattice: Lattice,
    *,
    reduction: Reduction = "mean",
    skip_impossible: bool = False,
    sigma: float = 0.0,
) -> Tensor:
    """The negative log-likelihood of the targets, summed over all alignments.

    Args:
        lattice: From `join`, or from calling a `Transducer`.
        reduction: ``"mean"`` averages each item's loss per token, as `ctc_loss` does.
        skip_impossible: Count an item that has no alignment as zero, instead of refusing it.
        sigma: Taken from each token's and blank's log-probability, which favours long durations.

    >>> frames, predictions = (harken.pack([torch.zeros(2, 2)]) for _ in range(2))
    >>> lattice = join(frames, predictions, [[1]], joiner=torch.nn.Identity())
    >>> transducer_loss(lattice).neg().exp()  # Two paths of three steps each.
    tensor(0.2500)
    """
    if torch.compiler.is_compiling():
        options = {"reduction": reduction, "skip_impossible": skip_impossible, "sigma": sigma}
        return torch.compiler.disable(transducer_loss)(lattice, **options)
    check_instance("lattice", lattice, Lattice, "what harken.join or a Transducer returns")
    check_choice("reduction", reduction, REDUCTIONS)
    durations, sizes = lattice.durations, (lattice.frames, lattice.tokens)
    for item, (frames, tokens) in enumerate(zip(*sizes, strict=True)):
        if not (skip_impossible or _can_align(frames, tokens, durations)):
            raise ValueError(
                f"targets[{item}] has {tokens} tokens, which no path fits into its {frames} "
                "frames. Subsample less, or pass skip_impossible=True to leave such items out"
            )
    scores = lattice.scores.to(at_least_float32(lattice.scores.dtype))
    symbols, arcs = scores[:, :2] - sigma, [(1, 0), (0, 1)]
    if durations:
        # Durations are sorted, and a blank must move on.
        moving = int(durations[0] == 0)
        of_blanks, of_tokens = (
            symbols[:, :1] + scores[:, 2 + moving :],
            symbols[:, 1:] + scores[:, 2:],
        )
        symbols = torch.cat([of_blanks, of_tokens], 1)
        arcs = [(n, 0) for n in durations[moving:]] + [(n, 1) for n in durations]
    losses = -sum_paths(symbols, *sizes, arcs)
    losses = losses.masked_fill(losses == torch.inf, 0) if skip_impossible else losses
    return reduced(losses, integers(lattice.tokens, losses.device), reduction)


def check_durations(durations: Sequence[int]) -> tuple[int, ...]:
    check_instance("durations", durations, Sequence, "(0, 1, 2, 3, 4)")
    for duration in durations:
        check_counts(durations=duration, minimum=0)
    if list(durations) != sorted(set(durations)) or list(durations) == [0]:
        raise ValueError(f"durations must rise, and end above 0, got {durations}")
    return tuple(map(int, durations))


def _check_parts(frames: Packed, predictions: Packed, tokens: Packed, joiner: object) -> None:
    check_instance("frames", frames, Packed, "harken.pack(padded, lengths)")
    check_instance("predictions", predictions, Packed, "harken.pack(padded, target_lengths + 1)")
    if not callable(joiner):
        raise TypeError(f"joiner must be a module from sums to logits, got {describe(joiner)}")
    shapes = frames.values.shape[1:], predictions.values.shape[1:]
    if len(shapes[0]) != 1 or shapes[0] != shapes[1]:
        raise ValueError(
            f"frames and predictions are added, so both need one width, got {list(shapes[0])} and "
            f"{list(shapes[1])}. Project them first"
        )
    if len(tokens) != len(frames):
        raise ValueError(f"targets must hold {len(frames)} items, as frames do, got {len(tokens)}")
    if (needed := tuple(n + 1 for n in tokens.layout.sizes)) != predictions.layout.sizes:
        raise ValueError(
            f"predictions need one more row than each target has tokens, {needed}, got "
            f"{predictions.layout.sizes}. Begin the predictor's input with the blank"
        )


def _vocab_size(logits: Tensor, rows: int, blank: int, durations: int) -> int:
    if not isinstance(logits, Tensor) or logits.dim() != 2 or len(logits) != rows:
        raise ValueError(f"joiner must give [{rows}, logits], got {describe(logits)}")
    if blank >= (size := logits.shape[1] - durations):
        raise ValueError(f"blank must index the {size} logits of tokens, got {blank}")
    return size


def _batches(
    frames: Packed, predictions: Packed, tokens: Packed, blank: int
) -> Iterator[list[_Piece]]:
    """Cut the items between frames, and join short ones, for calls of about the same size."""
    device = frames.values.device
    most = _CPU_PAIRS if device.type == "cpu" else _DEVICE_PAIRS
    following = [token for item in tokens.unbind() for token in (*item.tolist(), blank)]
    picks = F.pad(integers(following, device)[:, None], (1, 0), value=blank)
    # An empty piece gives all weights a gradient, even if there is no pair.
    batch, size = [(frames.values[:0], predictions.values[:0], picks[:0])], 0
    items = frames.unbind(), predictions.unbind(), predictions.with_values(picks).unbind()
    for own_frames, own, own_picks in zip(*items, strict=True):
        for some in own_frames.split(max(most // len(own), 1)):
            if size and size + len(some) * len(own) > most:
                yield batch
                batch, size = [], 0
            batch.append((some, own, own_picks))
            size += len(some) * len(own)
    yield batch


def _can_align(frames: int, tokens: int, durations: tuple[int, ...]) -> bool:
    """The frames must be a sum of enough durations: the last blank's, and each token's."""
    if not frames:
        return not tokens
    needed = 1 + tokens if durations and durations[0] else 1
    if not durations or 1 in durations:
        return frames >= needed
    most = [0.0]
    for total in range(1, frames + 1):
        most.append(
            max((most[total - n] + 1 for n in durations if 0 < n <= total), default=-torch.inf)
        )
    return most[frames] >= needed
