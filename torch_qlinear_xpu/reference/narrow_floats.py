"""Stochastic rounding and microscaling."""

import math

import torch
from torch import Tensor

from ..ops.limits import MX_BLOCK_SIZE

_UINT32_MASK = 2**32 - 1
_E2M1 = torch.float4_e2m1fn_x2
_E2M1_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_NAN_SCALE = 255


def _mix_hash32(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & _UINT32_MASK
    x = (x ^ x >> 13) * 0xC2B2AE35 & _UINT32_MASK
    return x ^ x >> 16


def _generate_random_bits(seed: int, x: Tensor) -> Tensor:
    indices = torch.arange(x.numel(), device=x.device).view(x.shape)
    inner = _mix_hash32(torch.tensor((seed + 0x9E3779B9) & _UINT32_MASK))
    outer = _mix_hash32((seed >> 32) & _UINT32_MASK ^ inner) + (indices >> 32)
    return _mix_hash32((_mix_hash32(indices & _UINT32_MASK ^ inner) + outer) & _UINT32_MASK)


def _get_exponent_field(x: Tensor) -> Tensor:
    return x.view(torch.int32) >> 23 & 0xFF


def _make_power_of_two(exponent_field: Tensor) -> Tensor:
    return (exponent_field.int() << 23).view(torch.float32)


def stochastic_round(x: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Adds random bits below the last mantissa bit of `dtype`, then truncates."""
    limits, magnitude = torch.finfo(dtype), x.float().abs()
    mantissa_bits, random = -round(math.log2(limits.eps)), _generate_random_bits(seed, x)
    dropped_bits = 23 - mantissa_bits
    rounded = (
        ((magnitude.view(torch.int32) + (random >> 32 - dropped_bits)) >> dropped_bits << dropped_bits)
        .int()
        .view(torch.float32)
    )
    if dtype != torch.bfloat16:
        step, fraction_bits = limits.smallest_normal * limits.eps, 30 - mantissa_bits
        fixed_point = (magnitude.clamp(max=limits.smallest_normal).nan_to_num() / step * 2**fraction_bits).long()
        subnormal = ((fixed_point + (random >> 32 - fraction_bits)) >> fraction_bits) * step
        rounded = torch.where(magnitude < limits.smallest_normal, subnormal, rounded)
    return torch.where(magnitude.isfinite(), rounded.clamp(max=limits.max), magnitude).copysign(x).to(dtype)


def _encode_e2m1(x: Tensor) -> Tensor:
    magnitude = x.abs()
    code = torch.where(
        magnitude < 2,
        (2 * magnitude).round(),
        torch.where(magnitude < 4, magnitude.round() + 2, (magnitude / 2).round() + 4),
    )
    code = code.nan_to_num(7).to(torch.uint8) + 8 * x.signbit().to(torch.uint8)
    return code[..., ::2] | code[..., 1::2] << 4


def mx_quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    format_max = _E2M1_VALUES[-1] if dtype == _E2M1 else torch.finfo(dtype).max
    blocks = x.float().unflatten(-1, (x.shape[-1] // MX_BLOCK_SIZE, MX_BLOCK_SIZE))
    block_max = blocks.abs().amax(-1, keepdim=True)
    code = (_get_exponent_field(block_max) - math.floor(math.log2(format_max))).clamp(min=0)
    scaled = blocks * torch.where(block_max.isnan(), 0, _make_power_of_two(254 - code.clamp(min=1)))
    values = scaled.clamp(-format_max, format_max).flatten(-2)
    scales = torch.where(block_max.isnan(), _NAN_SCALE, code).squeeze(-1).to(torch.uint8)
    return _encode_e2m1(values) if dtype == _E2M1 else values.to(dtype).view(torch.uint8), scales


def mx_dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if values.dtype == _E2M1:
        codes = values.view(torch.uint8).long()
        magnitudes = torch.tensor(_E2M1_VALUES, device=values.device)
        values = torch.cat([magnitudes, -magnitudes])[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]
    return (
        (values.float().unflatten(-1, (scales.shape[-1], MX_BLOCK_SIZE)) * scales.float()[..., None])
        .flatten(-2)
        .to(dtype)
    )
