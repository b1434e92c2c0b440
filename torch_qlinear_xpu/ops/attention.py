"""`_attention`, whose native kernel serves only the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .autograd import DecompositionRule
from .registry import Operator


def _run_sdpa_fallback(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    if causal and mask is not None:  # PyTorch accepts only one of the two
        is_visible = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
        mask, causal = mask.where(is_visible, False if mask.dtype == torch.bool else -torch.inf), False
    mask = None if mask is None else torch.atleast_2d(mask)
    is_grouped = key.shape[1] != query.shape[1]
    y = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=is_grouped)
    return y.transpose(1, 2).contiguous()


def _fake_attention(query: Tensor, value: Tensor, **_: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


OPERATORS = [
    Operator(
        "_attention",
        fake=_fake_attention,
        reference=_run_sdpa_fallback,
        derivative=DecompositionRule(_run_sdpa_fallback, "query", "key", "value", "mask"),
    ),
]
