"""A limit on the timeout of Hub requests."""

import os

_VARIABLE = "HF_HUB_ETAG_TIMEOUT"
_MAX_SECONDS = (2**31 - 1) // 1000  # poll() takes a C int of milliseconds


def limit_hub_timeout() -> None:
    """A larger value makes a new connection raise OverflowError. huggingface_hub reads it when it is imported."""
    if (seconds := os.environ.get(_VARIABLE, "")).isdecimal() and int(seconds) > _MAX_SECONDS:
        os.environ[_VARIABLE] = str(_MAX_SECONDS)
