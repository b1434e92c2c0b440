"""Resource limits for the fuzzers' processes."""

import re
import resource
from pathlib import Path


def limit_memory_growth(byte_count=1 << 30):
    """Relative to the current size, which includes the libraries and a sanitizer's shadow memory."""
    current_bytes = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (current_bytes + byte_count, resource.RLIM_INFINITY))
