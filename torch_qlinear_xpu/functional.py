"""The linear layer as functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .conversions import mx_quantize, quantize, reorder, split_number_and_tensor, stochastic_round
from .ops.native import ops

_linear = ops.linear.default


def quantize_weight(weight: Tensor, *, rotate: bool = False) -> tuple[Tensor, Tensor]:
    """Float [N, K] to (int8 [N, K], float32 scale [N]), scaled so that each channel's maximum magnitude is 127.

    A weight quantized with `rotate` needs `rotate` in `linear` too.
    """
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(f"weight is {weight.dtype} with shape {list(weight.shape)}; accepted: a float [N, K]")
    weight = weight.detach()
    return ops.quantize_rows.default(weight.float() if weight.dtype == torch.float64 else weight, rotate)


def prepack(weight: Tensor) -> Tensor:
    """int8 [N, K] to the packed tensor for its device."""
    return ops.qlinear_prepack.default(weight, None)


def unpack(packed: Tensor) -> Tensor:
    """The int8 [N, K] that `prepack` was given."""
    return ops.unpack.default(packed)


def quantize_rows(x: Tensor, *, rotate: bool = False) -> tuple[Tensor, Tensor, None]:
    """Float [..., K] to (int8 [..., K], float32 scale [...], zero point). It is symmetric: the zero point is None."""
    values, scales = ops.quantize_rows.default(x, rotate)
    return values, scales, None


def linear(
    x: Tensor,
    packed: Tensor,
    w_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | float | None = None,
    x_zero_point: Tensor | int | None = None,
    w_zero_point: Tensor | int | None = None,
    other: Tensor | None = None,
    other_scale: Tensor | float = 1.0,
    other_zero_point: Tensor | int = 0,
    post_op: str = "none",
    alpha: float | None = None,
    beta: float | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | float = 1.0,
    out_zero_point: Tensor | int = 0,
    rotate: bool = False,
    x_dtype: torch.dtype | None = None,
    seed: int | None = None,
    mx: bool = False,
) -> Any:
    """post_op(x · weightᵀ + bias + other), with an exact integer product.

    Float `x` is quantized in the same call: to `x_dtype` with `x_scale` if that is given, else as by `quantize_rows`.
    With a `seed` the result is rounded stochastically to `out_dtype`; with `mx` it is `mx_quantize`'s pair.
    """
    if isinstance(other_scale, Tensor) or isinstance(other_zero_point, Tensor):
        other, other_scale, other_zero_point = _dequantize_other(other, other_scale, other_zero_point), 1.0, 0
    output: tuple[Any, ...] = (out_dtype, out_scale, out_zero_point)
    has_second_pass = mx or seed is not None or isinstance(out_scale, Tensor) or isinstance(out_zero_point, Tensor)
    if has_second_pass:
        output, convert = _split_output_conversion(out_dtype or x.dtype, out_scale, out_zero_point, seed, mx)
    w_scale_number, w_scale_tensor = split_number_and_tensor(w_scale)
    w_zero_point_number, w_zero_point_tensor = split_number_and_tensor(w_zero_point)
    x_scale_number, x_scale_tensor = split_number_and_tensor(x_scale)
    x_zero_point_number, x_zero_point_tensor = split_number_and_tensor(x_zero_point)
    y = _linear(
        x, packed, w_scale_tensor, bias, rotate, other, post_op, alpha, beta, output[0],
        x_scale_number, x_zero_point_number, output[1], output[2], other_scale, other_zero_point,
        x_scale_tensor, x_zero_point_tensor, w_zero_point_tensor, w_scale_number, w_zero_point_number, x_dtype,
    )  # fmt: skip
    return convert(y) if has_second_pass else y


def _dequantize_other(other: Tensor | None, scale: Tensor | float, zero_point: Tensor | int) -> Tensor:
    if other is None:
        raise ValueError("other is None, but other_scale or other_zero_point is a tensor; accepted: 1.0 and 0")
    if other.is_floating_point() and isinstance(scale, Tensor) and isinstance(zero_point, int) and zero_point == 0:
        return other.float() * scale.float()  # differentiable, unlike reorder
    return reorder(other, torch.empty_like(other, dtype=torch.float32), src_scale=scale, src_zero_point=zero_point)


def _split_output_conversion(
    dtype: torch.dtype, scale: Tensor | float, zero_point: Tensor | int, seed: int | None, mx: bool
) -> tuple[tuple[Any, ...], Callable[[Tensor], Any]]:
    """The operator's output dtype, scale and zero point, and the second pass that converts its float32 result.

    A scale or zero point that the second pass cannot apply goes to the operator, which rejects it.
    """
    if mx and seed is not None:
        raise ValueError("both seed and mx are set; accepted: one of them")
    if not dtype.is_floating_point and seed is None and not mx:
        return (torch.float32, 1.0, 0), lambda y: quantize(y, scale, zero_point, dtype)
    is_scaled = dtype.itemsize == 1 and not mx
    output = (torch.float32, 1.0 if is_scaled else scale, zero_point)
    for name, value in zip(("out_scale", "out_zero_point"), output[1:], strict=True):
        if isinstance(value, Tensor):
            raise ValueError(f"{name} is a tensor; accepted for {'an MX' if mx else f'a {dtype}'} output: its default")

    def convert(y: Tensor) -> Any:
        if is_scaled and (isinstance(scale, Tensor) or scale != 1):
            y = reorder(y, torch.empty_like(y), dst_scale=scale)
        return mx_quantize(y, dtype) if mx else y.to(dtype) if seed is None else stochastic_round(y, dtype, seed)

    return output, convert
