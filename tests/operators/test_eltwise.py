import pytest
import torch
from support import oracle
from support.oracle import FUNCTIONS, is_bitwise_equal
from support.tensors import copy_with_layout

import torch_qlinear_xpu as qx

PARAMETERS = {
    "relu": [(0.2, None)],
    "elu": [(0.5, None)],
    "swish": [(1.75, None)],
    "soft_relu": [(-2.0, None)],
    "linear": [(-2.0, 0.25)],
    "hardsigmoid": [(0.25, 0.25)],
    "pow": [(2.0, beta) for beta in (0.0, 2.0, 3.0, -1.0, 0.5, -0.5, 1.75, 5.0, -2.25)],
}
CASES = [(name, *((-1.5, 2.0) if "clip" in name else (None, None))) for name in FUNCTIONS]
CASES += [(name, *pair) for name, pairs in PARAMETERS.items() for pair in pairs]
FROM_OUTPUT = ["relu", "tanh", "elu", "sqrt", "logistic", "exp", "clip_v2"]


@pytest.mark.parametrize(("name", "alpha", "beta"), CASES)
def test_accurate_over_the_whole_range(backend, name, alpha, beta):
    magnitudes = torch.cat([torch.logspace(-37, 38, 3000), torch.linspace(0, 20, 9000), torch.linspace(80, 110, 300)])
    x = torch.cat([magnitudes, -magnitudes[magnitudes > 0]])
    actual, exact = (
        qx.eltwise(backend(x), name, alpha, beta).cpu(),
        oracle.apply_function(name, x.double(), alpha, beta),
    )
    is_finite = exact.float().isfinite()
    assert ((actual - exact).abs() <= oracle.get_error_bound(exact))[is_finite].all()
    torch.testing.assert_close(actual[~is_finite], exact.float()[~is_finite], equal_nan=True)


@pytest.mark.parametrize(("name", "alpha", "beta"), CASES[: len(FUNCTIONS)])
def test_nan_propagates_and_infinity_gives_the_limit(backend, name, alpha, beta):
    actual = qx.eltwise(backend(torch.tensor([torch.nan, torch.inf, -torch.inf])), name, alpha, beta).cpu()
    limits = oracle.apply_function(
        name, torch.tensor([torch.nan, 1e100, -1e100], dtype=torch.float64), alpha, beta
    ).float()
    if name == "log":
        limits[1] = torch.inf
    torch.testing.assert_close(actual, limits, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "alpha", "beta"),
    CASES + [(f"{case[0]}_use_dst_for_bwd", *case[1:]) for case in CASES if case[0] in FROM_OUTPUT],
)
def test_gradient(backend, name, alpha, beta):
    x, grad_output = torch.randn(500) * 3, torch.randn(500)
    x = x.abs() + 0.1 if name.startswith(("log_", "sqrt", "pow")) else x
    x_float64, leaf = x.double().requires_grad_(), backend(x).requires_grad_()
    (0.7 * oracle.apply_function(name.removesuffix("_use_dst_for_bwd"), x_float64, alpha, beta)).backward(
        grad_output.double()
    )
    qx.eltwise(leaf, name, alpha, beta, scale=0.7).backward(backend(grad_output))
    torch.testing.assert_close(leaf.grad.cpu(), x_float64.grad.float(), rtol=2e-6, atol=3e-6)


@pytest.mark.parametrize(
    ("name", "expected"), [("clip", [0, 1, 1]), ("clip_v2", [0, 1, 0]), ("clip_v2_use_dst_for_bwd", [0, 1, 0])]
)
def test_clip_gradients_at_the_bounds(backend, name, expected):
    x = backend(torch.tensor([-0.3, 0.0, 0.7])).requires_grad_()
    qx.eltwise(x, name, -0.3, 0.7, scale=3.0).backward(backend(torch.ones(3)))
    assert (x.grad.cpu() / 3).tolist() == expected


def test_use_dst_variant_saves_only_its_output():
    x = torch.randn(4, requires_grad=True) * 1
    y = qx.eltwise(x, "tanh_use_dst_for_bwd")
    assert [saved.data_ptr() for saved in y.grad_fn.saved_tensors] == [y.data_ptr()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "strided", "expanded"])
def test_narrow_floats_are_computed_in_float32(backend, dtype, layout):
    x = copy_with_layout(torch.randn(30, 70).to(dtype), layout)
    assert is_bitwise_equal(
        qx.eltwise(backend(x), "tanh", scale=2.0), qx.eltwise(backend(x.float()), "tanh", scale=2.0).cpu().to(dtype)
    )


@pytest.mark.parametrize("dtype", oracle.BYTES)
def test_quantized_input_and_output(backend, dtype):
    x = torch.arange(256).to(dtype).repeat(40)
    y = qx.eltwise(
        backend(x), "gelu_erf", x_scale=0.05, x_zero_point=100, out_scale=backend(torch.tensor(0.037)), out_zero_point=9
    )
    exact = oracle.apply_function("gelu_erf", (x.double() - 100) * 0.05)
    assert y.dtype == dtype and torch.equal(y.cpu().double(), oracle.round_to_dtype(exact, dtype, 0.037, 9))
