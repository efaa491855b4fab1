"""These functions decide when host memory goes back to the system. Without glibc they do nothing."""

import ctypes
import mmap
import platform

from torch import Tensor

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _MADV_PAGEOUT = -1, -3, -4, 21


def trim_heap() -> None:
    """Release the memory of freed tensors, which the heap would otherwise keep."""
    if _LIBC is not None:
        _LIBC.malloc_trim(0)


def free_at_once() -> None:
    """Allocate tensors outside the heap from now on. That costs a page fault for each page of a new one."""
    if _LIBC is not None:
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 1 << 17)
        _LIBC.mallopt(_M_MMAP_MAX, 1 << 16)  # This is glibc's default.
    trim_heap()


def keep_freed() -> None:
    """Allocate all tensors in the heap from now on, which shrinks only in `trim_heap`."""
    if _LIBC is not None:
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def page_out(tensor: Tensor) -> None:
    """Drop the resident pages of a tensor that is memory-mapped from a file. Its values stay as they are."""
    if _LIBC is not None and tensor.is_cpu:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), _MADV_PAGEOUT)
