import ctypes
import itertools

import pytest
import torch
from support import xpu
from support.oracle import BYTES, is_bitwise_equal
from support.tensors import make_values

import torch_qlinear_xpu as qx

pytestmark = pytest.mark.skipif(xpu.IS_REAL, reason="calls oneDNN through the fake device")
ONEDNN_TYPES = {torch.float32: 3, torch.int8: 5, torch.uint8: 6}


def make_operand(tensor, scales, zero_point):
    """(the struct that direct_reorder.cpp takes, what it points to)"""
    tensors = [tensor, scales.to("xpu"), torch.tensor([zero_point], dtype=torch.int32).to("xpu")]
    pointers = [each.data_ptr() for each in tensors[: 3 if zero_point else 2]] + [0] * (not zero_point)
    return (ctypes.c_int64 * 6)(*pointers, ONEDNN_TYPES[tensor.dtype], *tensor.stride()), tensors


@pytest.mark.parametrize(("src_dtype", "dst_dtype"), list(itertools.product(ONEDNN_TYPES, repeat=2)))
@pytest.mark.parametrize("sum_scale", [0.0, 0.5])
@pytest.mark.parametrize("device_name", ["cpu", "xpu"])
def test_reorder_is_bitwise_equal_to_onednn(src_dtype, dst_dtype, sum_scale, device_name):
    """Powers of two make every step exact, and give many ties."""
    src, before = (
        (4 * make_values(shape, dtype).float()).round().div(4).to(dtype)
        for shape, dtype in (((70, 33), src_dtype), ((33, 70), dst_dtype))
    )
    scales, zero_points = 2.0 ** torch.randint(-3, 1, (33,)), [3 * (dtype in BYTES) for dtype in (src_dtype, dst_dtype)]
    expected = before.to("xpu")
    operands = (
        make_operand(src.to("xpu").T, scales, zero_points[0]),
        make_operand(expected, torch.tensor([2.0]), zero_points[1]),
    )
    xpu.fake_device.direct_reorder(
        *map(ctypes.c_int64, (33, 70)), operands[0][0], operands[1][0], ctypes.c_float(sum_scale)
    )
    options = {
        "src_zero_point": zero_points[0],
        "dst_zero_point": zero_points[1],
        "dst_scale": 2.0,
        "sum_scale": sum_scale,
    }
    actual = qx.reorder(
        src.to(device_name).T, before.to(device_name), src_scale=scales.to(device_name), axis=0, **options
    )
    assert is_bitwise_equal(actual + 0, expected + 0)  # adding 0 normalizes the sign of zero
