"""Weights that other libraries have quantized, taken over without rounding them again."""

from typing import Any

import torch
from torch import Tensor

from ..config import GROUP_SIZES, WeightFormat
from ..weight import FLOAT_ACTIVATIONS_FLAG, QuantizedWeight
from .rounding import pack_nibbles


def is_torchao_int8(weight: Tensor) -> bool:
    return type(weight).__name__ == "Int8Tensor" and type(weight).__module__.startswith("torchao")


def import_int8_weight(
    values: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    input_factors: Tensor | None = None,
) -> QuantizedWeight:
    """Raises ValueError unless weights are per tensor or per channel, and inputs per tensor or dynamic."""
    out_features, in_features = values.shape
    for name, tensor in (("scales", scale), ("zero points", zero_point)):
        if tensor is not None and tensor.numel() != 1 and tensor.shape not in ((out_features,), (out_features, 1)):
            raise ValueError(
                f"its weight {name} have shape {list(tensor.shape)}; accepted: one, or one per output channel"
            )
    for name, tensor in (("scales", input_scale), ("zero points", input_zero_point)):
        if tensor is not None and tensor.numel() != 1:
            raise ValueError(f"its input {name} have shape {list(tensor.shape)}; accepted: one, or dynamic ones")

    def broadcast(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> Any:
        return None if tensor is None else tensor.to(dtype).flatten().expand(shape or (1,)).reshape(shape)

    zero_point, input_zero_point = (t if t is not None and t.any() else None for t in (zero_point, input_zero_point))
    return QuantizedWeight.from_parts(
        WeightFormat(zero_point_type="none" if zero_point is None else "integer"),
        in_features,
        values,
        broadcast(scale, torch.float32, out_features),
        broadcast(zero_point, torch.int8, out_features),
        input_factors=broadcast(input_factors, torch.float32, in_features),
        input_scale=broadcast(input_scale, torch.float32),
        input_zero_point=None if input_scale is None else broadcast(input_zero_point, torch.int8),
    )


def import_torchao_weight(weight: Any) -> QuantizedWeight:
    return import_int8_weight(
        weight.qdata,
        weight.scale,
        weight.zero_point,
        weight.act_quant_scale,
        weight.act_quant_zero_point,
        weight.act_pre_scale,
    )


def import_grouped_weight(
    values: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    group_size: int,
    float_activations: bool,
    permutation: Tensor | None = None,
) -> QuantizedWeight:
    """`values` [N, K] or [E, N, K] is int8, fp8, or uint8 with one 4-bit code per element.

    `scales` and `zero_points` are [N or 1, group count]; zero points of a float dtype are offsets. The groups are
    those of `values[:, permutation]`. A group size that has no format becomes a divisor of it that has one.
    """
    *channels, in_features = values.shape
    value_type = {torch.int8: "int8", torch.uint8: "int4", torch.float8_e4m3fn: "fp8_e4m3"}[values.dtype]
    if group_size < in_features:
        stored_size = max(size for size in GROUP_SIZES if group_size % size == 0)
    else:
        stored_size = max(GROUP_SIZES) if value_type == "int4" else 0
    group_indices = torch.arange(0, in_features, stored_size or in_features, device=values.device) // group_size

    def regroup(tensor: Tensor) -> Tensor:
        groups = tensor.expand(*channels, -1)[..., group_indices]
        return groups if stored_size else groups[..., 0]

    scales = regroup(scales if stored_size else scales.float())
    zero_point_type = "none" if zero_points is None else "offset" if zero_points.is_floating_point() else "integer"
    if permutation is not None:
        values = values.view(torch.uint8)[:, permutation].view(values.dtype)
    # These weights are not rotated, so one activation scale per row would be set by the input's outliers.
    has_float_activations = float_activations or not stored_size or value_type == "fp8_e4m3"
    return QuantizedWeight.from_parts(
        WeightFormat(value_type, stored_size, zero_point_type, scales.dtype),
        in_features,
        pack_nibbles(values) if value_type == "int4" else values,
        scales,
        None if zero_points is None else regroup(zero_points),
        input_flags=FLOAT_ACTIVATIONS_FLAG * has_float_activations,
        input_permutation=None if permutation is None else permutation.int(),
    )


def import_unsigned_weight(
    codes: Tensor,
    bits: int,
    scales: Tensor,
    zero_points: Tensor | None,
    group_size: int,
    float_activations: bool,
    permutation: Tensor | None = None,
) -> QuantizedWeight:
    """As `import_grouped_weight`, for uint8 codes and zero points of 4 or 8 bits. No zero point is the midpoint."""
    if zero_points is not None:
        is_symmetric = bool((zero_points == 2 ** (bits - 1)).all())
        zero_points = None if is_symmetric else (zero_points - (128 if bits == 8 else 0)).view(torch.int8)
    values = (codes - 128).view(torch.int8) if bits == 8 else codes
    return import_grouped_weight(values, scales, zero_points, group_size, float_activations, permutation)
