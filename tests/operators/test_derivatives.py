"""Each linear operator's derivative against that of the float64 layer with the dequantized weight."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.graphs import FunctionModule
from support.oracle import compute_relative_error, is_bitwise_equal, make_rotation_matrix
from support.tensors import make_integers
from support.weight_oracle import ROTATE, get_equivalent_weight, make_weight
from torch import func
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torch_qlinear_xpu as qx

ops = torch.ops.qlinear_xpu
F32 = torch.float32
K, N = 70, 20


def substitute_value(value, surrogate):
    """Has the value of `value` and the derivative of `surrogate`."""
    return surrogate + (value.double() - surrogate).detach()


class PrepackedWeight:
    def __init__(self, device, rotate=True, zero_point=None):
        values, scale = make_integers((N, K), torch.int8), torch.rand(N) / 900 + 1e-3
        self.float_weight = (values.double() - (zero_point or 0)) * scale[:, None]
        if rotate:
            self.float_weight = self.float_weight @ make_rotation_matrix(K).T
        self.values, self.packed, self.scale = values.to(device), qx.prepack(values.to(device)), scale.to(device)
        self.options = {"rotate": rotate, "w_zero_point": zero_point}

    def run(self, x, bias=None, **options):
        return qx.linear(x, self.packed, self.scale, bias, **self.options, **options)

    def run_float(self, x, bias=0.0):
        """The float layer, shifted to the quantized value, at which a post-op's derivative is taken."""
        value = self.run(x.detach().float().to(self.packed.device)).cpu()
        return substitute_value(value, x @ self.float_weight.T) + bias


class PackedWeight(PrepackedWeight):
    """With input factors, mean removal and rotation."""

    def __init__(self, device, encoding=("int4", 32, "integer"), shape=(N, K)):
        weight, row_sums, factors = make_weight(shape, *encoding), torch.randn(shape[:-1]), torch.rand(K) + 0.5
        self.float_weight = get_equivalent_weight(weight.dequantized, ROTATE, row_sums, factors)
        # The rank of a prepacked weight identifies the back end that is active.
        backend = {3: "cpu", 4: "xpu", 5: "reference"}[PrepackedWeight(device).packed.dim()]
        self.format = torch.ops.qlinear_xpu_info.weight_format(backend, *encoding, F32)
        tensors = [
            None if each is None else each.to(device) for each in (weight.values, weight.scales, weight.zero_points)
        ]
        self.packed = ops.pack_weight(*tensors, self.format, K)
        self.row_sums, self.factors = row_sums.to(device), factors.to(device)

    def run(self, x, bias=None, **options):
        return ops.weight_linear(
            x, self.packed, self.format, N, K, ROTATE, bias, self.row_sums, self.factors, **options
        )


def make_expert_case(device, x_shape):
    weight, indices = PackedWeight(device, ("fp8_e4m3", 0, "none"), (3, N, K)), torch.tensor([[2, 0], [3, 2], [-1, 0]])
    is_selected = (indices[..., None] == torch.arange(3)).double()

    def run(x, bias):
        operands = (weight.packed, weight.format, N, K, ROTATE, bias, weight.row_sums, weight.factors)
        return ops.expert_linear(x, indices.to(device), *operands)

    def run_float(x, bias):
        y = torch.einsum("tse,enk,tsk->tsn", is_selected, weight.float_weight, x.view(3, -1, K).expand(3, 2, K))
        value = run(x.detach().float().to(device), None).cpu()
        return substitute_value(value, y) + is_selected @ bias

    return run, run_float, [x_shape, (3, N)]


def make_affine_case(device):
    weight = PrepackedWeight(device, zero_point=3)
    return (
        lambda x, bias, other: weight.run(x, bias, other=other, other_scale=0.5),
        lambda x, bias, other: weight.run_float(x, bias) + 0.5 * other,
        [(3, K), (N,), (2, 1, N)],
    )


def make_post_op_case(device, weight_class=PrepackedWeight):
    weight = weight_class(device)
    return (
        lambda x, bias, other: weight.run(x, bias, other=other, post_op="gelu_erf"),
        lambda x, bias, other: F.gelu(weight.run_float(x, bias) + other),
        [(3, K), (N,), (3, N)],
    )


def make_fused_case(run_fused, gate, up, norm):
    def run_float(x, bias, gain, shift):
        # Written out, because F.layer_norm and F.silu lack some second derivatives.
        centered = x - x.mean(-1, keepdim=True) * (norm == "layer")
        normalized = centered / (centered.norm(dim=-1, keepdim=True) ** 2 / K + 1e-3).sqrt() * gain + shift
        activated, y = gate.run_float(normalized, bias), up.run_float(normalized)
        activated = activated * activated.sigmoid()
        return torch.cat([activated * y, normalized] if norm == "rms" else [activated, y, normalized], -1)

    def run(x, bias, gain, shift):
        options = {"norm_weight": gain, "norm_bias": shift, "epsilon": 1e-3, "keep_norm": True}
        return torch.cat(run_fused(x, [bias, None], post_op="swish", gated=norm == "rms", norm=norm, **options), -1)

    return run, run_float, [(3, K), (N,), (K,), (K,)]


def make_fused_linear_case(device, norm):
    gate, up = PrepackedWeight(device), PrepackedWeight(device)

    def run_fused(x, biases, **options):
        return ops.fused_linear(x, [gate.packed, up.packed], [gate.scale, up.scale], biases, True, **options)

    return make_fused_case(run_fused, gate, up, norm)


def make_fused_weight_linear_case(device):
    gate, up = PackedWeight(device), PackedWeight(device, ("int8", 0, "none"))

    def run_fused(x, biases, **options):
        weights = ([gate.packed, up.packed], [gate.format, up.format], [N, N], K, ROTATE)
        prologues = ([gate.row_sums, up.row_sums], [gate.factors, up.factors])
        return ops.fused_weight_linear(x, *weights, biases, *prologues, **options)

    return make_fused_case(run_fused, gate, up, "rms")


def make_onednn_case(device):
    weight, q = PrepackedWeight(device, rotate=False), make_integers((3, K), torch.int8)
    inputs = (q.to(device), 0.02, 3)

    def run(bias, other):
        y = ops.qlinear_pointwise(*inputs, weight.packed, weight.scale, None, bias, 1.0, 0, F32, "tanh", [], "")
        total = other * y
        epilogue = (bias, 1.0, 0, F32, 1.0, 0, "sum", 0.5, "gelu", [], "none")
        ops.qlinear_pointwise.binary(*inputs, weight.values.T, weight.scale, None, total, *epilogue)
        return total

    def run_float(bias, other):
        y = (q.double() - 3) * 0.02 @ weight.float_weight.T + bias
        return F.gelu(y + 0.5 * other * y.tanh())

    return run, run_float, [(N,), (3, N)]


CASES = {
    "affine": make_affine_case,
    "post_op": make_post_op_case,
    "fused_gate": lambda device: make_fused_linear_case(device, "rms"),
    "fused_layer_norm": lambda device: make_fused_linear_case(device, "layer"),
    "weight_linear": lambda device: make_post_op_case(device, PackedWeight),
    "fused_weight_linear": make_fused_weight_linear_case,
    "experts": lambda device: make_expert_case(device, (3, K)),
    "experts_per_slot": lambda device: make_expert_case(device, (3, 2, K)),
    "onednn": make_onednn_case,
    "eltwise": lambda _: (lambda x: qx.eltwise(x, "elu", 0.5), lambda x: F.elu(x, 0.5), [(3, N)]),
    "eltwise_from_output": lambda _: (lambda x: qx.eltwise(x, "tanh_use_dst_for_bwd"), torch.tanh, [(3, N)]),
}


def make_loss(function):
    return lambda *inputs: function(*inputs).sin().sum()


def get_argnums(inputs):
    return tuple(range(len(inputs)))


def run_backward(function, inputs, order=1):
    inputs = [each.clone().requires_grad_() for each in inputs]
    gradients = torch.autograd.grad(make_loss(function)(*inputs), inputs, create_graph=order > 1)
    return gradients if order == 1 else torch.autograd.grad(sum(each.square().sum() for each in gradients), inputs)


def run_backward_with_hooks(function, inputs):
    with torch.autograd.graph.save_on_cpu():
        return run_backward(function, inputs)


def run_forward_mode(function, inputs):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*[forward_ad.make_dual(each, each.cos()) for each in inputs])).tangent


def run_jvp(function, inputs):
    return func.jvp(function, tuple(inputs), tuple(each.cos() for each in inputs))[1]


def run_vjp(function, inputs):
    y, pull_back = func.vjp(function, *inputs)
    return pull_back(y.cos())


def stack_samples(inputs):
    return [torch.stack([each, each.cos()]) for each in inputs]


def run_with_captured_input(function, inputs):
    """Only the outer transform differentiates the operator."""

    def differentiate_scale(*inputs):
        return func.grad(lambda scale: scale * function(*[each * 1 for each in inputs]).sum())(inputs[0].sum())

    return func.grad(differentiate_scale, get_argnums(inputs))(*inputs)


ROUTES = {
    "backward": run_backward,
    "double_backward": lambda f, inputs: run_backward(f, inputs, order=2),
    "checkpoint": lambda f, inputs: run_backward(lambda *args: checkpoint(f, *args, use_reentrant=False), inputs),
    "saved_tensor_hooks": run_backward_with_hooks,
    "forward_mode": run_forward_mode,
    "forward_mode_without_grad": torch.no_grad()(run_forward_mode),
    "forward_mode_over_backward": lambda f, inputs: run_forward_mode(lambda *args: run_backward(f, args)[0], inputs),
    "grad": lambda f, inputs: func.grad(make_loss(f), get_argnums(inputs))(*inputs),
    "vjp": run_vjp,
    "jvp": run_jvp,
    "jvp_of_jvp": lambda f, inputs: run_jvp(lambda *args: run_jvp(f, args), inputs),
    "jacrev": lambda f, inputs: func.jacrev(f, get_argnums(inputs))(*inputs),
    "jacfwd": lambda f, inputs: func.jacfwd(f)(*inputs),
    "hessian": lambda f, inputs: func.hessian(make_loss(f))(*inputs),
    "vmap_of_grad": lambda f, inputs: func.vmap(func.grad(make_loss(f)))(*stack_samples(inputs)),
    "backward_of_vmap": lambda f, inputs: run_backward(func.vmap(f), stack_samples(inputs)),
    "captured_input": run_with_captured_input,
}


def assert_matches_float(case, device, route, transform=lambda function, inputs: function):
    function, float_function, shapes = CASES[case](device)
    inputs = [torch.randn(shape) for shape in shapes]
    device_inputs = [each.to(device) for each in inputs]
    actual = tree_leaves(route(transform(function, device_inputs), device_inputs))
    expected = tree_leaves(route(float_function, [each.double() for each in inputs]))
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert actual_tensor.dtype == F32 and compute_relative_error(actual_tensor, expected_tensor) < 1e-4


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("case", CASES)
def test_derivative_matches_float_layer(case, route):
    assert_matches_float(case, "cpu", ROUTES[route])


@pytest.mark.parametrize("case", CASES)
def test_gradient_on_every_backend(backend, case):
    assert_matches_float(case, backend.device, run_backward)


@pytest.mark.parametrize("case", ["post_op", "fused_weight_linear", "experts"])
def test_tangent_on_device(device, case):
    assert_matches_float(case, device, run_jvp)


def export_function(function, inputs):
    return torch.export.export(FunctionModule(function), tuple(inputs)).module()


@pytest.mark.parametrize("route", ["backward", "jvp"])
@pytest.mark.parametrize("case", CASES)
def test_exported_derivative(case, route):
    assert_matches_float(case, "cpu", ROUTES[route], export_function)


@pytest.mark.parametrize("case", CASES)
def test_compiled_gradient(case):
    torch.compiler.reset()
    assert_matches_float(case, "cpu", run_backward, lambda f, _: torch.compile(f, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize("route", ["forward_mode", "jvp", "grad"])
def test_transform_inside_compiled_function(monkeypatch, compiler, route):
    monkeypatch.setattr("torch_qlinear_xpu._torch_compat.autograd._has_traced_dual_level", False)
    torch.compiler.reset()
    function, _, shapes = make_post_op_case("cpu")
    inputs = [torch.randn(shape) for shape in shapes]
    actual = torch.compile(lambda: ROUTES[route](function, inputs), backend=compiler, fullgraph=True)()
    torch.testing.assert_close(actual, ROUTES[route](function, inputs))


@pytest.mark.parametrize("case", CASES)
def test_recording_a_gradient_does_not_change_the_result(device, case):
    function, _, shapes = CASES[case](device)
    inputs = [torch.randn(shape).to(device) for shape in shapes]
    assert is_bitwise_equal(function(*inputs), function(*[each.clone().requires_grad_() for each in inputs]).detach())


def test_programs_exported_by_version_1_have_equal_gradients():
    directory = Path(__file__).parents[1] / "compatibility" / "version_1"
    plain, lowered = (
        torch.export.load(directory / f"{name}.pt2").module() for name in ("exported", "exported_lowered")
    )
    x, direction = torch.randn(2, 3, 70) / 2, torch.randn(2, 3, 70)
    gradient = run_backward(plain, [x])[0]
    assert compute_relative_error(run_backward(lowered, [x])[0], gradient) < 0.01
    with sdpa_kernel(SDPBackend.MATH):  # as in a float model, the other kernel has no forward mode
        tangent = func.jvp(make_loss(lowered), (x,), (direction,))[1]
    assert abs(tangent - (gradient * direction).sum()) < 0.01 * gradient.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_dtypes_under_autocast(device, dtype):
    weight, x = PrepackedWeight(device), torch.randn(3, K).to(dtype)
    for route in (run_backward, run_jvp):
        with torch.autocast(device):
            actual = tree_leaves(route(lambda x: weight.run(x, post_op="tanh"), [x.to(device)]))[0]
        expected = tree_leaves(route(lambda x: weight.run_float(x).tanh(), [x.double()]))[0]
        assert actual.dtype == dtype and compute_relative_error(actual, expected) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("shape", [(0, K), (K,), (2, 0, K)])
def test_empty_and_one_dimensional_inputs(device, shape):
    weight, x = PrepackedWeight(device), torch.randn(shape)
    actual = run_backward(weight.run, [x.to(device), torch.zeros(N).to(device)])
    expected = run_backward(weight.run_float, [x.double(), torch.zeros(N).double()])
    torch.testing.assert_close([each.cpu().double() for each in actual], expected, rtol=1e-4, atol=1e-5)


def test_weight_created_in_inference_mode(device):
    with torch.inference_mode():
        weight = PrepackedWeight(device)
    x = torch.randn(3, K).to(device).requires_grad_()
    weight.run(x).sum().backward()
    assert compute_relative_error(x.grad, weight.float_weight.sum(0).expand(3, K)) < 1e-5


def test_input_may_be_overwritten_before_backward_but_weight_may_not():
    weight, x = PrepackedWeight("cpu"), torch.randn(3, K, requires_grad=True)
    y = weight.run(copy := x.clone()).relu_()
    copy.zero_()
    y.sum().backward(retain_graph=True)
    assert compute_relative_error(x.grad, (y > 0).double() @ weight.float_weight) < 1e-5
    weight.packed.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


UNDEFINED = {
    "w_scale": lambda w, t: qx.linear(torch.ones(K), w.packed, t[:N]),
    "x_scale": lambda w, t: w.run(torch.ones(K), x_scale=t[0]),
    "float8_output": lambda w, t: w.run(t, out_dtype=torch.float8_e5m2).float(),
    "seed": lambda w, t: w.run(t, out_dtype=torch.bfloat16, seed=1),
    "mx": lambda w, t: qx.mx_dequantize(*qx.mx_quantize(t[:64], torch.float8_e4m3fn)),
    "quantize_rows": lambda w, t: qx.quantize_rows(t)[1],
    "dequantize": lambda w, t: qx.dequantize(w.values, t[0], 0),
    "batch_permutation": lambda w, t: qx.batch_permutation(t, torch.arange(K)),
    "reorder": lambda w, t: qx.reorder(t, torch.empty(K)),
}


@pytest.mark.parametrize("route", ["backward", "forward_mode", "grad", "jvp"])
@pytest.mark.parametrize("name", UNDEFINED)
def test_undefined_derivative_raises(name, route):
    weight = PrepackedWeight("cpu")
    with pytest.raises(RuntimeError, match="has no gradient with respect to"):
        ROUTES[route](lambda t: t.sum() + UNDEFINED[name](weight, t).sum(), [torch.rand(K) + 0.1])


@pytest.mark.parametrize("route", ["prepacked", "module", "weight", "compiled_weight"])
def test_backward_allocates_only_blocks_of_the_weight(route):
    weight, x = torch.randn(8192, 1024), torch.randn(2, 1024, requires_grad=True)
    if route == "prepacked":
        values, scales = qx.quantize_weight(weight)
        y = qx.linear(x, qx.prepack(values), scales)
    else:
        layer = qx.QLinear(1024, 8192)
        layer.weight = weight
        function = layer if route == "module" else lambda x: F.linear(x, layer.weight)
        y = (torch.compile(function, backend="aot_eager") if route == "compiled_weight" else function)(x)
    with torch.profiler.profile(profile_memory=True) as profile:
        y.sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < weight.nbytes / 4
    assert compute_relative_error(x.grad[0], weight.sum(0)) < 0.02
