"""Settings that blocks in several threads may change at once, and that all end as they began."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar

from torch.compiler import is_compiling


class Choice[T]:
    """A thread's own choice, or else the latest of any open block.

    Checkpointing repeats the forward pass on autograd's threads, which must choose alike.
    """

    def __init__(self, default: T) -> None:
        self._blocks, self._latest, self._lock = {object(): default}, default, threading.Lock()
        self._own: ContextVar[T] = ContextVar("choice")

    def get(self) -> T:
        return self._latest if is_compiling() else self._own.get(self._latest)

    @contextmanager
    def set(self, value: T) -> Iterator[None]:
        block, token = object(), self._own.set(value)
        with self._lock:
            self._blocks[block] = self._latest = value
        try:
            yield
        finally:
            with self._lock:
                del self._blocks[block]
                self._latest = next(reversed(self._blocks.values()))
            self._own.reset(token)


class Shared:
    """One of PyTorch's blocks that hold in the whole process, open until the last thread leaves."""

    def __init__(self, block: Callable[[], AbstractContextManager[object]]) -> None:
        self._block, self._open, self._users, self._lock = block, ExitStack(), 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._open.enter_context(self._block())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._open.close()
