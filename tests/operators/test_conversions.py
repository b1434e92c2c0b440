import pytest
import torch
import torch.ao.quantization.fx._decomposed
from hypothesis import given
from hypothesis import strategies as st
from support.oracle import BYTES, FLOATS, is_bitwise_equal, round_to_dtype
from support.tensors import copy_with_layout, layouts, make_integers, make_values, seeded_draws, shapes

import torch_qlinear_xpu as qx

decomposed = torch.ops.quantized_decomposed
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def draw_parameters(draw, shape, dtype):
    """(scale, zero point, axis), and the first two in float64, shaped to broadcast."""
    axis = draw([None, *range(-len(shape), len(shape))])
    count = 1 if axis is None else shape[axis]
    scale, zero_point = torch.rand(count) * 0.1 + 0.01, make_integers((count,), dtype if dtype in BYTES else torch.int8)
    broadcast_shape = [] if axis is None else [count] + [1] * (len(shape) - 1 - axis % len(shape))
    broadcastable = scale.double().view(broadcast_shape), zero_point.double().view(broadcast_shape)
    if axis is None and draw(st.booleans()):
        return scale.item(), zero_point.item(), axis, *broadcastable
    return (
        copy_with_layout(scale, draw(["contiguous", "strided"])),
        zero_point.to(draw([zero_point.dtype, torch.int64])),
        axis,
        *broadcastable,
    )


def assert_rounded(actual, exact, tolerance, zero_point=0):
    low, high = (round_to_dtype(exact + sign * tolerance, actual.dtype, 1, zero_point) for sign in (-1, 1))
    assert actual.shape == exact.shape and ((low <= actual.cpu().double()) & (actual.cpu().double() <= high)).all()


@given(seeded_draws())
def test_quantize(backend, draw):
    x, dtype = copy_with_layout(make_values(draw(shapes), draw(FLOATS)), draw(layouts)), draw([*BYTES, torch.int32])
    scale, zero_point, axis, scale_float64, zero_point_float64 = draw_parameters(draw, x.shape, dtype)
    q = qx.quantize(backend(x), backend(scale), backend(zero_point), dtype, axis=axis)
    exact = x.double() / scale_float64
    assert q.dtype == dtype
    assert_rounded(q, exact, 3e-7 * exact.abs(), zero_point_float64)


@given(seeded_draws())
def test_dequantize(backend, draw):
    q, dtype = copy_with_layout(make_values(draw(shapes), draw([*BYTES, torch.int32])), draw(layouts)), draw(FLOATS)
    scale, zero_point, axis, scale_float64, zero_point_float64 = draw_parameters(draw, q.shape, q.dtype)
    x = qx.dequantize(backend(q), backend(scale), backend(zero_point), dtype, axis=axis)
    exact = (q.double() - zero_point_float64) * scale_float64
    assert x.dtype == dtype
    assert_rounded(x, exact, 3e-7 * exact.abs())


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("float_dtype", FLOATS)
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float64])
def test_bit_equal_to_quantized_decomposed(kernel, dtype, float_dtype, scale_dtype):
    x, limits = (torch.randint(-300, 300, (50, 700)) * 0.05).to(float_dtype), torch.iinfo(dtype)
    bounds = (limits.min, limits.max, dtype)
    q = qx.quantize(x, 0.1, 5, dtype)
    assert is_bitwise_equal(q, decomposed.quantize_per_tensor(x, 0.1, 5, *bounds))
    assert is_bitwise_equal(qx.dequantize(q, 0.1, 5), decomposed.dequantize_per_tensor(q, 0.1, 5, *bounds))
    for axis, count in enumerate(x.shape):
        parameters = (torch.randint(1, 4, (count,)).to(scale_dtype) / 10, torch.randint(0, 100, (count,)))
        q = qx.quantize(x, *parameters, dtype, axis=axis)
        assert is_bitwise_equal(q, decomposed.quantize_per_channel(x, *parameters, axis, *bounds))
        expected = decomposed.dequantize_per_channel(q, *parameters, axis, *bounds)
        assert is_bitwise_equal(qx.dequantize(q, *parameters, axis=axis), expected)


@pytest.mark.parametrize("dtype", [*BYTES, torch.int32])
def test_quantize_saturates_and_maps_nan_to_the_minimum(backend, dtype):
    x, limits = torch.tensor([torch.nan, -torch.inf, -1e30, 1e30, torch.inf, 0, 2.5] * 9), torch.iinfo(dtype)
    assert qx.quantize(backend(x), 1.0, 3, dtype).cpu().tolist() == ([limits.min] * 3 + [limits.max] * 2 + [3, 5]) * 9


@given(seeded_draws())
def test_reorder(backend, draw):
    shape, types = draw(shapes), FLOATS + BYTES + [torch.int32]
    src = copy_with_layout(make_values(shape, draw(types)), draw(layouts))
    initial = copy_with_layout(make_values(shape, draw(types)), draw(["contiguous", "transposed", "strided", "offset"]))
    src_scale, _, axis, scale_float64, _ = draw_parameters(draw, shape, torch.int8)
    zero_points = [draw([0, 5]) if t.dtype in BYTES else 0 for t in (src, initial)]
    sum_scale, dst_scale = draw([0.0, 0.5]), draw([1.0, 0.3])
    terms = scale_float64 * (src.double() - zero_points[0]), sum_scale * initial.double()
    out = backend(initial)
    version = out._version
    result = qx.reorder(
        backend(src), out, src_scale=backend(src_scale), src_zero_point=zero_points[0], dst_scale=dst_scale,
        dst_zero_point=zero_points[1], sum_scale=sum_scale, axis=axis,
    )  # fmt: skip
    assert result is out and out._version > version
    assert_rounded(
        out, sum(terms) / dst_scale + zero_points[1], 1e-6 * (sum(map(abs, terms)) / dst_scale + zero_points[1])
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.int32])
@pytest.mark.parametrize("order", [(2, 1, 0), (0, 2, 1), (1, 0, 2)])
def test_transposing_reorder_is_bitwise_exact(backend, dtype, order):
    src = make_values((5, 150, 131), dtype).permute(order)
    assert is_bitwise_equal(qx.reorder(backend(src), backend(torch.empty(src.shape, dtype=dtype))), src)


def test_reorder_with_aliased_source_and_output(backend):
    initial = torch.randn(200, 200)
    x = backend(initial.clone())
    assert torch.equal(qx.reorder(x.T, x).cpu(), initial.T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, *FP8])
def test_narrow_floats_convert_as_in_pytorch(backend, dtype):
    patterns = torch.arange(2**16, dtype=torch.int32) << 16
    x = torch.cat([patterns | low for low in (0, 0x1000, 0x1001, 0x8000, 0xFFFF)]).view(torch.float32)
    x = x[x.abs() < 464] if dtype == torch.float8_e4m3fn else x
    narrow = qx.reorder(backend(x), backend(torch.empty(x.shape, dtype=dtype)))
    widened = qx.reorder(narrow, backend(torch.empty_like(x)))
    for actual in (narrow.cpu().float(), widened.cpu()):
        torch.testing.assert_close(actual, x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@given(seeded_draws())
def test_batch_permutation(backend, draw):
    row_count, dtype = (
        draw([0, 1, 5, 300]),
        draw([torch.int8, torch.float16, torch.float32, torch.float64, torch.bool, torch.complex128]),
    )
    x = copy_with_layout(
        (torch.randn(row_count, *draw([(), (1,), (3,), (2, 33), (0,)])) * 9).round().to(dtype), draw(layouts)
    )
    indices = copy_with_layout(
        torch.randint(max(row_count, 1), (row_count,), dtype=draw([torch.int32, torch.int64])), draw(layouts)
    )
    assert torch.equal(qx.batch_permutation(backend(x), backend(indices)).cpu(), x[indices])


@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_an_index_out_of_range(backend, index):
    x, indices = backend(torch.ones(3, 2)), backend(torch.tensor([0, index, 1]))
    if backend.name in ("xpu", "reference"):
        assert qx.batch_permutation(x, indices).cpu().tolist() == [[1, 1], [0, 0], [1, 1]]
    else:
        with pytest.raises(RuntimeError, match=rf"indices\[1\] is {index}; accepted: 0 to 2"):
            qx.batch_permutation(x, indices)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor, .* are deprecated")  # the tensors under test
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_quantized_tensors_keep_their_parameters(axis):
    x, indices = torch.randn(4, 4), torch.tensor([2, 0, 3, 3])
    if axis is None:
        q = torch.quantize_per_tensor(x, 0.1, 7, torch.quint8)
    else:
        q = torch.quantize_per_channel(x, torch.rand(4) + 0.01, torch.arange(4), axis, torch.qint8)
    y = qx.batch_permutation(q, indices)
    assert (y.dtype, y.qscheme()) == (q.dtype, q.qscheme()) and torch.equal(y.dequantize(), q.dequantize()[indices])
