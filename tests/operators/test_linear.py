import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import oracle
from support.oracle import BYTES, FLOATS, FUNCTIONS, assert_linear, compute_relative_error, is_bitwise_equal
from support.tensors import copy_with_layout, layouts, make_integers, make_values, seeded_draws

import torch_qlinear_xpu as qx

BATCH_SHAPES = [(), (1,), (2,), (3,), (5,), (8,), (17,), (50,), (131,), (2, 3), (2, 1, 4, 5), (0,)]
IN_FEATURES = [1, 3, 16, 63, 64, 65, 200, 384, 0]
OUT_FEATURES = [1, 3, 16, 17, 48, 65, 130, 600, 0]


def run_linear(backend, x, w, *args, **kwargs):
    return qx.linear(
        backend(x),
        qx.prepack(backend(w)),
        *map(backend, args),
        **{name: backend(value) for name, value in kwargs.items()},
    )


def draw_scale(draw, shape):
    kind = draw(["each", "number", "one"])
    scale = (torch.rand(shape if kind == "each" else ()) * 0.01 + 0.002).to(draw([*FLOATS, torch.float64]))
    return scale.item() if kind == "number" else copy_with_layout(scale, draw(layouts))


def draw_zero_point(draw, shape, dtype):
    kind = draw(["none", "number", "one", "each"])
    if kind == "none":
        return None
    zero_point = make_integers(shape if kind == "each" else (), dtype).to(draw([dtype, torch.int32, torch.int64]))
    return zero_point.item() if kind == "number" else copy_with_layout(zero_point, draw(layouts))


def draw_epilogue(draw, shape):
    name, dtype = draw(["none"] * 8 + list(FUNCTIONS)), draw(FLOATS + BYTES)
    options = {"post_op": name, "out_dtype": dtype}
    if name.startswith("clip"):
        options.update(alpha=-1.5, beta=2.0)
    if dtype in BYTES:
        options.update(out_scale=0.07, out_zero_point=make_integers((), dtype).item())
    if draw(st.booleans()):
        sizes = [size if draw(st.booleans()) else 1 for size in shape][draw(st.integers(0, len(shape))) :]
        options["other"] = copy_with_layout(make_values(draw([shape, sizes]), draw(FLOATS + BYTES)), draw(layouts))
        if options["other"].dtype in BYTES:
            options.update(other_scale=0.02, other_zero_point=5)
    return options


@given(seeded_draws())
def test_8_bit_input_matches_int64_arithmetic(backend, draw):
    rows, k, n, dtype = draw(BATCH_SHAPES), draw(IN_FEATURES), draw(OUT_FEATURES), draw(BYTES)
    x = copy_with_layout(make_integers((*rows, k), dtype), draw(layouts))
    w = copy_with_layout(make_integers((n, k), torch.int8), draw(layouts))
    arguments = (
        x,
        w,
        draw_scale(draw, (n,)),
        draw([None, copy_with_layout(make_values((n,), draw(FLOATS)), draw(layouts))]),
    )
    options = {
        "x_scale": draw_scale(draw, rows),
        "x_zero_point": draw_zero_point(draw, rows, dtype),
        "w_zero_point": draw_zero_point(draw, (n,), torch.int8),
        **draw_epilogue(draw, (*rows, n)),
    }
    assert_linear(run_linear(backend, *arguments, **options), *arguments, **options)


@given(seeded_draws())
def test_float_input_is_quantized_as_by_quantize_rows(backend, draw):
    rows, k, n, rotate = draw(BATCH_SHAPES), draw(IN_FEATURES), draw(OUT_FEATURES), draw(st.booleans())
    x = copy_with_layout(make_values((*rows, k), draw(FLOATS)), draw(layouts))
    layer = (make_integers((n, k), torch.int8), draw_scale(draw, (n,)), torch.randn(n))
    options = draw_epilogue(draw, (*rows, n))
    quantized, scales, _ = qx.quantize_rows(backend(x), rotate=rotate)
    assert_linear(
        run_linear(backend, x, *layer, rotate=rotate, **options), quantized.cpu(), *layer, x_scale=scales, **options
    )


@pytest.mark.parametrize(("dtype", "zero_point"), [(torch.int8, -7), (torch.uint8, 130), (torch.uint8, 3)])
def test_float_input_with_a_static_scale(backend, dtype, zero_point):
    x, w = torch.randn(9, 100) * 4, make_integers((20, 100), torch.int8)
    options = {"x_scale": 1 / 16, "x_zero_point": zero_point, "out_dtype": torch.float32}
    quantized = oracle.round_to_dtype(x.double(), dtype, 1 / 16, zero_point)
    assert_linear(run_linear(backend, x, w, 0.5, x_dtype=dtype, **options), quantized, w, 0.5, **options)


@given(seeded_draws())
def test_quantize_rows_is_within_half_a_step(backend, draw):
    x = copy_with_layout(make_values((*draw(BATCH_SHAPES), draw(IN_FEATURES[:-1])), draw(FLOATS)), draw(layouts))
    rotate = draw(st.booleans())
    quantized, scales, zero_point = qx.quantize_rows(backend(x), rotate=rotate)
    exact = x.double() @ oracle.make_rotation_matrix(x.shape[-1]) if rotate else x.double()
    assert (quantized.dtype, zero_point) == (torch.int8, None)
    torch.testing.assert_close(scales.cpu().double(), exact.abs().amax(-1) / 127, rtol=1e-6, atol=0)
    assert ((quantized.cpu() - exact / scales.cpu()[..., None]).abs() <= 0.5001).all()


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("non_finite", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("post_op", ["none", "relu", "gelu_erf", "tanh", "hardswish"])
def test_non_finite_input_affects_only_its_row(backend, non_finite, rotate, post_op):
    x, w = torch.randn(3, 130), make_integers((20, 130), torch.int8)
    x[0], x[1, 70] = 0, non_finite
    y = run_linear(backend, x, w, 0.01, rotate=rotate, post_op=post_op).cpu()
    assert y[1].isnan().all() and y[2].isfinite().all() and (y[0].abs() < 1e-7).all()
    assert qx.quantize_rows(backend(x))[1].cpu()[0] == 1


def test_rows_of_extreme_magnitude_keep_their_precision(backend):
    x, w = (
        torch.randn(2, 64) * torch.tensor([[1e-30], [1e30]]),
        make_integers((8, 64), torch.int8),
    )
    for actual, expected in zip(run_linear(backend, x, w, 1.0), x.double() @ w.double().T, strict=True):
        assert compute_relative_error(actual, expected) < 0.02


def test_quantize_weight_scales_each_channel_maximum_to_127(backend):
    w = torch.randn(30, 70, dtype=torch.float64) * torch.logspace(-3, 3, 30)[:, None]
    quantized, scale = (t.cpu() for t in qx.quantize_weight(backend(w)))
    assert (quantized.abs().amax(1) == 127).all()
    assert ((quantized - w / scale[:, None]).abs() <= 0.5001).all()


@given(seeded_draws())
def test_unpack_inverts_prepack(backend, draw):
    w = copy_with_layout(make_integers((draw(OUT_FEATURES), draw(IN_FEATURES)), torch.int8), draw(layouts))
    assert torch.equal(qx.unpack(qx.prepack(backend(w))).cpu(), w)


def test_packing_overhead_is_at_most_5_percent():
    assert qx.prepack(torch.zeros(768, 768, dtype=torch.int8)).numel() <= 1.05 * 768 * 768


@pytest.mark.parametrize(("in_features", "w_zero_point"), [(65536, None), (32768, 127)])
@pytest.mark.parametrize("rows", [1, 5])
def test_extreme_values_at_max_in_features(backend, in_features, w_zero_point, rows):
    x, w = (
        torch.full((rows, in_features), 255, dtype=torch.uint8),
        torch.full((17, in_features), -128).char(),
    )
    options = {"x_scale": 1.0, "w_zero_point": w_zero_point, "out_dtype": torch.float32}
    assert_linear(run_linear(backend, x, w, 1.0, **options), x, w, 1.0, **options)


@pytest.mark.parametrize("post_op", ["none", "gelu_erf"])
def test_a_row_does_not_depend_on_the_batch_or_the_threads(kernel, set_threads, post_op):
    x, packed, scale = torch.randn(150, 200), qx.prepack(make_integers((333, 200), torch.int8)), torch.rand(333) / 100
    expected = qx.linear(x, packed, scale, scale, post_op=post_op, rotate=True)
    for thread_count, rows in [(1, slice(None)), (3, slice(7, 8)), (7, slice(20, 120)), (2, slice(3, 6))]:
        set_threads(thread_count)
        assert is_bitwise_equal(qx.linear(x[rows], packed, scale, scale, post_op=post_op, rotate=True), expected[rows])


@pytest.mark.parametrize("norm", [None, "layer", "rms"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows", [1, 70])
def test_fused_linear_matches_unfused_operators(backend, norm, gated, rows):
    x, norm_weight, norm_bias = torch.randn(rows, 200) + 1, torch.randn(200), torch.randn(200)
    weights = [make_integers((n, 200), torch.int8) for n in ([70, 70] if gated else [70, 3, 130])]
    scales, biases = [torch.rand(len(w)) / 500 for w in weights], [torch.randn(70), None, None][: len(weights)]
    norm_options = {
        "norm": norm,
        "norm_weight": backend(norm_weight),
        "norm_bias": backend(norm_bias),
        "epsilon": 0.1,
        "keep_norm": True,
    }
    results = torch.ops.qlinear_xpu.fused_linear(
        backend(x), [qx.prepack(backend(w)) for w in weights], [*map(backend, scales)],
        [*map(backend, biases)], True, "swish",
        gated=gated, **(norm_options if norm else {}),
    )  # fmt: skip
    if norm:
        centered = x.double() - (x.double().mean(1, keepdim=True) if norm == "layer" else 0)
        x = results.pop().cpu()
        assert (
            compute_relative_error(
                x, centered / (centered.square().mean(1, keepdim=True) + 0.1).sqrt() * norm_weight + norm_bias
            )
            < 1e-6
        )
    unfused = [
        run_linear(backend, x, *layer, rotate=True).cpu().double()
        for layer in zip(weights, scales, biases, strict=True)
    ]
    unfused[0] = oracle.apply_function("swish", unfused[0])
    for actual, expected in zip(results, [unfused[0] * unfused[1]] if gated else unfused, strict=True):
        assert compute_relative_error(actual, expected) < 1e-6


def test_narrow_float_outputs(backend):
    layer = (torch.randn(5, 64), make_integers((64, 64), torch.int8), 0.01)
    y = run_linear(backend, *layer)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        assert is_bitwise_equal(run_linear(backend, *layer, out_dtype=dtype, out_scale=0.5), (2 * y.cpu()).to(dtype))
        assert is_bitwise_equal(run_linear(backend, *layer, out_dtype=dtype, seed=3), qx.stochastic_round(y, dtype, 3))
        assert all(
            map(
                is_bitwise_equal,
                run_linear(backend, *layer, out_dtype=dtype, mx=True),
                qx.mx_quantize(y, dtype),
                strict=True,
            )
        )


def test_output_and_other_parameters_may_be_tensors(backend):
    x, w, other = (
        make_integers((5, 64), torch.int8),
        make_integers((9, 64), torch.int8),
        make_integers((5, 9), torch.uint8),
    )
    numbers = {"other_scale": 0.25, "other_zero_point": 7, "out_scale": 0.5, "out_zero_point": -3}
    tensors = {name: torch.tensor(value) for name, value in numbers.items()}
    options = {"x_scale": 0.01, "other": other, "out_dtype": torch.int8}
    assert_linear(run_linear(backend, x, w, 0.1, **options, **tensors), x, w, 0.1, **options, **numbers)
