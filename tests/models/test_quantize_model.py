import copy

import pytest
import torch
from support import tiny_models
from support.oracle import compute_relative_error
from support.tiny_models import tokens
from torch import nn
from torchao import quantization as ao

from torch_qlinear_xpu import QLinear, dequantize_model, quantize_model, report
from torch_qlinear_xpu.quantization import conversion


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 16)))


def get_converted_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, QLinear)]


@pytest.mark.parametrize("build", tiny_models.ALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers_convert_whole(build, dtype):
    model = build()
    expected, shapes = model(tokens())[0], {n: m.weight.shape for n, m in model.named_modules() if hasattr(m, "weight")}
    assert quantize_model(model.to(dtype)) is model
    assert all(layer.reason is None for layer in report(model).layers)
    assert all(model.get_submodule(name).weight.shape == shape for name, shape in shapes.items())
    assert compute_relative_error(model(tokens())[0], expected) < 0.03


@pytest.mark.parametrize("embeddings", [False, True])
def test_shared_layers_and_tied_heads(embeddings):
    model = nn.ModuleDict({"embedding": nn.Embedding(100, 64), "a": nn.Linear(64, 64), "head": nn.Linear(64, 100)})
    model["b"], model.head.weight = model.a, model.embedding.weight
    table = model.embedding.weight.clone()
    quantize_model(model, embeddings=embeddings)
    assert model.a is model.b and get_converted_names(model) == ["a", "head"]
    assert (model.head.weight is model.embedding.weight) == embeddings
    assert compute_relative_error(model.embedding(torch.arange(100)), table) <= (0.01 if embeddings else 0)
    assert (model.bfloat16().head.weight is model.embedding.weight) == embeddings
    assert (dequantize_model(model).head.weight is model.embedding.weight) == embeddings


def test_a_tied_head_stays_if_its_copy_would_grow_the_model():
    model = nn.Sequential(nn.Embedding(1000, 64), nn.Linear(64, 64), nn.Linear(64, 1000))
    model[2].weight = model[0].weight
    assert get_converted_names(quantize_model(model, embeddings=False)) == ["1"] and "would grow the model" in str(
        report(model)
    )


@pytest.mark.parametrize(
    ("skip", "left"),
    [("2", ["0"]), (["2.1"], ["0", "2.0"]), ("2.*", ["0"]), (lambda name, layer: layer.in_features == 64, ["2.0"])],
)
def test_skip(skip, left):
    assert get_converted_names(quantize_model(mlp(), skip=skip)) == left


@pytest.mark.parametrize(
    "options",
    [
        {"skip": "typo"},
        {"bits": 5},
        {"group_size": 48},
        {"activations": "fp8"},
        {"calibration": []},
        {"calibration": [torch.ones(2, 3)]},
    ],
)
def test_bad_options_change_nothing(options):
    model = nn.TransformerEncoderLayer(64, 2, 64)
    before = list(model.state_dict())
    with pytest.raises((ValueError, RuntimeError)):
        quantize_model(model, **options)
    assert list(model.state_dict()) == before and model.training and not model.linear1._forward_pre_hooks


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def set_nan_weight(layer):
    layer.weight[0, 0] = torch.nan
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Doubling(8, 8), "Doubling has its own forward"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "parametrized"),
        (lambda: nn.utils.spectral_norm(nn.Linear(8, 8)), "more than a weight"),
        (lambda: nn.Linear(8, 8).double(), "float64"),
        (lambda: nn.Linear(65537, 1), "more than 65536 inputs"),
        (lambda: set_nan_weight(nn.Linear(8, 8)), "NaN or infinity"),
        (lambda: nn.LazyLinear(8), "lazy"),
        (lambda: nn.MultiheadAttention(8, 2, add_bias_kv=True), "add_bias_kv"),
    ],
)
def test_what_cannot_be_converted_is_left_with_its_reason(build, reason):
    model = quantize_model(nn.Sequential(build(), nn.Linear(8, 8)))
    assert get_converted_names(model) == ["1"] and reason in str(report(model))


def test_hooks_survive():
    model, x = mlp(), torch.randn(4, 64)
    model[0].register_forward_pre_hook(lambda _, args: (args[0].abs(),))
    model[0].register_forward_hook(lambda _, args, y: -y)
    expected = model(x)
    assert compute_relative_error(quantize_model(model)(x), expected) < 0.02 and len(get_converted_names(model)) == 3


def test_a_failure_leaves_a_working_model(monkeypatch):
    model, x, real = mlp(), torch.randn(4, 64), conversion.quantize_matrix
    expected = model(x)
    monkeypatch.setattr(conversion, "quantize_matrix", lambda w, *options: real(w, *options) if len(w) > 64 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        quantize_model(model)
    assert get_converted_names(model) == ["0"] and compute_relative_error(model(x), expected) < 0.02


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}])
@pytest.mark.parametrize("kdim", [64, 40])
def test_multihead_attention(batch_first, batch, options, kdim):
    attention = nn.MultiheadAttention(64, 4, kdim=kdim, batch_first=batch_first).eval()
    attention.in_proj_bias.normal_()
    inputs = [torch.randn((*batch, n, d) if batch_first else (n, *batch, d)) for n, d in ((5, 64), (7, kdim), (7, 64))]
    heads = 4 * (batch[0] if batch else 1)
    masks = {"key_padding_mask": (torch.arange(7) > 4).expand(*batch, 7), "attn_mask": torch.rand(heads, 5, 7) > 0.9}
    expected = attention(*inputs, **masks, **options)
    actual = quantize_model(attention)(*inputs, **masks, **options)
    assert len(get_converted_names(attention)) == 4 and (actual[1] is None) == (expected[1] is None)
    assert all(compute_relative_error(a, b) < 0.02 for a, b in zip(actual, expected, strict=True) if b is not None)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(("skip", "call_count"), [(None, 12), ("self_attn", 4), ("linear*", 8), ("layers.1", 6)])
@pytest.mark.parametrize("norm", [None, nn.LayerNorm(64)])
@pytest.mark.parametrize("is_left_padded", [False, True])
def test_transformer_encoder_matches_float_at_padded_positions(skip, call_count, norm, is_left_padded):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2, norm).eval()
    if norm:
        norm.bias.normal_()
    x, padding = torch.randn(2, 6, 64), torch.arange(6) > torch.tensor([[3], [5]])
    padding = padding.flip(1) if is_left_padded else padding
    expected = model(x, src_key_padding_mask=padding)
    with torch.profiler.profile() as profile:
        actual = quantize_model(model, skip=skip)(x, src_key_padding_mask=padding)
    assert compute_relative_error(actual, expected) < 0.02
    assert sum(event.name == "qlinear_xpu::weight_linear" for event in profile.events()) == call_count


def test_skipped_modules_are_untouched():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).eval()
    types = [type(module) for module in model.modules()]
    with pytest.warns(UserWarning, match="no layer was quantized: .* because it was skipped"):
        quantize_model(model, skip="*")
    assert model.use_nested_tensor and model.layers[0].activation_relu_or_gelu
    assert [type(module) for module in model.modules()] == types


def test_head_after_norm_with_outlier_gains_is_equalized():
    model, x = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 300)), torch.randn(40, 128)
    model[0].weight[:3], model[1].weight[:, :3] = 15, model[1].weight[:, :3] / 15
    expected, plain = model(x), QLinear.from_float(model[1])(model[0](x))
    assert compute_relative_error(quantize_model(model)(x), expected) < compute_relative_error(plain, expected) / 2
    assert "equalized" in str(report(model))


def test_static_calibration_gives_fixed_scales():
    model, batches = mlp(), [torch.randn(64, 64) / 100, torch.zeros(1, 64)]
    expected = model(batches[0])
    quantize_model(model, calibration=iter(batches), static=True)
    assert str(report(model)).count("static") == 3 and compute_relative_error(model(batches[0]), expected) < 0.02


def test_report_estimates_each_layers_error_worst_first():
    model, x = mlp(), torch.randn(200, 64)
    first = copy.deepcopy(model[0])
    layers = report(quantize_model(model), x).layers
    assert [layer.error for layer in layers] == sorted((layer.error for layer in layers), reverse=True)
    entry = next(layer for layer in layers if layer.name == "0")
    assert entry.error == pytest.approx(compute_relative_error(model[0](x), first(x)), rel=0.1)
    assert entry.kernel == torch.ops.qlinear_xpu_info.cpu_kernel() and 64 * 128 < entry.bytes < 2 * 64 * 128


@pytest.mark.parametrize(
    "config",
    [
        ao.Int8DynamicActivationInt8WeightConfig(),
        ao.Int8WeightOnlyConfig(),
        ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor()),
    ],
)
def test_torchao_weights_are_adopted_as_they_are(config):
    model, x = mlp(), torch.randn(20, 64)
    config.set_inductor_config = False
    ao.quantize_(model, config)
    expected, values = model(x), model[0].weight.qdata
    assert len(get_converted_names(quantize_model(model))) == 3 and "QLinear(in_features=64" in repr(model)
    assert (
        torch.equal(model.state_dict()["0.weight_int8"], values) and compute_relative_error(model(x), expected) < 0.02
    )
