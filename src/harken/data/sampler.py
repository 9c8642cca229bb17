"""Batches by a budget of frames."""

import heapq
from collections.abc import Iterator
from typing import Self

import torch
from torch.utils.data import Sampler

from harken.core.checks import Lengths, check_counts, lengths_tensor


class FrameBudgetSampler(Sampler[list[int]]):
    """A ``batch_sampler`` whose batches hold at most ``max_frames`` real frames.

    Padding costs nothing, so lengths are mixed at random. All ranks, in all epochs, get the same
    number of batches. Each item occurs once, unless there are too few to go round.

    Args:
        lengths: Each item's frames. One that exceeds the budget is a batch by itself.
        max_frames: The budget of one batch on one rank.
        shuffle: Draw another order for each epoch.
        seed: Must be the same on all ranks.
        rank, world_size: By default those of the process group, if there is one when the sampler
            is used. It may be built earlier.

    >>> list(FrameBudgetSampler([5, 3, 4, 9, 1], max_frames=8, shuffle=False))
    [[0, 1], [2], [3], [4]]
    """

    def __init__(
        self,
        lengths: Lengths,
        *,
        max_frames: int,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.lengths: list[int] = lengths_tensor("lengths", lengths, None).tolist()
        check_counts(seed=seed, lengths=min(self.lengths, default=0), minimum=0)
        check_counts(max_frames=max_frames)
        self.max_frames, self.shuffle, self.seed = max_frames, shuffle, seed
        self._rank, self._world_size, self.epoch = rank, world_size, 0
        check_counts(rank=rank or 0, minimum=0)
        if world_size is not None:
            check_counts(world_size=world_size, minimum=(rank or 0) + 1)
        self._first = self._fill(0)
        # Another order may pack a little worse.
        count = len(self._first) * (1.02 if shuffle else 1)
        self._batches = min(round(count), len(self.lengths))

    @property
    def rank(self) -> int:
        if self._rank is not None:
            return self._rank
        return torch.distributed.get_rank() if _in_group() else 0

    @property
    def world_size(self) -> int:
        if self._world_size is not None:
            return self._world_size
        return torch.distributed.get_world_size() if _in_group() else 1

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, as when resuming. Otherwise each pass takes the next."""
        self.epoch = epoch

    @property
    def sampler(self) -> Self:
        """Where trainers look for `set_epoch`."""
        return self

    def __len__(self) -> int:
        return -(-self._batches // self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        check_counts(world_size=self.world_size, minimum=self.rank + 1)
        epoch, count = self.epoch, len(self) * self.world_size
        self.epoch += 1
        # The first epoch's order is known to fit, and stands in if a hundred others do not.
        tries = (self._fill(epoch + (attempt << 20)) for attempt in range(100))
        batches = _split(next((b for b in tries if len(b) <= count), self._first), count)
        order = self._order(count, epoch)
        yield from (batches[index % len(batches)] for index in order[self.rank :: self.world_size])

    def _order(self, count: int, epoch: int) -> list[int]:
        if not self.shuffle:
            return list(range(count))
        generator = torch.Generator().manual_seed((int(self.seed) * 1_000_000_007 + epoch) % 2**64)
        return torch.randperm(count, generator=generator, device="cpu").tolist()

    def _fill(self, epoch: int) -> list[list[int]]:
        batches: list[list[int]] = []
        room = -1
        for item in self._order(len(self.lengths), epoch):
            if self.lengths[item] > room:
                batches.append([])
                room = self.max_frames
            batches[-1].append(item)
            room -= self.lengths[item]
        return batches


def _in_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _split(batches: list[list[int]], count: int) -> list[list[int]]:
    """Halve the batches with the most items, until there are ``count``. The order stays."""
    heap: list[tuple[int, tuple[int, ...], list[int]]] = [
        (-len(batch), (index,), batch) for index, batch in enumerate(batches)
    ]
    heapq.heapify(heap)
    while len(heap) < count and heap[0][0] < -1:
        _, place, batch = heapq.heappop(heap)
        for side, half in enumerate((batch[: len(batch) // 2], batch[len(batch) // 2 :])):
            heapq.heappush(heap, (-len(half), (*place, side), half))
    return [batch for _, _, batch in sorted(heap, key=lambda entry: entry[1])]
