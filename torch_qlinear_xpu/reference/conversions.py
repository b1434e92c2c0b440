"""Quantizing, dequantizing, reordering and permuting."""

import torch
from torch import Tensor

Number = Tensor | float | None


def _broadcast_along_axis(value: Number, default: float, x: Tensor, axis: int | None = None) -> Tensor | float:
    """A scale or zero point, in float32 and shaped to broadcast over `x`."""
    if not isinstance(value, Tensor):
        return default if value is None else value
    if value.numel() == 1:
        return value.reshape(()).float()
    return (value if axis is None else value.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))).float()


def saturate(y: Tensor, dtype: torch.dtype, low: int | None = None, high: int | None = None) -> Tensor:
    """Converts integral floats to an integer dtype. NaN becomes the lowest value."""
    limits = torch.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max if high is None else high
    return y.nan_to_num(low).clamp(-(2.0**32), 2.0**32).long().clamp(low, high).to(dtype)


def quantize(
    x: Tensor,
    dtype: torch.dtype,
    scale: Number,
    zero_point: Number,
    axis: int | None = None,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Tensor:
    steps = (x.float() * (1 / _broadcast_along_axis(scale, 1, x, axis))).round()
    return saturate(steps + _broadcast_along_axis(zero_point, 0, x, axis), dtype, quant_min, quant_max)


def dequantize(q: Tensor, dtype: torch.dtype, scale: Number, zero_point: Number, axis: int | None = None) -> Tensor:
    return ((q.float() - _broadcast_along_axis(zero_point, 0, q, axis)) * _broadcast_along_axis(scale, 1, q, axis)).to(
        dtype
    )


def reorder(
    src: Tensor,
    out: Tensor,
    sum_scale: float,
    src_scale: Number,
    src_zero_point: Number,
    dst_scale: Number,
    dst_zero_point: Number,
    axis: int | None,
) -> None:
    terms = [(src_scale, 1), (dst_scale, 1), (src_zero_point, 0), (dst_zero_point, 0), (sum_scale, 0)]
    if src.dtype == out.dtype and all(not isinstance(v, Tensor) and v in (None, neutral) for v, neutral in terms):
        out.copy_(src.clone())
        return
    y = dequantize(src, torch.float32, src_scale, src_zero_point, axis)
    if sum_scale:
        y = y + sum_scale * out.float()
    y = y * (1 / _broadcast_along_axis(dst_scale, 1, y, axis))
    out.copy_(
        y if out.is_floating_point() else saturate((y + _broadcast_along_axis(dst_zero_point, 0, y)).round(), out.dtype)
    )


def batch_permutation(x: Tensor, indices: Tensor) -> Tensor:
    """Indices on a device are not read back, so one that is out of range gives a row of zeros."""
    if x.numel() == 0:
        return x
    rows = x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).view(len(x), -1)
    clamped_indices = indices.clamp(0, len(x) - 1)
    return (rows[clamped_indices] * (clamped_indices == indices)[:, None]).view(-1).view(x.dtype).view(x.shape)
