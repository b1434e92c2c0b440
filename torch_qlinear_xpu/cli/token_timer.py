"""Measures prefill and decoding speed from within `generate`."""

import time
from typing import Any

from torch import Tensor


class TokenTimer:
    """A streamer for `generate`, which passes it the prompt and then each step's tokens. Wraps another streamer."""

    def __init__(self, streamer: Any = None) -> None:
        self._streamer = streamer
        self._times: list[float] = []
        self._batch_size = self._prompt_length = 0

    def put(self, tokens: Tensor) -> None:
        if not self._times:
            self._batch_size, self._prompt_length = tokens.shape
        self._times.append(time.perf_counter())
        if self._streamer:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer:
            self._streamer.end()

    @property
    def new_token_count(self) -> int:
        return len(self._times) - 1

    @property
    def prefill_rate(self) -> float:
        """Prompt tokens per second, until the first new token."""
        return self._batch_size * self._prompt_length / (self._times[1] - self._times[0])

    @property
    def decode_rate(self) -> float:
        """Tokens per second after the first. Needs at least two new tokens."""
        return self._batch_size * (self.new_token_count - 1) / (self._times[-1] - self._times[1])


def time_generation(model: Any, input_ids: Tensor, new_token_count: int) -> TokenTimer:
    """Greedy generation that does not stop early."""
    timer = TokenTimer()
    inputs = {"input_ids": input_ids, "attention_mask": input_ids.new_ones(input_ids.shape)}
    model.generate(**inputs, max_new_tokens=new_token_count, do_sample=False, eos_token_id=None, streamer=timer)
    return timer
