"""The four forms of torch.ops.onednn.qlinear_pointwise."""

import pytest
import torch
from support.oracle import assert_linear
from support.tensors import make_integers

ours, upstream = torch.ops.qlinear_xpu, torch.ops.onednn

# upstream's (name, arguments, algorithm), and the same in the oracle's terms
UNARY = [
    (("none", [], ""), {}),
    (("relu", [None], ""), {"post_op": "relu"}),
    (("leaky_relu", [0.1], ""), {"post_op": "relu", "alpha": 0.1}),
    (("tanh", [], ""), {"post_op": "tanh"}),
    (("gelu", [], "none"), {"post_op": "gelu_erf"}),
    (("gelu", [None, None], "tanh"), {"post_op": "gelu_tanh"}),
    (("hardtanh", [-1.0, 2.0], ""), {"post_op": "clip", "alpha": -1.0, "beta": 2.0}),
    (("hardswish", [], ""), {"post_op": "hardswish"}),
    (("swish", [], ""), {"post_op": "swish"}),
]


@pytest.fixture
def layer():
    """With weights of 7 bits, on which upstream does not saturate on any CPU."""
    return (
        make_integers((2, 3, 40), torch.uint8),
        make_integers((20, 40), torch.int8, 63),
        torch.rand(20) / 100,
        torch.randn(20),
    )


def make_leading_arguments(backend, layer, tensors=False, namespace=ours):
    x, w, w_scale, _ = map(backend, layer)
    x_parameters = (backend(torch.tensor(0.02)), backend(torch.tensor(100))) if tensors else (0.02, 100)
    return x, *x_parameters, namespace.qlinear_prepack(w, [6, 40]), w_scale, backend(torch.zeros(20, dtype=torch.int64))


@pytest.mark.parametrize(("unary", "oracle_options"), UNARY)
@pytest.mark.parametrize("tensors", [False, True])
def test_unary_forms(backend, layer, unary, oracle_options, tensors):
    op = ours.qlinear_pointwise.tensor if tensors else ours.qlinear_pointwise.default
    y = op(*make_leading_arguments(backend, layer, tensors), backend(layer[3]), 0.05, 30, None, *unary)
    output = {"out_dtype": torch.uint8, "out_scale": 0.05, "out_zero_point": 30}
    assert_linear(y, *layer, x_scale=0.02, x_zero_point=100, **output, **oracle_options)


@pytest.mark.parametrize("binary", ["add", "sum"])
@pytest.mark.parametrize("tensors", [False, True])
def test_binary_forms(backend, layer, binary, tensors):
    op = ours.qlinear_pointwise.binary_tensor if tensors else ours.qlinear_pointwise.binary
    initial = make_integers((2, 3, 20), torch.int8)
    other = backend(initial.clone())
    version = other._version
    y = op(
        *make_leading_arguments(backend, layer, tensors),
        other,
        backend(layer[3]),
        0.1,
        -5,
        torch.int8,
        0.03,
        4,
        binary,
        -2.0,
        "relu",
        [],
        "",
    )
    options = {"other": initial, "other_scale": -0.06, "other_zero_point": 4, "out_scale": 0.1, "out_zero_point": -5}
    assert_linear(y, *layer, x_scale=0.02, x_zero_point=100, post_op="relu", out_dtype=torch.int8, **options)
    assert torch.equal(other.cpu(), y.cpu() if binary == "sum" else initial)
    assert (y is other) == (binary == "sum")
    assert (other._version > version) == (binary == "sum")


def test_sum_with_other_aliasing_the_input(backend):
    initial, w = make_integers((40, 40), torch.int8), make_integers((40, 40), torch.int8)
    x, packed, scale = backend(initial.clone()), ours.qlinear_prepack(backend(w), None), torch.tensor(0.001)
    ours.qlinear_pointwise.binary(
        x, 1, 0, packed, backend(scale), None, x, None, 1, 0, None, 1, 0, "sum", 1, "none", [], ""
    )
    assert_linear(x, initial, w, scale, x_scale=1.0, other=initial, out_dtype=torch.int8)


@pytest.mark.parametrize("contiguous", [False, True])
def test_unpacked_weight_is_accepted(backend, contiguous):
    x, w, scale = make_integers((3, 4100), torch.uint8), make_integers((600, 4100), torch.int8), torch.rand(600)
    unpacked = w.T.contiguous() if contiguous else w.T
    y = ours.qlinear_pointwise(
        backend(x), 1, 9, backend(unpacked), backend(scale), None, backend(scale), 1, 0, torch.float32, "none", [], ""
    )
    assert_linear(y, x, w, scale, scale, x_scale=1.0, x_zero_point=9, out_dtype=torch.float32)


@pytest.mark.parametrize("overload", ["default", "tensor", "binary", "binary_tensor"])
def test_argument_names_match_upstream(overload):
    actual, expected = (
        getattr(namespace.qlinear_pointwise, overload)._schema.arguments for namespace in (ours, upstream)
    )
    assert [argument.name for argument in actual] == [argument.name for argument in expected]


@pytest.mark.parametrize("unary", [("relu", [], ""), *(unary for unary, _ in UNARY[2:5] + UNARY[6:])])
def test_agrees_with_upstream(layer, unary):
    def run(namespace):
        return namespace.qlinear_pointwise(
            *make_leading_arguments(lambda t: t, layer, False, namespace), layer[3], 1.0, 0, torch.float32, *unary
        )

    torch.testing.assert_close(run(ours), run(upstream))
