"""Makes glibc's allocator suit XLA's CPU backend. It does nothing on other systems.

XLA allocates a step's scratch memory anew for every step. By default glibc maps and unmaps it each
time, and the page faults can cost as much as the arithmetic.
"""

import collections
import ctypes
import functools
import mmap
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # These are from malloc.h.
_MOST_RESERVED = 2**35
_GROWTH = 2**27

_peaks: collections.deque[int] = collections.deque(maxlen=2)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@functools.cache
def keep_freed_memory() -> None:
    """Serves every allocation from one heap of huge pages."""
    if not (libc := _glibc()):
        return
    for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
        libc.mallopt(option, value)
    # Only addresses are reserved here; no page is touched.
    size = ctypes.c_size_t(min(_MOST_RESERVED, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2))
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def release_gaps() -> None:
    """Returns the heap's gaps to the system, if the heap has just had to grow past them.

    A gap is often a little too small for the next step. Once steps fit, their pages must stay.
    """
    if libc := _glibc():
        import resource  # Windows has no such call.

        _peaks.append(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        if _peaks[-1] - _peaks[0] > _GROWTH:
            libc.malloc_trim(ctypes.c_size_t(_MOST_RESERVED))  # The free top of the heap stays.
