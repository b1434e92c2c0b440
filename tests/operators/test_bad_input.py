"""Each message names the argument, its value and the accepted values, on every back end."""

import os
import subprocess
import sys

import pytest
import torch

import torch_qlinear_xpu as qx

I8, U8 = torch.int8, torch.uint8

INVALID_LINEAR_ARGUMENTS = [
    ({"x": torch.zeros(2, 15)}, r"packed has K = 16; accepted: 15"),
    ({"x": None}, r"x is None; accepted: a tensor"),
    ({"packed": None}, r"packed is None; accepted: a tensor"),
    ({"x": torch.zeros(())}, r"x has shape \[\]; accepted"),
    ({"x": torch.zeros(2, 16).double()}, r"x has dtype float64; accepted: float32"),
    ({"x": torch.zeros(2, 16, dtype=I8)}, r"x_scale is missing"),
    ({"x": torch.zeros(2, 16, dtype=I8), "x_scale": 1.0, "rotate": True}, r"rotate is set"),
    ({"x": torch.zeros(2, 16, dtype=U8), "x_scale": 1.0, "x_zero_point": -1}, r"x_zero_point is -1; .*0 to 255"),
    ({"packed": torch.zeros(4, 16, dtype=I8)}, r"packed has shape \[4, 16\], which is not a packed weight"),
    ({"packed": torch.zeros(4, 16, 1)}, r"packed has dtype float32; accepted: int8"),
    ({"w_scale": torch.ones(3)}, r"w_scale has shape \[3\]; accepted: .*\[4\]"),
    ({"w_scale": torch.ones(4, dtype=I8)}, r"w_scale has dtype int8"),
    ({"w_scale": 0.0}, r"w_scale is 0; accepted: a finite, positive"),
    ({"x_scale": float("nan")}, r"x_scale is nan"),
    ({"x_scale": torch.ones(3)}, r"x_scale has shape \[3\]; accepted: one value, or one per row"),
    ({"x_zero_point": 3}, r"x_zero_point is set, but x_scale is None"),
    ({"w_zero_point": 128}, r"w_zero_point is 128; .*-128 to 127"),
    ({"w_zero_point": torch.ones(4)}, r"w_zero_point has dtype float32"),
    ({"bias": torch.ones(5)}, r"bias has shape \[5\]; accepted: \[4\]"),
    ({"other": torch.ones(3, 4)}, r"other has shape \[3, 4\]; accepted: .*\[2, 4\]"),
    ({"other_scale": 2.0}, r"other is None, but other_scale is 2"),
    ({"post_op": "gleu"}, r"post_op is 'gleu'; accepted: none, relu"),
    ({"post_op": "tanh", "alpha": 2.0}, r"alpha is 2, but 'tanh' takes no alpha"),
    ({"post_op": "clip", "alpha": 2.0}, r"beta is missing"),
    ({"out_dtype": torch.int32}, r"out_dtype has dtype int32"),
    ({"out_scale": 2.0}, r"out_scale is 2; accepted for a float32 output: 1"),
    ({"out_zero_point": 1}, r"out_zero_point is 1; accepted for a float32 output: 0"),
    ({"out_dtype": I8, "out_scale": -1.0}, r"out_scale is -1"),
]

INVALID_CALLS = [
    (lambda zeros: qx.prepack(zeros(4, 16)), r"weight has dtype float32; accepted: int8"),
    (lambda zeros: qx.prepack(zeros(16, dtype=I8)), r"weight has shape \[16\]; accepted: \[N, K\]"),
    (lambda zeros: qx.prepack(zeros(1, 65537, dtype=I8)), r"K = 65537; accepted: at most 65536"),
    (
        lambda zeros: qx.linear(zeros(1, 32769), qx.prepack(zeros(1, 32769, dtype=I8)), 1.0, w_zero_point=0),
        r"at most 32768",
    ),
    (lambda zeros: qx.quantize_rows(zeros(4, dtype=I8)), r"x has dtype int8"),
    (lambda zeros: qx.quantize(zeros(4), 1.0, 0, torch.int16), r"dtype int16; accepted: int8, uint8, int32"),
    (lambda zeros: qx.quantize(zeros(4), 1.0, 300, U8), r"zero_point is 300"),
    (
        lambda zeros: qx.quantize(zeros(4, 3), zeros(4), 0, I8, axis=1),
        r"scale has shape \[4\]; accepted: one value, or \[3\]",
    ),
    (lambda zeros: qx.quantize(zeros(4, 3), zeros(4), 0, I8), r"scale has shape \[4\]; accepted: one value"),
    (lambda zeros: qx.dequantize(zeros(4, dtype=I8), 1.0, 0, axis=2), r"axis is 2"),
    (lambda zeros: qx.reorder(zeros(4), zeros(5)), r"out has shape \[5\]; accepted: \[4\]"),
    (lambda zeros: qx.reorder(zeros(4), zeros(1).expand(4)), r"may share memory"),
    (lambda zeros: qx.reorder(zeros(4), zeros(4), src_zero_point=1), r"src_zero_point is set on a float32 side"),
    (
        lambda zeros: qx.batch_permutation(zeros(4), zeros(3, dtype=torch.int64)),
        r"indices has shape \[3\]; accepted: \[4\]",
    ),
    (lambda zeros: qx.batch_permutation(zeros(4), zeros(4)), r"indices has dtype float32"),
    (lambda zeros: qx.eltwise(zeros(4), "soft_relu", 0.0), r"must not be 0"),
    (lambda zeros: qx.eltwise(zeros(4), "relu_use_dst_for_bwd", -1.0), r"must not be negative"),
    (lambda zeros: qx.eltwise(zeros(4, dtype=I8), "relu"), r"x has dtype int8"),
    (lambda zeros: qx.stochastic_round(zeros(4), torch.float32, 0), r"dtype float32; accepted: bfloat16"),
    (lambda zeros: qx.mx_quantize(zeros(33), torch.float8_e5m2), r"a multiple of 32"),
]


@pytest.mark.parametrize(("overrides", "message"), INVALID_LINEAR_ARGUMENTS)
def test_linear(backend, overrides, message):
    valid_arguments = {
        "x": backend(torch.zeros(2, 16)),
        "packed": qx.prepack(backend(torch.zeros(4, 16, dtype=I8))),
        "w_scale": 1.0,
    }
    with pytest.raises(RuntimeError, match=message):
        qx.linear(**{**valid_arguments, **{name: backend(value) for name, value in overrides.items()}})


@pytest.mark.parametrize(("call", "message"), INVALID_CALLS)
def test_other_operators(backend, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(lambda *shape, dtype=None: backend(torch.zeros(shape, dtype=dtype)))


@pytest.mark.parametrize(("call", "message"), INVALID_CALLS)
def test_meta_tensors_get_the_same_message(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(lambda *shape, dtype=None: torch.zeros(shape, dtype=dtype, device="meta"))


@pytest.mark.parametrize(
    ("shape", "dtype", "binary", "unary", "message"),
    [
        ((2, 4), torch.float32, "mul", ("none", [], ""), "binary_post_op is 'mul'"),
        ((2, 4), torch.float32, "none", ("none", [], ""), "other is a tensor"),
        ((1, 4), torch.float32, "sum", ("none", [], ""), "accepted for 'sum'"),
        ((2, 4), torch.float16, "sum", ("none", [], ""), "other has dtype float16; accepted: float32"),
        ((2, 4), torch.float32, "sum", ("gelu", [], "erf"), "post_op_algorithm"),
        ((2, 4), torch.float32, "sum", ("hardtanh", [0, 1, 2], ""), "has 3 values"),
        ((2, 4), torch.float32, "sum", ("leaky_relu", [], ""), "alpha is missing"),
    ],
)
def test_rejected_sum_leaves_other_unchanged(device, shape, dtype, binary, unary, message):
    x, other = torch.ones(2, 16, dtype=I8).to(device), torch.full(shape, 7.0, dtype=dtype).to(device)
    layer = (qx.prepack(torch.ones(4, 16, dtype=I8).to(device)), torch.ones(4).to(device), None)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.qlinear_xpu.qlinear_pointwise.binary(
            x, 1, 0, *layer, other, None, 1, 0, torch.float32, 1, 0, binary, 1, *unary
        )
    assert (other.cpu() == 7).all()


def test_tensors_on_another_device_are_rejected():
    packed = qx.prepack(torch.ones(4, 16, dtype=I8))
    with pytest.raises(RuntimeError, match="bias is on device meta; accepted: cpu"):
        qx.linear(torch.ones(2, 16), packed, 1.0, torch.ones(4, device="meta"))
    with pytest.raises(RuntimeError, match="packed was packed for the CPU but is on device meta"):
        qx.linear(torch.ones(2, 16, device="meta"), packed.to("meta"), 1.0)


def import_with_instruction_set_cap(cap):
    program = "import torch, torch_qlinear_xpu; print(torch.ops.qlinear_xpu_info.cpu_kernel())"
    environment = os.environ | {"QLINEAR_XPU_ISA": cap}
    return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)


def test_instruction_set_cap_selects_the_kernel():
    result = import_with_instruction_set_cap("portable")
    assert (result.returncode, result.stdout) == (0, "portable\n"), result.stderr


def test_unknown_instruction_set_cap_fails_the_import():
    result = import_with_instruction_set_cap("avx3")
    assert result.returncode == 1 and "is 'avx3'; accepted: portable" in result.stderr.splitlines()[-1]
