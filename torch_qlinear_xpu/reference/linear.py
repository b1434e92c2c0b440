"""The linear layer. The reference's packed weight is the plain one, shaped [N, K, 1, 1, 1]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.native import call_with_concrete_sizes, info
from .conversions import Number, quantize, saturate
from .functions import eltwise
from .rotation import rotate_blocks

# Sums of this many 8-bit products are exact in float32, which every device multiplies.
_MAX_EXACT_TERM_COUNT = 256


def qlinear_prepack(weight: Tensor, **_: Any) -> Tensor:
    return weight[..., None, None, None]


def unpack(packed: Tensor) -> Tensor:
    return packed.T if packed.dim() == 2 else packed[..., 0, 0, 0]


def get_weight_shape(packed: Tensor) -> tuple[int, int]:
    """[N, K] of a result of `prepack`, for any device."""
    return packed.shape[0], call_with_concrete_sizes(info.packed_depth, packed.dim(), *packed.shape[:2])


def _get_max_magnitude(x: Tensor) -> Tensor:
    return F.pad(x.abs(), (0, 1)).amax(-1, keepdim=True)


def compute_prescale(x: Tensor) -> Tensor:
    """For each float32 row, a power of two that moves an extreme magnitude to the middle of float32's range."""
    max_magnitude = _get_max_magnitude(x)
    return torch.where(max_magnitude > 2.0**48, 2.0**-64, torch.where(max_magnitude < 2.0**-48, 2.0**64, 1.0)).float()


def quantize_rows(x: Tensor, rotate: bool) -> tuple[Tensor, Tensor]:
    prescale = compute_prescale(x := x.float())
    x = rotate_blocks(x * prescale) if rotate else x * prescale
    exact_scale = _get_max_magnitude(x) / 127
    scale = exact_scale / prescale
    # A subnormal scale is rounded up, so that the largest value does not saturate.
    scale = torch.where(scale * prescale < exact_scale, scale + 2.0**-149, scale)
    scale = torch.where(exact_scale == 0, 1, torch.where(exact_scale.isfinite(), scale, torch.nan))
    return saturate((x * (1 / (scale * prescale))).round(), torch.int8), scale.squeeze(-1)


def broadcast_parameter(value: Number, shape: tuple[int, ...]) -> Any:
    """A scale, zero point or bias as one value, or with `shape`. None is zero."""
    if not isinstance(value, Tensor):
        return value or 0
    value = value.float() if value.is_floating_point() else value.long()
    return value.reshape(() if value.numel() == 1 else shape)


def _multiply_exactly(x: Tensor, x_zero_point: Any, w: Tensor, w_zero_point: Any) -> Tensor:
    """Σ (x − x_zero_point) · (w − w_zero_point)"""
    in_features = w.shape[1]
    total = x.new_zeros((*x.shape[:-1], len(w)), dtype=torch.int64)
    with torch.autocast(x.device.type, enabled=False):
        for k in range(0, in_features, _MAX_EXACT_TERM_COUNT):
            total += F.linear(
                x[..., k : k + _MAX_EXACT_TERM_COUNT].float(), w[:, k : k + _MAX_EXACT_TERM_COUNT].float()
            ).long()
    return total - x_zero_point * w.sum(1) - (x.sum(-1, keepdim=True) - in_features * x_zero_point) * w_zero_point


def _quantize_input(
    x: Tensor, rotate: bool, scale: Number, zero_point: Number, dtype: torch.dtype | None
) -> tuple[Tensor, Any, Any]:
    row_shape = (*x.shape[:-1], 1)
    if scale is None:
        values, row_scales = quantize_rows(x, rotate)
        return values, row_scales[..., None], 0
    row_scales, zero_points = broadcast_parameter(scale, row_shape), broadcast_parameter(zero_point, row_shape)
    if not x.is_floating_point():
        return x, row_scales, zero_points
    is_unsigned = zero_point.dtype == torch.uint8 if isinstance(zero_point, Tensor) else zero_points > 127
    x = rotate_blocks(x.float()) if rotate else x.float()
    values = quantize(x, dtype or (torch.uint8 if is_unsigned else torch.int8), row_scales, zero_points)
    return values, torch.where(x.isnan().any(-1, keepdim=True), torch.nan, row_scales), zero_points


def add_other(y: Tensor, other: Tensor | None, scale: float = 1.0, zero_point: int = 0) -> Tensor:
    return y if other is None else y + scale * (other.float() - zero_point)


def normalize_rows(
    x: Tensor, norm: str | None, norm_weight: Tensor | None, norm_bias: Tensor | None, epsilon: float, **_: Any
) -> Tensor:
    x = x.float()
    if not norm:
        return x
    x = x - x.mean(-1, keepdim=True) if norm == "layer" else x
    x = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return x * (1 if norm_weight is None else broadcast_parameter(norm_weight, (-1,))) + broadcast_parameter(
        norm_bias, (-1,)
    )


def linear(
    x: Tensor,
    packed: Tensor,
    w_scale: Number,
    bias: Tensor | None,
    rotate: bool = False,
    other: Tensor | None = None,
    post_op: str | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: float = 1.0,
    out_zero_point: int = 0,
    other_scale: float = 1.0,
    other_zero_point: int = 0,
    x_scale: Number = None,
    x_zero_point: Number = None,
    w_zero_point: Number = None,
    x_dtype: torch.dtype | None = None,
) -> Tensor:
    w, dtype = unpack(packed), out_dtype or x.dtype
    if is_fp8 := w.dtype == torch.float8_e4m3fn:
        with torch.autocast(x.device.type, enabled=False):
            y = F.linear(
                x.float() * broadcast_parameter(x_scale, ()), w.float() * broadcast_parameter(w_scale, (-1, 1))
            )
    else:
        values, row_scales, zero_points = _quantize_input(x, rotate, x_scale, x_zero_point, x_dtype)
        product = _multiply_exactly(values, zero_points, w, broadcast_parameter(w_zero_point, (len(w),)))
        row_scales = torch.as_tensor(row_scales, dtype=torch.float32, device=x.device)
        prescale = compute_prescale(row_scales[..., None])[..., 0]
        y = product.float() * (row_scales * prescale) * broadcast_parameter(w_scale, (len(w),)) / prescale
    y = y + broadcast_parameter(bias, (len(w),))
    y = eltwise(add_other(y, other, other_scale, other_zero_point), post_op, alpha, beta)
    if is_fp8 and dtype == w.dtype:  # oneDNN rounds to float16 first
        return (y * (1 / out_scale)).clamp(-448, 448).half().to(dtype)
    return (y * (1 / out_scale)).to(dtype) if dtype.is_floating_point else quantize(y, dtype, out_scale, out_zero_point)


def fused_linear(
    x: Tensor,
    packed: list[Tensor],
    w_scale: list[Tensor],
    bias: list[Tensor | None],
    post_op: str | None,
    alpha: float | None,
    beta: float | None,
    gated: bool,
    norm: str | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    epsilon: float,
    keep_norm: bool,
    **quantization: Any,
) -> list[Tensor]:
    x = normalize_rows(x, norm, norm_weight, norm_bias, epsilon)
    outputs = [linear(x, *layer, **quantization) for layer in zip(packed, w_scale, bias, strict=True)]
    outputs[0] = eltwise(outputs[0], post_op, alpha, beta)
    return ([outputs[0] * outputs[1]] if gated else outputs) + ([x] if keep_norm else [])


def pointwise(
    qx: Tensor,
    qw: Tensor,
    post_op: int,
    other_scale: float,
    other_zp: int,
    binary_alpha: float,
    output_dtype: torch.dtype | None,
    output_scale: float,
    output_zero_point: int,
    is_sum: bool,
    **linear_arguments: Any,
) -> Tensor:
    return linear(
        qx,
        qw,
        post_op=info.function_name(post_op),
        other_scale=binary_alpha * other_scale,
        other_zero_point=other_zp,
        out_dtype=output_dtype,
        out_scale=output_scale,
        out_zero_point=output_zero_point,
        **linear_arguments,
    )
