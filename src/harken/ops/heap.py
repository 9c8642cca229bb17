"""Keep the C library from giving a layer's memory back to the system after each call."""

import torch


def keep_freed_blocks() -> None:
    """Free one large block, which is never touched and so takes no memory.

    glibc reuses blocks up to the size of the largest that has been freed, at most 32 MiB, and
    keeps twice that at hand (see M_MMAP_THRESHOLD in mallopt(3)). A padded model soon frees such
    a block. harken's are smaller, and would be faulted in page by page on each call, which takes
    up to a third of its time. A process that sets these thresholds itself is not affected.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
