import pytest
import torch
from support.oracle import is_bitwise_equal
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.reference import ReferenceMode

NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
MX = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("subnormal", [False, True])
def test_stochastic_rounding_is_unbiased(backend, dtype, subnormal):
    limits, count = torch.finfo(dtype), 100_000
    low, step = (0, limits.smallest_normal * limits.eps) if subnormal and dtype != torch.bfloat16 else (1, limits.eps)
    for fraction in (0, 0.015625, 0.3125, 0.875):
        y = qx.stochastic_round(backend(torch.full((count,), -(low + fraction * step))), dtype, 1).cpu().double()
        steps = (-y - low) / step
        assert ((steps == 0) | (steps == 1)).all()
        assert abs(steps.mean() - fraction) <= 4.5 * (fraction * (1 - fraction) / count) ** 0.5


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("seed", [0, -5, 2**64 - 3])
def test_seeded_rounding_is_identical_across_backends_and_threads(backend, set_threads, dtype, seed):
    x = (torch.randn(300, 200) * torch.logspace(-12, 8, 200)).T
    x[0, :4] = torch.tensor([torch.inf, -torch.inf, -0.0, 3.4e38])
    with ReferenceMode():
        expected = qx.stochastic_round(x.contiguous(), dtype, seed)
    for thread_count in (1, 3):
        set_threads(thread_count)
        assert is_bitwise_equal(qx.stochastic_round(backend(x), dtype, seed), expected)
    assert not is_bitwise_equal(qx.stochastic_round(backend(x), dtype, seed + 1), expected)
    assert expected.float()[0, 3].isfinite()
    assert qx.stochastic_round(backend(torch.tensor(torch.nan)), dtype, seed).cpu().float().isnan()


@pytest.mark.parametrize("dtype", MX)
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16])
def test_mx_matches_torchao_bit_for_bit(backend, dtype, input_dtype):
    x = (torch.randn(200, 96) * torch.logspace(-40, 37, 200)[:, None]).to(input_dtype)
    x[0], x[1] = 0, torch.arange(-48, 48) / 4
    expected_scales, expected_values = to_mx(x, dtype, 32, ScaleCalculationMode.FLOOR)
    values, scales = qx.mx_quantize(backend(x), dtype)
    assert values.dtype == dtype and is_bitwise_equal(scales, expected_scales)
    assert is_bitwise_equal(values.view(torch.uint8), expected_values.view(torch.uint8))
    expected = to_dtype(expected_values, expected_scales, dtype, 32, torch.float32)
    assert torch.equal(qx.mx_dequantize(values, scales).cpu(), expected)


@pytest.mark.parametrize("dtype", MX)
def test_nan_affects_only_its_mx_block(backend, dtype):
    x = torch.ones(64)
    x[40] = torch.nan
    y = qx.mx_dequantize(*qx.mx_quantize(backend(x), dtype)).cpu()
    assert (y[:32] == 1).all() and y[32:].isnan().all()
