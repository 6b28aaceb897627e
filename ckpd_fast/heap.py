"""How the command line asks the C library to manage memory."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for mallopt


def keep_freed_memory() -> None:
    """By default glibc returns a step's activations to the system, and the next step pays for fresh pages again.

    That is a tenth of a training step on a CPU. The setting holds for the whole process, so only commands make it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 1 << 30)
