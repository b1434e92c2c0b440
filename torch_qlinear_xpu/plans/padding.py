"""Lets plans skip padding tokens, for callers that never read the results at those positions."""

from contextvars import ContextVar

from torch import Tensor

# [batch, token], and zero at the padding.
discarded_padding_mask: ContextVar[Tensor | None] = ContextVar("discarded_padding_mask", default=None)


def get_token_ranges(hidden: Tensor) -> list[int]:
    """A begin and an end for each sequence, or nothing if every token has to be computed."""
    mask = discarded_padding_mask.get()
    if mask is None or mask.shape != hidden.shape[:2]:
        return []
    is_real = mask.bool().cpu().numpy()
    begins, ends = is_real.argmax(1), is_real.shape[1] - is_real[:, ::-1].argmax(1)
    return [] if is_real.all() else [int(index) for pair in zip(begins, ends, strict=True) for index in pair]
