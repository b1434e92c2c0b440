"""Rounds a float matrix to the nearest values of a weight format."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import QuantizationOptions, WeightFormat
from ..functional import quantize_weight
from ..ops.native import ops
from ..weight import (
    FLOAT_ACTIVATIONS_FLAG,
    ROTATE_FLAG,
    QuantizedWeight,
    creating_persistent_tensors,
    get_state_specs,
    iterate_row_blocks,
)
from .equalization import compute_column_factors, compute_equalization_factors

type RoundedRows = tuple[Tensor, Tensor, Tensor | None]  # values, scales, zero points

# The levels at which a group's largest weight is tried. Beyond 8 it is clipped.
_INT4_PEAK_LEVELS = (7.4, 8.0, 8.7, 9.4)
# Of a row's largest magnitude, within which float16 holds the row's scales to 3% or better.
_FLOAT16_PEAK_RANGES = {4: (2.0**-14, 2.0**15), 8: (2.0**-8, 2.0**15)}


def pack_nibbles(codes: Tensor) -> Tensor:
    """Integers from 0 to 15 along the last dimension, two to a byte with the first in the low half."""
    codes = F.pad(codes.to(torch.uint8), (0, codes.shape[-1] % 2))
    return codes[..., ::2] | codes[..., 1::2] << 4


def split_groups(rows: Tensor, group_size: int) -> Tensor:
    """[N, group count, group_size], padded with zeros."""
    return F.pad(rows, (0, -rows.shape[1] % group_size)).unflatten(1, (-1, group_size))


def search_int4_scales(groups: Tensor) -> Tensor:
    """The scale with the least squared error for each group. Its sign gives the largest weight the level -8."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peaks = low.where(-low > high, high)
    normalized = groups / peaks.where(peaks != 0, 1)
    fits = []
    for peak_level in _INT4_PEAK_LEVELS:
        levels = (normalized * -peak_level).round_().clamp_(-8, 7)
        norms = torch.linalg.vector_norm(levels, dim=-1, keepdim=True).clamp_(min=1)
        projections = levels.mul_(normalized).sum(-1, keepdim=True) / norms
        fits.append((projections.abs(), projections / norms))
    qualities, scales = (torch.cat(part, -1) for part in zip(*fits, strict=True))
    return scales.gather(-1, qualities.argmax(-1, keepdim=True)) * peaks


def fit_scale_dtype(format: WeightFormat, row_peaks: Tensor) -> WeightFormat:
    """`format`, with float32 scales if float16 ones would underflow or overflow for rows of these magnitudes."""
    low, high = _FLOAT16_PEAK_RANGES[format.bits]
    if format.scale_dtype != torch.float16 or bool(((row_peaks == 0) | (low <= row_peaks) & (row_peaks <= high)).all()):
        return format
    return dataclasses.replace(format, scale_dtype=torch.float32)


def _fit_format(format: WeightFormat, weight: Tensor, input_factors: Tensor | None) -> WeightFormat:
    if format.scale_dtype != torch.float16 or weight.numel() == 0:
        return format
    maxima = weight.new_empty(weight.shape[:-1], dtype=torch.float32)
    for rows in iterate_row_blocks(weight.shape):
        maxima[rows] = (weight[rows].float() / (1 if input_factors is None else input_factors)).abs_().amax(-1)
    return fit_scale_dtype(format, maxima)


def round_rows(rows: Tensor, format: WeightFormat, rotate: bool) -> RoundedRows:
    if format == WeightFormat():
        return *quantize_weight(rows, rotate=rotate), None
    rows = ops._rotate.default(rows.float(), False) if rotate else rows.float()
    in_features = rows.shape[1]
    groups = split_groups(rows, format.group_size or in_features)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    lowest, highest = {"int8": (-128, 127), "int4": (0, 15), "fp8_e4m3": (-448, 448)}[format.value_type]
    if format.zero_point_type != "none":
        step = high / (highest - lowest) - low / (highest - lowest)
    else:
        step = search_int4_scales(groups) if format.bits == 4 else torch.maximum(high, -low) / highest
    scales = step.to(format.scale_dtype)
    divisor = scales.float().where(scales != 0, 1)

    zero_points = None
    if format.zero_point_type == "offset":
        zero_points = low.to(format.scale_dtype)
        levels = (groups - zero_points) / divisor
    elif format.zero_point_type == "integer":
        zero_points = (lowest - low / divisor).round().clamp(lowest, highest).to(torch.int8)
        levels = groups / divisor + zero_points
    else:
        levels = groups / divisor + (8 if format.value_type == "int4" else 0)
    levels = levels.clamp(lowest, highest).flatten(1)[:, :in_features]
    if format.value_type == "fp8_e4m3":
        values = levels.to(torch.float8_e4m3fn)
    else:
        values = pack_nibbles(levels.round()) if format.bits == 4 else levels.round().to(torch.int8)
    scale_shape = groups.shape[: 2 if format.group_size else 1]
    return values, scales.view(scale_shape), None if zero_points is None else zero_points.view(scale_shape)


def get_input_flags(options: QuantizationOptions) -> int:
    return ROTATE_FLAG * options.rotate | FLOAT_ACTIVATIONS_FLAG * (options.activations == "float")


def _allocate_parts(shape: tuple[int, ...], format: WeightFormat, device: torch.device) -> list[Tensor]:
    """Zeros for the values, the scales and any zero points."""
    specs = get_state_specs(format, shape)
    keys = [next(iter(specs)), "weight_scale", *(specs.keys() & {"weight_zero_point", "weight_offset"})]
    return [torch.zeros(specs[key][1], dtype=specs[key][0], device=device) for key in keys]


def make_zero_weight(shape: tuple[int, ...], options: QuantizationOptions, device: torch.device) -> QuantizedWeight:
    parts = _allocate_parts(shape, options.format, device)
    row_sums = torch.zeros(shape[:-1], dtype=torch.float32, device=device)
    return QuantizedWeight.from_parts(
        options.format, shape[-1], *parts, input_flags=get_input_flags(options), row_sums=row_sums
    )


def _round_into(
    parts: list[Tensor],
    row_sums: Tensor,
    weight: Tensor,
    format: WeightFormat,
    rotate: bool,
    input_factors: Tensor | None,
    is_changed: Tensor | None = None,
) -> None:
    """In blocks of rows, so that no step makes a float copy of the whole weight. Keeps rows that are not changed."""
    if weight.dim() == 3:
        for expert in range(len(weight)):
            expert_parts, changed = [part[expert] for part in parts], None if is_changed is None else is_changed[expert]
            _round_into(expert_parts, row_sums[expert], weight[expert], format, rotate, input_factors, changed)
        return
    for rows in iterate_row_blocks(weight.shape):
        block = weight[rows].to(torch.float32, memory_format=torch.contiguous_format)
        rounded = round_rows(block if input_factors is None else block / input_factors, format, rotate)
        new_parts = [part for part in rounded if part is not None]
        for part, new in zip([row_sums, *parts], [block.sum(1), *new_parts], strict=True):
            if is_changed is not None:
                new = new.where(is_changed[rows].view(-1, *[1] * (new.dim() - 1)), part[rows])
            part[rows] = new
    if not bool(parts[1].isfinite().all() & row_sums.isfinite().all()):
        raise ValueError("the weight has NaN or infinity, or exceeds the range of its scales; accepted: finite values")


def quantize_matrix(
    weight: Tensor,
    options: QuantizationOptions,
    input_factors: Tensor | None = None,
    input_scale: Tensor | None = None,
) -> QuantizedWeight:
    """From a float [N, K] or [E, N, K]. Columns of very different scale are equalized, unless the input is static."""
    if weight.is_meta:
        return make_zero_weight(tuple(weight.shape), options, weight.device)
    with creating_persistent_tensors():
        if options.bits == 4 and input_factors is None:
            input_factors = compute_column_factors([weight])
        if input_scale is None:
            input_factors = compute_equalization_factors(weight, options.rotate, input_factors)
        format = _fit_format(options.format, weight, input_factors)
        parts = _allocate_parts(tuple(weight.shape), format, weight.device)
        row_sums = weight.new_empty(weight.shape[:-1], dtype=torch.float32)
        _round_into(parts, row_sums, weight, format, options.rotate, input_factors)
    return QuantizedWeight.from_parts(
        format,
        weight.shape[-1],
        *parts,
        input_flags=get_input_flags(options),
        row_sums=row_sums if input_scale is None else None,  # a static scale is calibrated on uncentered inputs
        input_factors=input_factors,
        input_scale=input_scale,
    )


def requantize(old: QuantizedWeight, weight: Tensor) -> QuantizedWeight:
    """`weight` in the format of `old`. Rows that equal those of `old` keep their integers, and so gain no error."""
    shape, device, format = tuple(weight.shape), weight.device, old.format
    keeps_input = shape[-1] == old.shape[-1] and not old.packed.is_meta
    fields: dict[str, Any] = {
        name: t.to(device) for name, t in old.get_tensors().items() if keeps_input and name.startswith("input_")
    }
    with creating_persistent_tensors():
        parts = _allocate_parts(shape, old.format, device)
        row_sums = weight.new_zeros(shape[:-1], dtype=torch.float32)
        if not weight.is_meta:
            is_changed = None
            if keeps_input and (shape, device) == (old.shape, old.device):
                is_changed = weight.new_empty(shape[:-1], dtype=torch.bool)
                for rows in iterate_row_blocks(shape):
                    is_changed[rows] = (weight[rows] != old.dequantize(weight.dtype, rows)).any(-1)
                parts = [part for part in old.unpack() if part is not None]
                row_sums = row_sums if old.row_sums is None else old.row_sums.clone()
            if "input_permutation" in fields:
                weight = weight.index_select(-1, fields["input_permutation"])
            if "input_scale" not in fields:
                factors = compute_equalization_factors(weight, old.is_rotated, fields.get("input_factors"))
                if factors is not fields.get("input_factors") and (is_changed is None or bool(is_changed.any())):
                    fields["input_factors"], is_changed = factors, None
            if (is_changed is None or bool(is_changed.any())) and (
                format := _fit_format(format, weight, fields.get("input_factors"))
            ) != old.format:
                parts = [part.float() if part.dtype == torch.float16 else part for part in parts]
            _round_into(parts, row_sums, weight, format, old.is_rotated, fields.get("input_factors"), is_changed)
    fields["row_sums"] = None if old.row_sums is None else row_sums
    return QuantizedWeight.from_parts(format, shape[-1], *parts, input_flags=old.input_flags, **fields)
