"""The operators on packed weights of every format. The reference packs by concatenating the portable tensors."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.native import call_with_concrete_sizes, info
from .functions import eltwise
from .linear import add_other, broadcast_parameter, compute_prescale, linear, normalize_rows, quantize_rows
from .rotation import rotate_blocks

ROTATE, FLOAT_ACTIVATIONS = 1, 2
_VALUE_DTYPES = {"int8": torch.int8, "int4": torch.uint8, "fp8_e4m3": torch.float8_e4m3fn}

type PortableTensors = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Format:
    backend: str
    value_type: str
    group_size: int
    zero_point_type: str
    scale_dtype: torch.dtype

    def describe_rows(self, in_features: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape of one row, and the dtype, of the values, the scales and, if there are any, the zero points."""
        value_shape: tuple[int, ...] = ((in_features + 1) // 2 if self.value_type == "int4" else in_features,)
        scale_shape: tuple[int, ...] = (-(-in_features // self.group_size),) if self.group_size else ()
        parts = [(value_shape, _VALUE_DTYPES[self.value_type]), (scale_shape, self.scale_dtype)]
        if self.zero_point_type != "none":
            parts.append((scale_shape, torch.int8 if self.zero_point_type == "integer" else self.scale_dtype))
        return parts


def parse_format(code: int) -> Format:
    backend, value_type, group_size, zero_point_type, dtype_name = call_with_concrete_sizes(
        info.describe_weight_format, code
    )
    return Format(backend, value_type, group_size, zero_point_type, getattr(torch, dtype_name))


def _get_offsets(format: int, out_features: int, in_features: int) -> tuple[int, ...]:
    if (backend := parse_format(format).backend) != "reference":
        raise RuntimeError(f"format is {format}, which is for the {backend} back end; accepted: a reference format")
    return 0, *info.packed_weight_offsets(format, out_features, in_features)


def pack_weight(values: Tensor, scales: Tensor, zero_points: Tensor | None, format: int, in_features: int) -> Tensor:
    *offsets, byte_count = _get_offsets(format, values.shape[-2], in_features)
    packed = values.new_zeros((*values.shape[:-2], byte_count), dtype=torch.uint8)
    for offset, part in zip(offsets, (values, scales, zero_points), strict=True):
        if part is not None and part.numel():
            part_bytes = (
                part.new_empty(part.numel()).copy_(part.flatten()).view(torch.uint8).view(*packed.shape[:-1], -1)
            )
            packed[..., offset : offset + part_bytes.shape[-1]] = part_bytes
    return packed


def unpack_weight(
    packed: Tensor, format: int, out_features: int, in_features: int, first_row: int = 0, row_count: int | None = None
) -> PortableTensors:
    """Returns views of `packed` where its alignment allows."""
    if packed.storage_offset() % 4 or not packed.is_contiguous():
        packed = packed.clone(memory_format=torch.contiguous_format)
    row_count = out_features if row_count is None else row_count
    parts = [packed.new_empty(0, dtype=torch.int8)] * 3
    offsets = _get_offsets(format, out_features, in_features)
    for index, (row_shape, dtype) in enumerate(parse_format(format).describe_rows(in_features)):
        row_bytes = torch.Size(row_shape).numel() * dtype.itemsize
        part_bytes = packed.narrow(-1, offsets[index] + first_row * row_bytes, row_count * row_bytes)
        shape = (*packed.shape[:-1], row_count, *row_shape)
        parts[index] = (
            part_bytes.view(dtype).view(shape) if part_bytes.numel() else packed.new_empty(shape, dtype=dtype)
        )
    return parts[0], parts[1], parts[2]


def _dequantize(values: Tensor, scales: Tensor, zero_points: Tensor, format: Format, in_features: int) -> Tensor:
    def expand(part: Tensor) -> Tensor:
        if not format.group_size:
            return part.float()[..., None]
        return part.float().repeat_interleave(format.group_size, -1)[..., :in_features]

    if format.value_type == "int4":
        values = torch.stack([values & 15, values >> 4], -1).flatten(-2)[..., :in_features]
    if format.zero_point_type == "offset":
        return values.float() * expand(scales) + expand(zero_points)
    default_zero_point = 8 if format.value_type == "int4" else 0
    zero_point = expand(zero_points) if format.zero_point_type == "integer" else default_zero_point
    return (values.float() - zero_point) * expand(scales)


def _get_mean_weights(input_factors: Tensor | None, rows: Tensor) -> Tensor:
    weights = rows.new_ones(rows.shape[-1]) if input_factors is None else input_factors.square()
    return (weights / weights.sum()).nan_to_num(0)


def _round_blocks(x: Tensor, block_size: int) -> Tensor:
    blocks = F.pad(x, (0, -x.shape[-1] % block_size))
    values, scales = quantize_rows(blocks.unflatten(-1, (blocks.shape[-1] // block_size, block_size)), False)
    return (values * scales[..., None]).flatten(-2)[..., : x.shape[-1]]


def _multiply(
    x: Tensor, weight: PortableTensors, format: int, input_flags: int, scale: Tensor | None, zero_point: Tensor | None
) -> Tensor:
    """Rotates and quantizes `x`, then multiplies it by the weight."""
    values, scales, zero_points = weight
    parsed, rotate = parse_format(format), bool(input_flags & ROTATE)
    if (parsed.value_type, parsed.group_size) == ("int8", 0) and not input_flags & FLOAT_ACTIVATIONS:
        w_zero_point = None if parsed.zero_point_type == "none" else zero_points
        return linear(
            x, values.T, scales, None, rotate, x_scale=scale, x_zero_point=zero_point, w_zero_point=w_zero_point
        )
    x = rotate_blocks(x) if rotate else x
    if not input_flags & FLOAT_ACTIVATIONS and (block_size := info.activation_block_size(format, rotate)):
        x = _round_blocks(x, block_size)
    with torch.autocast(x.device.type, enabled=False):
        y = F.linear(x, _dequantize(*weight, parsed, x.shape[-1]))
    return torch.where(x.isfinite().all(-1, keepdim=True), y, torch.nan)


def weight_linear(
    x: Tensor,
    packed: Tensor,
    format: int,
    out_features: int,
    bias: Tensor | None,
    row_sums: Tensor | None,
    input_factors: Tensor | None,
    *,
    in_features: int,
    input_flags: int,
    other: Tensor | None = None,
    post_op: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    input_scale: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    **_: Any,
) -> Tensor:
    x, addend = x.float(), broadcast_parameter(bias, (out_features,))
    prescale = compute_prescale(x) if input_scale is None else 1.0
    x = x * prescale
    if row_sums is not None:
        mean = (x * _get_mean_weights(input_factors, x)).sum(-1, keepdim=True)
        x, addend = x - mean, addend + mean / prescale * row_sums
    if input_factors is not None:
        x = x * input_factors
    weight = unpack_weight(packed, format, out_features, in_features)
    y = _multiply(x, weight, format, input_flags, input_scale, input_zero_point) / prescale + addend
    return eltwise(add_other(y, other), post_op, alpha, beta)


def fused_weight_linear(
    x: Tensor,
    in_features: int,
    input_flags: int,
    post_op: str | None,
    alpha: float | None,
    beta: float | None,
    gated: bool,
    keep_norm: bool,
    **arguments: Any,
) -> list[Tensor]:
    x = normalize_rows(x, **arguments)
    lists = [arguments[name] for name in ("packed", "format", "out_features", "bias", "row_sums", "input_factors")]
    outputs = [
        weight_linear(x, *layer, in_features=in_features, input_flags=input_flags) for layer in zip(*lists, strict=True)
    ]
    outputs[0] = eltwise(outputs[0], post_op, alpha, beta)
    return ([outputs[0] * outputs[1]] if gated else outputs) + ([x] if keep_norm else [])


def expert_linear(
    x: Tensor, expert_indices: Tensor, packed: Tensor, bias: Tensor | None, row_sums: Tensor | None, **arguments: Any
) -> Tensor:
    rows = (x[:, None] if x.dim() == 2 else x).expand(*expert_indices.shape, x.shape[-1])
    y = x.new_zeros((*expert_indices.shape, arguments["out_features"]), dtype=torch.float32)
    for expert in expert_indices.unique().tolist():
        if 0 <= expert < len(packed):
            is_selected = expert_indices == expert
            y[is_selected] = weight_linear(
                rows[is_selected],
                packed[expert],
                bias=None if bias is None else bias[expert],
                row_sums=None if row_sums is None else row_sums[expert],
                **arguments,
            )
    return y


def embedding(
    indices: Tensor,
    packed: Tensor,
    format: int,
    out_features: int,
    in_features: int,
    input_flags: int,
    row_sums: Tensor | None,
    input_factors: Tensor | None,
    **_: Any,
) -> Tensor:
    stack = torch.atleast_2d(packed)
    row_count = len(stack) * out_features
    is_valid = (indices >= 0) & (indices < row_count)
    if indices.is_cpu and in_features and not is_valid.all():
        raise RuntimeError(
            f"indices holds {indices[~is_valid][0]}, which is out of range; accepted: 0 to {row_count - 1}"
        )
    if row_count == 0 or in_features == 0:
        return packed.new_zeros((*indices.shape, in_features), dtype=torch.float32)
    flat = torch.where(is_valid, indices, 0).flatten().long()
    values, scales, zero_points = (
        part[flat // out_features, flat % out_features] if part.numel() else part
        for part in unpack_weight(stack, format, out_features, in_features)
    )
    rows = _dequantize(values, scales, zero_points, parse_format(format), in_features)
    if input_flags & ROTATE:
        rows = rotate_blocks(rows, inverse=True)
    if input_factors is not None:
        rows = rows * input_factors
    if row_sums is not None:
        rows = rows + (row_sums.flatten()[flat] - rows.sum(-1))[:, None] * _get_mean_weights(input_factors, rows)
    return torch.where(is_valid[..., None], rows.view(*indices.shape, in_features), 0)
