"""Inputs that have broken other int8 kernels, with expected values computed by hand."""

import pytest
import torch

import torch_qlinear_xpu as qx


def make_constant(shape, value, dtype=torch.int8):
    return torch.full(shape, value, dtype=dtype)


def run_linear(backend, x, w, w_scale=1.0, bias=None, **options):
    options = {name: backend(value) for name, value in {"x_scale": 1.0, "out_dtype": torch.float32, **options}.items()}
    return qx.linear(backend(x), qx.prepack(backend(w)), backend(w_scale), backend(bias), **options).cpu()


@pytest.mark.parametrize("row_count", [1, 2, 4])
@pytest.mark.parametrize(
    ("value", "dtype", "in_features", "zero_point", "per_unit_weight"),
    [(255, torch.uint8, 64, 0, 16320), (127, torch.int8, 64, 0, 8128), (255, torch.uint8, 256, 3, 64512)],
)
def test_pair_sums_do_not_saturate(backend, row_count, value, dtype, in_features, zero_point, per_unit_weight):
    y = run_linear(
        backend,
        make_constant((row_count, in_features), value, dtype),
        make_constant((48, in_features), 127),
        x_zero_point=zero_point,
    )
    assert (y == per_unit_weight * 127).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_strided_scales(backend, dtype):
    scales = torch.tensor([0.5, 9, 0.25, 9, 2, 9, 1, 9], dtype=dtype)[::2]
    assert (
        run_linear(backend, make_constant((2, 32), 1), make_constant((4, 32), 1), scales).tolist()
        == [[16, 8, 64, 32]] * 2
    )


@pytest.mark.parametrize("out_features", [3, 17, 65, 257])
def test_zero_point_applies_to_the_last_channel(backend, out_features):
    levels = torch.arange(out_features) % 5 + 1
    y = run_linear(
        backend, make_constant((32, 64), 5, torch.uint8), levels[:, None].repeat(1, 64).char(), x_zero_point=3
    )
    assert (y == 128 * levels).all()


@pytest.mark.parametrize("shape", [(2, 1, 5), (5,), (2, 3, 1), (4, 2, 3, 5)])
def test_other_broadcasts(backend, shape):
    other = 100 * torch.randn(shape).round()
    assert torch.equal(
        run_linear(backend, make_constant((2, 3, 16), 1), make_constant((5, 16), 1), other=other),
        make_constant((2, 3, 5), 16) + other,
    )


@pytest.mark.parametrize("x_zero_point", [None, 3])
@pytest.mark.parametrize("row_count", [1, 5])
def test_each_channel_has_its_own_weight_zero_point(backend, row_count, x_zero_point):
    zero_points = torch.arange(17, dtype=torch.int8)
    y = run_linear(
        backend,
        make_constant((row_count, 64), 5, torch.uint8),
        make_constant((17, 64), 20),
        x_zero_point=x_zero_point,
        w_zero_point=zero_points,
    )
    assert (y == 64 * (5 - (x_zero_point or 0)) * (20 - zero_points.long())).all()


def test_sum_in_three_dimensions(backend):
    total, packed = backend(torch.arange(48.0).view(2, 3, 8)), qx.prepack(backend(make_constant((8, 16), 1)))
    y = torch.ops.qlinear_xpu.qlinear_pointwise.binary(
        backend(make_constant((2, 3, 16), 1)), 1.0, 0, packed, backend(torch.ones(8)), None, total, None,
        1.0, 0, torch.float32, 1.0, 0, "sum", 1.0, "none", [], "",
    )  # fmt: skip
    assert y.cpu().tolist() == total.cpu().tolist() == torch.arange(16, 64).view(2, 3, 8).tolist()


def test_empty_shapes(backend, set_threads):
    set_threads(4)
    assert run_linear(backend, make_constant((0, 16), 1), make_constant((8, 16), 1)).shape == (0, 8)
    assert run_linear(backend, make_constant((2, 0, 16), 1), make_constant((8, 16), 1)).shape == (2, 0, 8)
    assert run_linear(backend, make_constant((3, 16), 1), make_constant((0, 16), 1)).shape == (3, 0)
    assert (
        run_linear(backend, make_constant((3, 0), 1), make_constant((8, 0), 1), bias=torch.full((8,), 1.5)).tolist()
        == [[1.5] * 8] * 3
    )


def test_accumulator_may_exceed_the_float16_range(backend):
    y = run_linear(
        backend,
        make_constant((2, 64), 127),
        make_constant((4, 64), 127),
        1 / 128,
        x_scale=1 / 128,
        out_dtype=torch.float16,
    )
    assert (y == 63).all()


@pytest.mark.parametrize(("dtype", "expected"), [(torch.int8, [127, -128]), (torch.uint8, [255, 0])])
def test_output_saturates(backend, dtype, expected):
    assert run_linear(
        backend, make_constant((1, 4), 50), torch.tensor([[3] * 4, [-3] * 4]).char(), out_dtype=dtype
    ).tolist() == [expected]


def test_bias_is_added_after_scaling(backend):
    assert (
        run_linear(
            backend, make_constant((1, 8), 4), make_constant((1, 8), 2), 0.25, torch.tensor([10.0]), x_scale=0.5
        ).item()
        == 18
    )


def test_rows_do_not_share_a_scale(backend):
    x, w = torch.tensor([[0.01] * 16, [1000.0] * 16]), make_constant((4, 16), 1)
    single_row, batched = run_linear(backend, x[:1], w, x_scale=None), run_linear(backend, x, w, x_scale=None)
    assert torch.equal(single_row[0], batched[0]) and single_row[0, 0].item() == pytest.approx(0.16)
