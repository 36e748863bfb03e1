"""Advice to the kernel about memory."""

import ctypes
import mmap

_MADV_PAGEOUT = 21


def page_out(address: int, size: int) -> None:
    """It changes no byte, and the kernel is free to ignore it."""
    skipped = address % mmap.PAGESIZE
    pages = ctypes.c_void_p(address - skipped), ctypes.c_size_t(skipped + size)
    ctypes.CDLL(None).madvise(*pages, _MADV_PAGEOUT)
