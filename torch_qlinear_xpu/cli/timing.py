"""Interleaved timing, which exposes every contender to the same machine noise.

Benchmark workers run this file in environments without torch, so it imports only the standard library.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

type Call = Callable[[], object]

_BLOCK_SECONDS = 0.02


@runtime_checkable
class SelfTimed(Protocol):
    """A contender in another process, which runs `time_block` there."""

    def time_block(self, call_count: int) -> float: ...


def _wait_until_idle() -> None:
    """Thread pools spin after their work, and would take cores from the next contender."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _time_calls(call: Call, call_count: int, synchronize: Call) -> float:
    start = time.perf_counter()
    for _ in range(call_count):
        call()
    synchronize()
    return (time.perf_counter() - start) / call_count


def time_block(call: Call, call_count: int, synchronize: Call = lambda: None) -> float:
    """The seconds per call over `call_count` calls, after a warm-up of half as many."""
    if isinstance(call, SelfTimed):
        return call.time_block(call_count)
    _time_calls(call, math.ceil(call_count / 2), synchronize)
    seconds = _time_calls(call, call_count, synchronize)
    _wait_until_idle()
    return seconds


def time_interleaved[Key](
    contenders: Mapping[Key, Call], rounds: int = 7, finish: Call = lambda: None
) -> dict[Key, float]:
    """The median seconds per call. In each round every contender runs one block. `finish` synchronizes a device."""
    call_counts = {name: math.ceil(_BLOCK_SECONDS / time_block(call, 3, finish)) for name, call in contenders.items()}
    samples: dict[Key, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            samples[name].append(time_block(call, call_counts[name], finish))
    return {name: statistics.median(times) for name, times in samples.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints a Markdown table."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |")
    print(flush=True)
