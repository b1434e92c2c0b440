"""The C library's heap."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def release_freed_memory() -> None:
    """glibc may never reuse freed temporaries that lie between live tensors, and they can add up to a whole model."""
    if _malloc_trim:
        _malloc_trim(0)
