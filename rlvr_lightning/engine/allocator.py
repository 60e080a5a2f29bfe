"""The C library's allocator, which holds the tensors of a run on the CPU."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
LARGEST_KEPT = 2**25  # bytes. Larger blocks seldom find a gap to reuse, and the heap would creep.


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and each step would fault their pages in again.

    The setting is the whole process's, so it stands back if the user has tuned the allocator.
    """
    tuned = {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT)
        mallopt(M_TRIM_THRESHOLD, -1)
