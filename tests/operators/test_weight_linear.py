"""weight_linear, fused_weight_linear and expert_linear, for every weight format."""

import pytest
import torch
from conftest import Backend
from hypothesis import given, settings
from support import weight_oracle as oracle
from support.oracle import FLOATS, assert_linear, compute_relative_error, is_bitwise_equal
from support.tensors import copy_with_layout, layouts, seeded_draws
from support.weight_oracle import FLOAT_ACTIVATIONS, ROTATE, ops

import torch_qlinear_xpu as qx

each_encoding = pytest.mark.parametrize("encoding", oracle.ENCODINGS, ids=oracle.ENCODING_IDS)
few_examples = settings(max_examples=max(settings().max_examples // 6, 1))
DEPTHS = [1, 31, 64, 97, 200, 384, 1100]


def draw_layer_vectors(draw, shape):
    """bias, row_sums and input_factors"""
    vectors = torch.randn(shape[:-1]).to(draw(FLOATS)), torch.randn(shape[:-1]), torch.rand(shape[-1]) * 0.9 + 0.1
    return [draw([None, copy_with_layout(vector, draw(layouts))]) for vector in vectors]


def make_typical_weight(shape, encoding, **options):
    value_type, is_grouped, zero_point_type = encoding
    return oracle.make_weight(shape, value_type, 64 * is_grouped, zero_point_type, **options)


@each_encoding
@few_examples
@given(draw=seeded_draws())
def test_matches_float64(backend, encoding, draw):
    shape, flags = (draw([1, 16, 17, 70, 130]), draw(DEPTHS)), draw([0, 1, 2, 3])
    weight, vectors = oracle.draw_weight(draw, shape, encoding), draw_layer_vectors(draw, shape)
    x = torch.randn(*draw([(), (1,), (2,), (3,), (5,), (2, 9), (101,), (0,)]), shape[1]) + draw([0, 3])
    x, out_dtype = copy_with_layout(x.to(draw(FLOATS)), draw(layouts)), draw([None, *FLOATS])
    actual = ops.weight_linear(backend(x), *weight.pack(backend), flags, *map(backend, vectors), out_dtype)
    assert actual.dtype == (out_dtype or x.dtype)
    oracle.assert_within_rounding(actual, *oracle.compute_linear(x, weight.dequantized, flags, *vectors), flags)


@each_encoding
@few_examples
@given(draw=seeded_draws())
def test_integer_inputs_are_exact(backend, encoding, draw):
    """Every block of 32 activations holds 127, so that each scheme has a scale of 1."""
    weight = oracle.draw_weight(draw, (draw([5, 40]), draw(DEPTHS)), encoding)
    x = torch.randint(-127, 128, (draw([1, 2, 3, 7, 33]), weight.dequantized.shape[1])).float()
    x = draw([x, x.sign() * 127, torch.full_like(x, 127)])
    x[:, ::32] = 127
    actual = ops.weight_linear(backend(x), *weight.pack(backend), draw([0, FLOAT_ACTIVATIONS]))
    magnitudes = x.double().abs() @ (weight.dequantized.abs() + weight.scales.abs().max().double() * 16).T
    assert ((actual.cpu() - x.double() @ weight.dequantized.T).abs() <= 1e-6 * magnitudes).all()


@each_encoding
def test_float_activations_are_as_accurate_as_bfloat16(backend, encoding):
    weight, x = make_typical_weight((48, 256), encoding), torch.randn(20, 256)
    x[:, 7] *= 100
    weight_error = compute_relative_error(
        x.bfloat16().double() @ weight.dequantized.T, x.double() @ weight.dequantized.T
    )
    actual = ops.weight_linear(backend(x), *weight.pack(backend), FLOAT_ACTIVATIONS)
    assert compute_relative_error(actual, x.double() @ weight.dequantized.T) <= weight_error * 1.01


def test_groups_confine_an_outlier_channel(backend):
    weight, x = oracle.make_weight((48, 1024), "int4", 128, "none"), torch.randn(20, 1024)
    x[:, 7], weight.values[:, 3] = 1000, 0x88
    weight.dequantized[:, 6:8] = 0
    actual = ops.weight_linear(backend(x), *weight.pack(backend), 0)
    assert compute_relative_error(actual, x.double() @ weight.dequantized.T) < 0.25


@each_encoding
def test_mean_removal_cancels_an_input_offset(backend, encoding):
    weight, x = make_typical_weight((32, 128), encoding), torch.randn(20, 128)
    factors = torch.rand(128) * 0.9 + 0.1
    float_weight = oracle.get_equivalent_weight(weight.dequantized, ROTATE, None, factors)
    row_sums = float_weight.sum(1).float()
    vectors = map(backend, (-100 * row_sums, row_sums, factors))
    actual = ops.weight_linear(backend(x + 100), *weight.pack(backend), ROTATE, *vectors)
    assert compute_relative_error(actual, x.double() @ float_weight.T) < 0.02


EXTREMES = [(1e37, 1e-4), (5e37, 1e-39), (1e-39, 0.01), (1e-39, 1e34), (1e-3, 1e34), (10, 1e-41), (1e-25, 1e-10)]


@each_encoding
@pytest.mark.parametrize("flags", [0, ROTATE, ROTATE | FLOAT_ACTIVATIONS])
def test_extreme_magnitudes(backend, encoding, flags):
    for x_magnitude, scale in EXTREMES:
        weight = make_typical_weight((16, 192), encoding, magnitude=scale)
        x = ((torch.randn(5, 192).double() + 1) * x_magnitude).float()
        row_sums = oracle.get_equivalent_weight(weight.dequantized, flags).sum(1).float()
        expected, _ = oracle.compute_linear(x, weight.dequantized, flags, None, row_sums)
        actual = ops.weight_linear(backend(x), *weight.pack(backend), flags, None, backend(row_sums))
        assert compute_relative_error(actual, expected) < 0.02, (x_magnitude, scale)


@pytest.mark.parametrize("rotate", [False, True])
def test_extreme_magnitudes_with_prepack(backend, rotate):
    for x_magnitude, scale in EXTREMES:
        weight, x = (
            (torch.randn(16, 192).double() * 40 * scale).float(),
            (torch.randn(5, 192).double() * x_magnitude).float(),
        )
        values, scales = qx.quantize_weight(backend(weight), rotate=rotate)
        actual = qx.linear(backend(x), qx.prepack(values), scales, rotate=rotate)
        assert compute_relative_error(actual, x.double() @ weight.double().T) < 0.02, (x_magnitude, scale)


@each_encoding
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_stay_in_their_row(backend, encoding, value):
    x = torch.randn(6, 130)
    x[2, 77], x[4] = value, 0
    actual = ops.weight_linear(backend(x), *make_typical_weight((20, 130), encoding).pack(backend), ROTATE).cpu()
    assert actual[2].isnan().all()
    assert actual[[0, 1, 3, 5]].isfinite().all()
    assert not actual[4].any()


@each_encoding
@pytest.mark.parametrize("flags", [0, ROTATE, FLOAT_ACTIVATIONS])
def test_rows_do_not_depend_on_the_batch_or_the_threads(kernel, set_threads, encoding, flags):
    packed, *sizes = make_typical_weight((150, 1100), encoding).pack(Backend(kernel, "cpu"))
    x, vectors = torch.randn(103, 1100), (torch.randn(150), torch.randn(150), torch.rand(1100))
    x[-5], x[-9] = x[-5] * 1e30, x[-9] * 1e-39
    set_threads(1)
    expected = ops.weight_linear(x, packed, *sizes, flags, *vectors)
    set_threads(3)
    for row_count in (1, 2, 3, 4, 5, 17, 103):
        actual = ops.weight_linear(x[-row_count:], packed, *sizes, flags, *vectors)
        assert is_bitwise_equal(actual, expected[-row_count:])
    stacked = vectors[0][None], vectors[1][None], vectors[2]
    actual = ops.expert_linear(x, torch.zeros(103, 1, dtype=torch.int64), packed[None], *sizes, flags, *stacked)
    assert is_bitwise_equal(actual[:, 0], expected)


@pytest.mark.parametrize("zero_point_type", ["none", "integer"])
def test_static_input_with_addend_and_post_op(backend, zero_point_type):
    weight, q = oracle.make_weight((20, 96), "int8", 0, zero_point_type), torch.randint(-128, 128, (7, 96))
    scale, zero_point, bias, other = torch.tensor(0.25), torch.tensor(-3, dtype=torch.int8), *torch.randn(2, 20)
    x = (q + 3) * scale
    epilogue = backend(bias), None, None, None, backend(other), "relu", None, None
    actual = ops.weight_linear(backend(x), *weight.pack(backend), 0, *epilogue, backend(scale), backend(zero_point))
    assert_linear(
        actual, q, weight.values, weight.scales, bias, x_scale=scale, x_zero_point=zero_point,
        w_zero_point=weight.zero_points, other=other, post_op="relu", out_dtype=torch.float32,
    )  # fmt: skip


@given(draw=seeded_draws())
def test_fused_layers_match_separate_ones(backend, draw):
    depth, flags, gated, norm = draw(DEPTHS[1:]), draw([0, 1, 2, 3]), draw([False, True]), draw([None, "rms", "layer"])
    widths = [draw([16, 70])] * 2 if gated else [draw([1, 16, 70]) for _ in range(draw([1, 2, 3]))]
    encoding, shared_factors = draw([None, draw(oracle.ENCODINGS)]), backend(torch.rand(depth))
    layers = []
    for width in widths:
        bias, row_sums, factors = map(backend, draw_layer_vectors(draw, (width, depth)))
        packed, code, *_ = oracle.draw_weight(draw, (width, depth), encoding).pack(backend)
        layers.append((packed, code, width, bias, row_sums, draw([factors, shared_factors, shared_factors])))
    packed, codes, _, *vectors = map(list, zip(*layers, strict=True))
    x = backend(torch.randn(draw([1, 5, 40]), depth))
    epilogue = "tanh", None, None, gated, norm, None, None, 0.0, norm is not None
    actual = ops.fused_weight_linear(x, packed, codes, widths, depth, flags, *vectors, *epilogue)
    if norm:
        normalize = torch.nn.functional.rms_norm if norm == "rms" else torch.nn.functional.layer_norm
        torch.testing.assert_close(actual[-1].cpu(), normalize(x.cpu(), (depth,), eps=0))
        x = actual.pop()
    expected = [ops.weight_linear(x, *layer[:3], depth, flags, *layer[3:]).cpu() for layer in layers]
    expected[0] = expected[0].tanh()
    expected = [expected[0] * expected[1]] if gated else expected
    torch.testing.assert_close([output.cpu() for output in actual], expected, rtol=1e-4, atol=1e-4)


@each_encoding
@few_examples
@given(draw=seeded_draws())
def test_experts_match_float64(backend, encoding, draw):
    shape, flags = (draw([1, 3, 8]), draw([1, 17, 200]), draw(DEPTHS[:-1])), draw([0, 1, 2, 3])
    weight, (bias, row_sums, factors) = oracle.draw_weight(draw, shape, encoding), draw_layer_vectors(draw, shape)
    slots = draw([1, 2, 9, 70, 0]), draw([1, 2, 4])
    indices = torch.randint(-1, shape[0] + 1, slots, dtype=draw([torch.int32, torch.int64]))
    indices = copy_with_layout(indices, draw(layouts))
    x = copy_with_layout(torch.randn(*slots[: draw([1, 2])], shape[2]).to(draw(FLOATS)), draw(layouts))
    vectors = map(backend, (bias, row_sums, factors))
    actual = ops.expert_linear(backend(x), backend(indices), *weight.pack(backend), flags, *vectors).cpu()
    assert (actual.shape, actual.dtype) == ((*slots, shape[1]), x.dtype)
    assert not actual[(indices < 0) | (indices >= shape[0])].any()
    rows = (x if x.dim() == 3 else x[:, None]).expand(*slots, shape[2])
    for expert in range(shape[0]):
        own_vectors = [None if vector is None else vector[expert] for vector in (bias, row_sums)]
        expected = oracle.compute_linear(
            rows[indices == expert], weight.dequantized[expert], flags, *own_vectors, factors
        )
        oracle.assert_within_rounding(actual[indices == expert], *expected, flags)


@each_encoding
def test_empty_depth_gives_the_bias(backend, encoding):
    bias, arguments = torch.randn(20), make_typical_weight((20, 0), encoding).pack(backend)
    actual = ops.weight_linear(backend(torch.empty(5, 0)), *arguments, ROTATE, backend(bias), backend(torch.zeros(20)))
    assert torch.equal(actual.cpu(), bias.expand(5, 20))


def test_invalid_arguments_are_refused(backend):
    packed, *sizes = oracle.make_weight((20, 96), "int4", 32, "none").pack(backend)
    x, indices = backend(torch.randn(3, 96)), backend(torch.zeros(3, 2, dtype=torch.int64))
    for message, op, arguments, options in [
        (r"x has shape \[3, 95\]; accepted: \[..., 96\]", ops.weight_linear, (x[:, 1:], packed), {}),
        ("x has dtype int64", ops.weight_linear, (indices, packed), {}),
        (r"packed has shape \[1, ", ops.weight_linear, (x, packed[None]), {}),
        ("input_flags is 4", ops.weight_linear, (x, packed), {"input_flags": 4}),
        (r"row_sums has shape \[96\]; accepted: \[20\]", ops.weight_linear, (x, packed), {"row_sums": x[0]}),
        ("input_factors has dtype float16", ops.weight_linear, (x, packed), {"input_factors": x[0].half()}),
        ("input_scale is set.*per-channel int8", ops.weight_linear, (x, packed), {"input_scale": x[0, 0]}),
        ("out_dtype has dtype int8", ops.weight_linear, (x, packed), {"out_dtype": torch.int8}),
        (r"packed has shape.*\[E, ", ops.expert_linear, (x, indices, packed), {}),
        (r"expert_indices has shape \[2, 2\]", ops.expert_linear, (x, indices[1:], packed[None]), {}),
        (
            r"bias has shape \[20\]; accepted: \[1, 20\]",
            ops.expert_linear,
            (x, indices, packed[None]),
            {"bias": x[0, :20]},
        ),
    ]:
        with pytest.raises(RuntimeError, match=message):
            op(*arguments, *sizes, **{"input_flags": 0} | options)
