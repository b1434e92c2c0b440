"""The registry rows of the operators whose weights come from `pack_weight`."""

from typing import Any

import torch
from torch import Tensor

from ..reference import weights as reference
from . import linear_derivatives
from .native import call_with_concrete_sizes, info
from .registry import Operator


def _fake_pack_weight(values: Tensor, format: int, in_features: int, **_: Any) -> Tensor:
    byte_count = call_with_concrete_sizes(info.packed_weight_bytes, format, values.shape[-2], in_features)
    return values.new_empty((*values.shape[:-2], byte_count), dtype=torch.uint8)


def _fake_unpack_weight(packed: Tensor, format: int, in_features: int, row_count: int, **_: Any) -> tuple[Tensor, ...]:
    parts = [
        packed.new_empty((*packed.shape[:-1], row_count, *row_shape), dtype=dtype)
        for row_shape, dtype in reference.parse_format(format).describe_rows(in_features)
    ]
    return (*parts, packed.new_empty(0, dtype=torch.int8))[:3]


def _fake_weight_linear(
    x: Tensor, out_features: int, other: Tensor | None = None, out_dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    shape = (*x.shape[:-1], out_features)
    return x.new_empty(shape if other is None else torch.broadcast_shapes(shape, other.shape), dtype=out_dtype)


def _fake_fused_weight_linear(
    x: Tensor, out_features: list[int], gated: bool, keep_norm: bool, **_: Any
) -> list[Tensor]:
    outputs = [_fake_weight_linear(x, count) for count in out_features[gated:]]
    return outputs + ([x.new_empty(x.shape)] if keep_norm else [])


def _fake_expert_linear(x: Tensor, expert_indices: Tensor, out_features: int, **_: Any) -> Tensor:
    return x.new_empty((*expert_indices.shape, out_features))


def _fake_embedding(indices: Tensor, in_features: int, dtype: torch.dtype, **_: Any) -> Tensor:
    return indices.new_empty((*indices.shape, in_features), dtype=dtype)


OPERATORS = [
    Operator("pack_weight", fake=_fake_pack_weight, reference=reference.pack_weight, derivative=None),
    Operator("unpack_weight", fake=_fake_unpack_weight, reference=reference.unpack_weight),
    Operator(
        "weight_linear",
        fake=_fake_weight_linear,
        reference=reference.weight_linear,
        derivative=linear_derivatives.WEIGHT_LINEAR,
        row_arguments=("x", "other"),
    ),
    Operator(
        "fused_weight_linear",
        fake=_fake_fused_weight_linear,
        reference=reference.fused_weight_linear,
        derivative=linear_derivatives.FUSED_WEIGHT_LINEAR,
        row_arguments=("x",),
    ),
    Operator(
        "expert_linear",
        fake=_fake_expert_linear,
        reference=reference.expert_linear,
        derivative=linear_derivatives.EXPERT_LINEAR,
    ),
    Operator("embedding", fake=_fake_embedding, reference=reference.embedding, row_arguments=("indices",)),
]
