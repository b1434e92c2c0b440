import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import tiny_models
from support.graphs import FunctionModule, GraphRecorder, count_calls
from support.oracle import compute_relative_error
from support.tiny_models import tokens
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_qlinear_xpu as qx
from torch_qlinear_xpu import QLinear, quantize_model


def make_layer(kind, device):
    if kind == "prepacked":
        values, scales = qx.quantize_weight(torch.randn(64, 64).to(device) / 8)
        return functools.partial(qx.linear, packed=qx.prepack(values), w_scale=scales, bias=torch.randn(64).to(device))
    layer = nn.Linear(64, 64).requires_grad_(False)
    if kind == "equalized":
        layer.weight[:, 0] *= 1e-4
    options = {"int4": {"bits": 4, "group_size": 32}, "weight_only": {"activations": "float"}}.get(kind, {})
    layer = QLinear.from_float(layer, **options).to(device)
    assert kind != "equalized" or layer.weight.input_factors is not None
    return layer


every_layer_kind = pytest.mark.parametrize("kind", ["int8", "int4", "weight_only", "equalized", "prepacked"])


@pytest.fixture
def kind():
    return "int8"


@pytest.fixture
def check_fusion(device, kind):
    """Compiles `function(*layers, x)`, compares it with the eager run, and returns the graph's call counts."""
    layers = [make_layer(kind, device) for _ in range(3)]

    @torch.no_grad()
    def run(function):
        x, recorder = 4 * torch.randn(2, 5, 64), GraphRecorder(function)
        actual, expected = (tree_leaves(f(*layers, x.clone().to(device))) for f in (recorder.run, function))
        assert all(
            compute_relative_error(a, b) < 1e-5 and a.stride() == b.stride()
            for a, b in zip(actual, expected, strict=True)
        )
        return {name.replace("weight_", ""): count for name, count in recorder.call_counts.items()}

    return run


ACTIVATIONS = [
    F.relu, torch.tanh, F.silu, torch.sigmoid, F.hardswish, F.hardsigmoid, F.mish, F.gelu, F.relu6,
    lambda y: y.relu_(),
    lambda y: F.relu(y, inplace=True),
    lambda y: F.leaky_relu(y, 0.3),
    lambda y: F.hardtanh(y, -0.5, max_val=0.25),
    lambda y: F.gelu(F.dropout(y, 0.5, False), approximate="tanh"),
    lambda y: 0.5 * y * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (y + 0.044715 * torch.pow(y, 3.0)))),
    lambda y: 0.5 * y * (1.0 + torch.tanh(y * 0.7978845608 * (1.0 + 0.044715 * y * y))),
    lambda y: y * 0.5 * (1.0 + torch.erf(y / math.sqrt(2.0))),
    lambda y: y * torch.sigmoid(1.702 * y),
]  # fmt: skip


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_residual_and_activation(check_fusion, activation):
    assert check_fusion(lambda a, b, c, x: activation(x + a(x))) == {"qx.linear": 1}


def test_approximate_gelu_formula_is_not_fused(check_fusion):
    def function(a, b, c, x):
        y = a(x)
        return 0.5 * y * (1.0 + torch.tanh(0.8 * (y + 0.044715 * y**3)))

    assert check_fusion(function)["tanh"] == 1


@every_layer_kind
def test_shared_input(check_fusion):
    assert check_fusion(lambda a, b, c, x: (a(x), b(x).relu(), c(x))) == {"qx.fused_linear": 1, "getitem": 3}


@every_layer_kind
def test_gated_block(check_fusion):
    def run(gate, up, down, x):
        normalized = F.rms_norm(x, (64,))
        return (x + down(up(normalized) * F.silu(gate(normalized)))).tanh()

    assert check_fusion(run) == {"qx.fused_linear": 1, "getitem": 1, "qx.linear": 1}


def test_gate(check_fusion):
    assert check_fusion(lambda a, b, c, x: b(x) * F.silu(a(x))) == {"qx.fused_linear": 1, "getitem": 1}


def run_decomposed_rms_norm(x, weight):
    x_float32 = x.to(torch.float32)
    return weight * (x_float32 * torch.rsqrt(x_float32.pow(2).mean(-1, keepdim=True) + 1e-3)).to(x.dtype)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: F.layer_norm(x, (64,), w, w, 1e-3),
        lambda x, w: F.layer_norm(x, (64,)),
        lambda x, w: F.rms_norm(x, (64,), w),
        run_decomposed_rms_norm,
    ],
)
@pytest.mark.parametrize("reused", [False, True])
def test_norm(check_fusion, device, norm, reused):
    weight = torch.randn(64).to(device)

    def function(a, b, c, x):
        normalized = norm(x, weight)
        return (normalized.neg() if reused else x), a(normalized), b(normalized)

    assert check_fusion(function) == {"qx.fused_linear": 1, "getitem": 2 + reused} | ({"neg": 1} if reused else {})


def reuse_output(a, b, c, x):
    y = a(x)
    return F.relu(y), y + x


def write_input_between_layers(a, b, c, x):
    first = a(x)
    x.view(-1).mul_(-2)
    return first, b(x)


def write_input_before_addition(a, b, c, x):
    y = a(x)
    x[0] = 1
    return y + x


def update_residual_in_place(a, b, c, x):
    alias = x.view(10, 64)
    x += a(x)
    return alias, x


def write_norm_output(a, b, c, x):
    normalized = F.layer_norm(x, (64,))
    normalized.add_(1)
    return a(normalized)


def reuse_gate(a, b, c, x):
    gate = F.silu(a(x))
    return gate * b(x), gate


@pytest.mark.parametrize(
    "function",
    [
        reuse_output, write_input_between_layers, write_input_before_addition, update_residual_in_place,
        write_norm_output, reuse_gate,
        lambda a, b, c, x: torch.add(a(x), x, alpha=2),
        lambda a, b, c, x: a(x[0]) + x,
        lambda a, b, c, x: x.mT.contiguous().mT + a(x),
        lambda a, b, c, x: a(x) + x.long(),
        lambda a, b, c, x: a(x).relu() + x,
        lambda a, b, c, x: (a(x).relu(), b(x).tanh(), c(x) * 2),
    ],
)  # fmt: skip
def test_unfusable_patterns_match_eager(check_fusion, function):
    assert any(name.startswith("qx.") for name in check_fusion(function))


@pytest.mark.parametrize(
    ("make_model", "fused_count", "single_count"),
    [(tiny_models.gpt2, 2, 3), (tiny_models.llama, 4, 5), (tiny_models.bert, 6, 4), (tiny_models.t5, 2, 2)],
)
@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_transformers(make_model, fused_count, single_count, dynamic):
    model = quantize_model(make_model())
    recorder = GraphRecorder(model, dynamic=dynamic)
    assert compute_relative_error(recorder.run(tokens())[0], model(tokens())[0]) < 0.005
    assert (recorder.call_counts["qx.fused_weight_linear"], recorder.call_counts["qx.weight_linear"]) == (
        fused_count,
        single_count,
    )
    assert not recorder.call_counts.keys() & {"gelu", "silu", "tanh"}


@torch.no_grad()
def test_data_dependent_number_is_not_fused():
    layer, x = QLinear.from_float(nn.Linear(64, 64)), torch.randn(3, 64)

    def run(x, number):
        y = layer(F.layer_norm(x, x.shape[-1:]))
        return y * torch.sigmoid(y * number.item())

    recorder = GraphRecorder(run, dynamic=True)
    for number in torch.tensor([1.0, -2.0]):
        assert compute_relative_error(recorder.run(x, number), run(x, number)) < 1e-5
    assert len(recorder.graphs) == 1


@torch.no_grad()
def test_changed_constant_recompiles():
    layer, x = QLinear.from_float(nn.Linear(64, 64)), torch.randn(3, 64)

    def run(x, alpha):
        y = layer(x)
        return y * torch.sigmoid(alpha * y)

    recorder = GraphRecorder(run, dynamic=True)
    for alpha in (1.702, -0.5, 3.0):
        assert compute_relative_error(recorder.run(x, alpha), run(x, alpha)) < 1e-5


@torch.no_grad()
def test_side_effects_of_unused_results_remain():
    def run(layer, batch_norm, embedding, x):
        batch_norm(x)
        embedding(torch.arange(3))
        return layer(x).relu()

    actual = FunctionModule(
        run, QLinear.from_float(nn.Linear(64, 8)), nn.BatchNorm1d(64), nn.Embedding(3, 8, max_norm=0.1)
    )
    expected, x = copy.deepcopy(actual), torch.randn(4, 64)
    GraphRecorder(actual).run(x)
    expected(x)
    torch.testing.assert_close(actual.layers[1:].state_dict(), expected.layers[1:].state_dict())
    assert actual.layers[1].running_mean.any()


@pytest.mark.parametrize("mask_shape", [(512, 512), (1, 1, 1, 512), (1, 1, 512, 1)])
@torch.no_grad()
def test_attention_mask_is_not_materialized(mask_shape):
    layer, x, mask = QLinear.from_float(nn.Linear(8, 8)), torch.randn(1, 512, 8), torch.rand(mask_shape) < 0.5

    def run(x):
        heads = layer(x).view(1, 512, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(query=heads, value=heads, key=heads.cos(), attn_mask=mask, scale=0.3)

    recorder = GraphRecorder(run)
    assert compute_relative_error(recorder.run(x), run(x)) < 1e-5
    if not torch.ops.qlinear_xpu_info.cpu_kernel().startswith(("avx", "amx")):
        pytest.skip("attention is replaced only with the x86 vector kernels")
    with torch.profiler.profile(profile_memory=True) as profile:
        recorder.run(x)
    assert recorder.call_counts["qx._attention"] == 1
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 512 * 512


@torch.no_grad()
def test_bfloat16_model_has_the_same_fusions():
    model = quantize_model(tiny_models.llama().bfloat16())
    recorder = GraphRecorder(model)
    assert compute_relative_error(recorder.run(tokens())[0], model(tokens())[0]) < 0.02
    assert recorder.call_counts["qx.fused_weight_linear"] == 4 and recorder.call_counts["rsqrt"] == 1


@pytest.mark.parametrize("is_exported", [False, True])
@torch.no_grad()
def test_mixture_of_experts(is_exported):
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, use_cache=False)
    model = quantize_model(transformers.MixtralModel(config).eval())
    recorder = GraphRecorder(model)
    run = qx.lower(torch.export.export(model, (tokens(),)).module()) if is_exported else recorder.run
    assert compute_relative_error(run(tokens())[0], model(tokens())[0]) < 0.005
    call_counts = count_calls(run) if is_exported else recorder.call_counts
    assert (call_counts["qx.expert_linear"], call_counts["qx.fused_weight_linear"]) == (2, 1)
