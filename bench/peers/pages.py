"""Huge pages, which switchglu asks for, and so the floor and the peers get too."""

import ctypes
import mmap


def ask_for_huge_pages(address: int, size: int) -> None:
    """For host memory that has not been touched yet. A system without them refuses, for all."""
    skipped = -address % mmap.PAGESIZE
    if size > skipped:
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
