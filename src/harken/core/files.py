"""Write files so that nobody sees a part of one, and a writer that is killed leaves no litter."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for other threads and processes that lock ``path``. It exists only while it is held."""
    from filelock import FileLock

    with FileLock(path):
        try:
            yield
        finally:
            # A waiter notices that its file is gone, and locks a new one.
            with suppress(OSError):
                path.unlink()


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder for one writer at a time, from which finished files can be moved."""
    with locked(folder.with_name(f"{folder.name}.lock")):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
