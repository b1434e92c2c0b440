"""The registry rows of the conversion operators. None of them has a derivative."""

from typing import Any

import torch
from torch import Tensor

from ..reference import conversions, narrow_floats
from .limits import MX_BLOCK_SIZE
from .registry import Operator


def _get_values_per_element(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.float4_e2m1fn_x2 else 1


def _fake_mx_quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    *leading_shape, row_size = x.shape
    return (
        x.new_empty((*leading_shape, row_size // _get_values_per_element(dtype)), dtype=dtype),
        x.new_empty((*leading_shape, row_size // MX_BLOCK_SIZE), dtype=torch.float8_e8m0fnu),
    )


def _fake_mx_dequantize(values: Tensor, dtype: torch.dtype, **_: Any) -> Tensor:
    return values.new_empty((*values.shape[:-1], values.shape[-1] * _get_values_per_element(values.dtype)), dtype=dtype)


def _fake_contiguous(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


OPERATORS = [
    Operator(
        "quantize",
        fake=lambda x, dtype, **_: torch.empty_like(x, dtype=dtype),
        reference=conversions.quantize,
        derivative=None,
    ),
    Operator(
        "dequantize", fake=lambda q, dtype, **_: torch.empty_like(q, dtype=dtype), reference=conversions.dequantize
    ),
    Operator("reorder", fake=lambda **_: None, reference=conversions.reorder),
    Operator("batch_permutation", fake=_fake_contiguous, reference=conversions.batch_permutation),
    Operator("stochastic_round", fake=_fake_contiguous, reference=narrow_floats.stochastic_round),
    Operator("mx_quantize", fake=_fake_mx_quantize, reference=narrow_floats.mx_quantize, row_arguments=("x",)),
    Operator("mx_dequantize", fake=_fake_mx_dequantize, reference=narrow_floats.mx_dequantize),
]
