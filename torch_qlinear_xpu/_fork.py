"""Lets a forked child run kernels.

GNU OpenMP's thread pool does not survive a fork: the child would wait for threads that it does not have. Quantizing a
model starts that pool, so it is stopped before each fork, and the parent's next parallel call starts it again.
"""

import ctypes
import os

_OMP_PAUSE_SOFT = 1


def register_fork_handler() -> None:
    # torch loads its OpenMP runtime globally. A build without OpenMP has no such pool.
    if pause_thread_pool := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause_thread_pool(_OMP_PAUSE_SOFT))
