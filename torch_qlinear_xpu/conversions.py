"""The conversions and elementwise functions around the linear layer."""

import torch
from torch import Tensor

from ._torch_compat.dispatch import (
    make_per_channel_quantized_tensor,
    make_per_tensor_quantized_tensor,
)
from .ops.native import ops

_quantize, _dequantize, _reorder = ops.quantize.default, ops.dequantize.default, ops.reorder.default
_eltwise = ops.eltwise.default


def split_number_and_tensor[Number](value: Tensor | Number | None) -> tuple[Number | None, Tensor | None]:
    """The schemas have one argument for each kind."""
    return (None, value) if isinstance(value, Tensor) else (value, None)


def _arrange_parameters(*values: Tensor | float | None) -> list[Tensor | float | None]:
    """All the numbers, then all the tensors, as the schemas list them."""
    arguments = [*values, *[None] * len(values)]
    for index, value in enumerate(values):
        if type(value) not in (float, int) and isinstance(value, Tensor):  # isinstance alone is slow for numbers
            arguments[index], arguments[index + len(values)] = None, value
    return arguments


def quantize(
    x: Tensor, scale: Tensor | float, zero_point: Tensor | int | None, dtype: torch.dtype, *, axis: int | None = None
) -> Tensor:
    """saturate(round_half_even(x / scale) + zero_point), as int8, uint8 or int32. NaN becomes the lowest value."""
    if axis is None and type(scale) is float and type(zero_point) is int:
        return _quantize(x, dtype, scale, zero_point)
    return _quantize(x, dtype, *_arrange_parameters(scale, zero_point), axis)


def dequantize(
    q: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None,
    dtype: torch.dtype = torch.float32,
    *,
    axis: int | None = None,
) -> Tensor:
    """(q − zero_point) · scale"""
    if axis is None and type(scale) is float and type(zero_point) is int:
        return _dequantize(q, dtype, scale, zero_point)
    return _dequantize(q, dtype, *_arrange_parameters(scale, zero_point), axis)


def reorder(
    src: Tensor,
    out: Tensor,
    *,
    src_scale: Tensor | float = 1.0,
    src_zero_point: Tensor | int = 0,
    dst_scale: Tensor | float = 1.0,
    dst_zero_point: Tensor | int = 0,
    sum_scale: float = 0.0,
    axis: int | None = None,
) -> Tensor:
    """out = (src_scale · (src − src_zero_point) + sum_scale · out) / dst_scale + dst_zero_point

    Tensor scales lie along `axis`, or else broadcast.
    """
    parameters = _arrange_parameters(src_scale, src_zero_point, dst_scale, dst_zero_point)
    _reorder(src, out, *parameters[:4], sum_scale, *parameters[4:], axis)
    return out


def batch_permutation(x: Tensor, indices: Tensor) -> Tensor:
    """y[i] = x[indices[i]]. A quantized tensor keeps its parameters, and per-row ones move with their rows."""
    if not x.is_quantized:
        return ops.batch_permutation.default(x, indices)
    values = batch_permutation(x.int_repr(), indices)
    if x.qscheme() == torch.per_tensor_affine:
        return make_per_tensor_quantized_tensor(values, x.q_scale(), x.q_zero_point())
    scales, zero_points, axis = x.q_per_channel_scales(), x.q_per_channel_zero_points(), x.q_per_channel_axis()
    if axis == 0:
        scales, zero_points = batch_permutation(scales, indices), batch_permutation(zero_points, indices)
    return make_per_channel_quantized_tensor(values, scales, zero_points, axis)


def eltwise(
    x: Tensor,
    name: str,
    alpha: float | None = None,
    beta: float | None = None,
    *,
    scale: float = 1.0,
    x_scale: Tensor | float | None = None,
    x_zero_point: Tensor | int | None = None,
    out_scale: Tensor | float | None = None,
    out_zero_point: Tensor | int | None = None,
) -> Tensor:
    """scale · f(x), differentiable. With `x_scale` it maps 8 bits to 8 bits; `out_*` default to `x_*`."""
    if x_scale is None and x_zero_point is None and out_scale is None and out_zero_point is None:
        return _eltwise(x, name, alpha, beta, scale)
    out_scale = x_scale if out_scale is None else out_scale
    out_zero_point = x_zero_point if out_zero_point is None else out_zero_point
    parameters = _arrange_parameters(x_scale, x_zero_point, out_scale, out_zero_point)
    return ops.quantized_eltwise.default(x, name, alpha, beta, scale, *parameters)


def stochastic_round(x: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """To bfloat16, float16, e4m3 or e5m2 without bias. The seed and an element's position fix its result."""
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed is {seed}; accepted: an integer of 64 bits")
    return ops.stochastic_round.default(x, dtype, seed if seed < 2**63 else seed - 2**64)


def mx_quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """(values, scales): e4m3, e5m2 or packed e2m1 values, and one e8m0 scale per 32 of the last axis."""
    return ops.mx_quantize.default(x, dtype)


def mx_dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The inverse of `mx_quantize`."""
    return ops.mx_dequantize.default(values, scales, dtype)
