"""float8_e4m3fn operands in the oneDNN-compatible operators."""

import pytest
import torch
from hypothesis import given
from support.oracle import apply_function, is_bitwise_equal
from support.tensors import seeded_draws

ours, upstream = torch.ops.qlinear_xpu, torch.ops.onednn
FP8 = torch.float8_e4m3fn


def make_fp8(*shape):
    """Multiples of 1/2 up to 8: with scales that are powers of two, float32 sums are exact in any order."""
    return (torch.randint(-16, 17, shape) / 2).to(FP8)


@given(draw=seeded_draws())
def test_matches_float64(backend, draw):
    depth, channels, dtype = draw([4, 8, 100]), draw([1, 16, 70]), draw([None, None, torch.float32, torch.bfloat16])
    x, w, bias = make_fp8(*draw([(1,), (2, 9)]), depth), make_fp8(channels, depth), torch.randint(99, (channels,)) / 16
    w_scale, out_scale = 2.0 ** torch.randint(-6, 0, (draw([1, channels]),)), 1.0 if dtype else draw([2**-4, 2.0])
    binary, unary = draw(["none", "add", "sum"]), draw(["none", "relu"])
    other = None if binary == "none" else make_fp8(*x.shape[:-1], channels).to(dtype or FP8)
    expected = x.double() / 4 @ (w.double() * w_scale[:, None]).T + bias + (0 if other is None else other.double() / 2)
    expected = apply_function(unary, expected) / out_scale
    expected = expected.to(dtype) if dtype else expected.clamp(-448, 448).half().to(FP8)

    weight = draw([ours.qlinear_prepack(backend(w), list(x.shape)), backend(w.T)])
    layer = backend(x), 0.25, 0, weight, backend(w_scale), backend(torch.zeros(len(w_scale), dtype=torch.int32))
    output = backend(bias), out_scale, 0, dtype
    if other is None:
        actual = ours.qlinear_pointwise(*layer, *output, unary, [], "")
    else:
        actual = ours.qlinear_pointwise.binary(*layer, backend(other), *output, 0.5, 0, binary, 1.0, unary, [], "")
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.cpu().float(), expected.float())


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_agrees_with_upstream(backend, dtype):
    """Upstream rounds to float16 before e4m3, which changes some of these results."""
    x, w, w_scale, bias = make_fp8(50, 40), make_fp8(64, 40), torch.full((64,), 0.125), torch.randint(999, (64,)) / 512

    def run(namespace, move):
        layer = namespace.qlinear_prepack(move(w), [50, 40]), move(w_scale), move(torch.zeros(64, dtype=torch.int32))
        parameters = move(torch.tensor([0.5])), move(torch.tensor([0]))
        return namespace.qlinear_pointwise.tensor(
            move(x), *parameters, *layer, move(bias), 1.0, 0, dtype, "none", [], ""
        )

    assert torch.equal(run(ours, backend).cpu().float(), run(upstream, torch.clone).float())


def test_every_code_survives_packing_and_the_product(backend):
    w = torch.arange(256, dtype=torch.uint8).view(FP8)[:, None]
    packed = ours.qlinear_prepack(backend(w), None)
    assert is_bitwise_equal(ours.unpack(packed), w)
    assert is_bitwise_equal(ours._unpack_rows(packed, 32, 5), w[32:37])
    x, scale = backend(torch.ones(1, 1).to(FP8)), backend(torch.ones(1))
    actual = ours.qlinear_pointwise(x, 1.0, 0, packed, scale, None, None, 1.0, 0, torch.float32, "none", [], "")
    torch.testing.assert_close(actual.cpu(), w.float().T, rtol=0, atol=0, equal_nan=True)


def test_mixed_operands_and_zero_points_are_refused(backend):
    x, scale = backend(make_fp8(2, 8)), backend(torch.ones(1))
    fp8_weight, int8_weight = (ours.qlinear_prepack(w, None) for w in (x, x.view(torch.int8)))
    for message, qx, zero_point, weight in [
        ("qw has dtype int8; accepted: float8_e4m3fn", x, 0, int8_weight),
        ("qw has dtype float8_e4m3fn; accepted: int8", x.view(torch.uint8), 0, fp8_weight),
        ("x_zero_point holds 3", x, 3, fp8_weight),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ours.qlinear_pointwise(qx, 1.0, zero_point, weight, scale, None, None, 1.0, 0, None, "none", [], "")
