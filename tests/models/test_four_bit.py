import copy

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_models
from support.oracle import compute_relative_error
from torch import nn

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.config import QuantizationOptions
from torch_qlinear_xpu.quantization import four_bit, self_calibration
from torch_qlinear_xpu.quantization.gptq import factorize_moments, round_with_feedback


@pytest.fixture(autouse=True)
def sample_short_text(monkeypatch):
    monkeypatch.setattr(self_calibration, "_SEQUENCE_LENGTH", 12)


def make_mixtral():
    config = transformers.MixtralConfig(
        **{"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3, "num_experts_per_tok": 3},
    )
    return transformers.MixtralForCausalLM(config).eval()


def make_correlated_inputs(row_count, feature_count):
    """Most of their variance is in a few directions, and their features' scales differ."""
    generator = torch.Generator().manual_seed(1)
    directions = torch.randn(8, feature_count, generator=generator)
    scales = torch.randn(feature_count, generator=generator).exp()
    return (torch.randn(row_count, 8) @ directions + 0.3 * torch.randn(row_count, feature_count)) * scales


def get_notes(model):
    return {entry.name: entry.note for entry in qx.report(model).layers}


def get_factors(model, names):
    return [model.model.layers[0].get_submodule(name).weight.input_factors for name in names]


@given(st.integers(1, 5), st.integers(1, 70), st.integers(0, 1000))
def test_rounding_matches_the_definition_of_gptq(row_count, column_count, seed):
    """After each column, the remaining ones take their least-squares values."""
    torch.manual_seed(seed)
    x = torch.randn(200, column_count).double() @ (torch.eye(column_count) + 0.1 * torch.randn(column_count)).double()
    moments, rows = x.T @ x, torch.randn(row_count, column_count).double()
    scales = torch.randn(row_count, -(-column_count // 32)).sign() * 0.25
    order, feedback, _ = factorize_moments(moments.clone())
    expected, errors = torch.zeros_like(rows), torch.zeros_like(rows)
    for index, column in enumerate(order):
        done, remaining = order[:index], order[index:]
        shifts = torch.linalg.solve(moments[remaining][:, remaining], moments[remaining][:, done] @ errors[:, done].T)
        expected[:, column] = ((rows[:, column] + shifts[0]) / scales[:, column // 32]).round().clamp(-8, 7)
        errors[:, column] = rows[:, column] - expected[:, column] * scales[:, column // 32]
    assert torch.equal(round_with_feedback(rows, scales, 32, order, feedback).double(), expected)


@pytest.mark.parametrize("options", [{}, {"group_size": 32, "rotate": False}, {"activations": "float"}])
def test_calibration_lowers_the_error_on_new_inputs(options, device):
    original, x = nn.Sequential(nn.Linear(200, 48)).to(device), make_correlated_inputs(2100, 200).to(device)
    data_free = qx.quantize_model(copy.deepcopy(original), bits=4, **options)
    calibrated = qx.quantize_model(copy.deepcopy(original), bits=4, calibration=x[100:].chunk(3), **options)
    assert (get_notes(data_free), get_notes(calibrated)) == (
        {"0": "rounded without calibration"},
        {"0": "calibrated on the given batches"},
    )
    errors = [compute_relative_error(m(x[:100]).cpu(), original(x[:100]).cpu()) for m in (data_free, calibrated)]
    assert errors[0] < 0.11 and errors[1] < 0.3 * errors[0]


@pytest.mark.parametrize(
    "batch",
    [torch.zeros(4, 128), torch.ones(4, 128), torch.eye(128)[:3], torch.arange(128.0), 1e30 * torch.eye(128)],
    ids=["zeros", "constant", "sparse", "one row", "large"],
)
def test_degenerate_calibration_keeps_the_usual_error(batch):
    original, x = nn.Sequential(nn.Linear(128, 64, bias=False)), torch.randn(50, 128)
    model = qx.quantize_model(copy.deepcopy(original), bits=4, calibration=[batch])
    assert compute_relative_error(model(x), original(x)) < 0.14


def test_invalid_calibration_changes_nothing():
    model = nn.Sequential(nn.Linear(64, 64))
    with pytest.raises(ValueError, match="calibration batch 1"):
        qx.quantize_model(model, bits=4, calibration=[torch.randn(2, 64), torch.full((2, 64), torch.nan)])
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("magnitude", [1e-25, 1e-7, 1e7, 1e25])
def test_weights_beyond_float16_scales(magnitude, is_calibrated, device):
    original, x = nn.Sequential(nn.Linear(128, 32, bias=False)), torch.randn(500, 128)
    original[0].weight.data[:16] *= magnitude
    calibration = [x.to(device)] if is_calibrated else None
    model = qx.quantize_model(copy.deepcopy(original).to(device), bits=4, calibration=calibration)
    for actual, expected in zip(model(x.to(device)).cpu().chunk(2, 1), original(x).chunk(2, 1), strict=True):
        assert compute_relative_error(actual.double(), expected.double()) < 0.12


def test_written_rows_beyond_float16_scales():
    layer, row = qx.QLinear.from_float(nn.Linear(128, 4), bits=4), 1e-9 * torch.randn(128)
    others = layer.dequantize()[1:]
    with torch.no_grad():
        layer.weight[0] = row
    assert compute_relative_error(layer.dequantize()[0], row) < 0.12
    assert torch.equal(layer.dequantize()[1:], others)


def test_moments_in_several_passes_give_the_same_accuracy(monkeypatch):
    shared = nn.Linear(64, 64)
    original = nn.Sequential(nn.Linear(64, 64), shared, nn.Tanh(), shared, nn.Linear(64, 64))
    x = make_correlated_inputs(1000, 64)
    models = [qx.quantize_model(copy.deepcopy(original), bits=4, calibration=[x])]
    monkeypatch.setattr(four_bit, "_MIN_MOMENT_BYTES", 1)
    models.append(qx.quantize_model(copy.deepcopy(original), bits=4, calibration=x.chunk(4)))
    assert set(get_notes(models[1]).values()) == {"calibrated on the given batches"}
    errors = [compute_relative_error(model(x), original(x)) for model in models]
    assert errors[1] == pytest.approx(errors[0], rel=0.15)


def test_convolutions_are_calibrated():
    original = nn.Sequential(nn.Conv2d(64, 32, 1))
    x = make_correlated_inputs(800, 64).view(8, 10, 10, 64).movedim(-1, 1)
    model = qx.quantize_model(copy.deepcopy(original), bits=4, calibration=[x])
    assert compute_relative_error(model(x), original(x)) < 0.04


@pytest.mark.parametrize("make_model", [tiny_models.llama, tiny_models.gpt2, make_mixtral])
def test_language_model_calibrates_itself(make_model, device):
    original, tokens = make_model().to(device), tiny_models.tokens().to(device)
    random_state = torch.get_rng_state()
    model = qx.quantize_model(copy.deepcopy(original).train(), bits=4)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules()) and all(p.grad is None for p in model.parameters())
    notes = {note for name, note in get_notes(model).items() if ".0." in name}
    assert notes == {"calibrated on text that it sampled"}
    assert compute_relative_error(model.eval()(tokens).logits.cpu(), original(tokens).logits.cpu()) < 0.15


@torch.no_grad()
def test_result_is_reproducible_and_equals_conversion_from_int8():
    original = tiny_models.llama()
    with torch.inference_mode():
        expected = qx.quantize_model(copy.deepcopy(original), bits=4)
    torch.manual_seed(1)
    actual = qx.quantize_model(original)
    four_bit.convert_int8_to_four_bits(actual, QuantizationOptions(bits=4))
    assert get_notes(actual) == get_notes(expected)
    assert torch.equal(actual(tiny_models.tokens()).logits, expected(tiny_models.tokens()).logits)


def test_model_that_cannot_sample_is_rounded_without_calibration():
    model = tiny_models.llama()
    model.register_forward_pre_hook(lambda _, args, kwargs: kwargs["pixel_values"], with_kwargs=True)
    with pytest.warns(UserWarning, match="could not sample.*pixel_values"):
        qx.quantize_model(model, bits=4)
    assert get_notes(model)["model.layers.0.mlp.up_proj"] == "rounded without calibration"


@pytest.mark.parametrize("index", [0, 1])
def test_most_sensitive_layer_stays_int8_within_the_size_budget(index):
    config = transformers.LlamaConfig(
        vocab_size=100, hidden_size=512, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=2, head_dim=32
    )
    model = transformers.LlamaForCausalLM(config)
    model.lm_head.weight = model.model.embed_tokens.weight
    for layer in (
        model.model.layers[1 - index].self_attn.o_proj,
        *(block.mlp.down_proj for block in model.model.layers),
    ):
        layer.weight.data *= 1e-3
    weight_count = sum(parameter.numel() for parameter in model.model.layers.parameters())
    qx.quantize_model(model, bits=4)
    kept = [entry for entry in qx.report(model).layers if "sensitive" in (entry.note or "")]
    assert kept and all(
        e.name.startswith(f"model.layers.{index}.self_attn.") and e.scheme.startswith("W8") for e in kept
    )
    assert sum(tensor.numel() * tensor.dtype.itemsize for tensor in model.model.layers.state_dict().values()) <= (
        4.5 / 8 * weight_count + 4 * 4 * 512
    )


def test_without_calibration_small_columns_keep_their_accuracy():
    """Trained layers have small weights where their input has large features."""
    layer, scales = nn.Linear(128, 64, bias=False), torch.ones(128).index_fill(0, torch.arange(0, 128, 16), 6)
    layer.weight.data /= scales
    x = torch.randn(50, 128) * scales
    assert compute_relative_error(qx.QLinear.from_float(layer, bits=4)(x), layer(x)) < 0.11


def test_without_calibration_attention_projections_share_their_factors():
    attention = qx.quantize_model(tiny_models.bert(), bits=4).bert.encoder.layer[0].attention.self
    assert attention.query.weight.input_factors is attention.value.weight.input_factors is not None


def test_model_on_the_meta_device():
    with torch.device("meta"):
        model = qx.quantize_model(tiny_models.llama(), bits=4)
    assert model.model.layers[0].mlp.up_proj.weight.quantized.format.bits == 4


def test_layers_with_one_input_share_their_factors(tmp_path, device):
    model = qx.quantize_model(tiny_models.llama(), bits=4)
    qx.save_model(model, tmp_path / "model.safetensors")
    loaded = qx.load_model(tiny_models.llama(), tmp_path / "model.safetensors").to(device)
    for candidate in (model, loaded, copy.deepcopy(model)):
        for names in ([f"self_attn.{name}_proj" for name in "qkv"], ["mlp.gate_proj", "mlp.up_proj"]):
            first, *others = get_factors(candidate, names)
            assert all(other is first for other in others)
            assert 0 < first.cpu().min() < first.cpu().max() == 1
    mlp, other_mlp = (layer.mlp for layer in model.model.layers)
    expected = mlp.up_proj.dequantize()
    mlp.gate_proj.load_state_dict(other_mlp.gate_proj.state_dict())
    assert torch.equal(mlp.up_proj.dequantize(), expected)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"bits": 4}, 0.15),
        ({"bits": 4, "group_size": 32, "activations": "float"}, 0.15),
        ({"bits": 4, "group_size": 128}, 0.15),
        ({"group_size": 64}, 0.02),
        ({"group_size": 32, "rotate": False}, 0.02),
    ],
)
def test_format_round_trips_with_experts_and_embeddings(options, tolerance, tmp_path, device):
    original, tokens = make_mixtral().to(device), tiny_models.tokens().to(device)
    model = qx.quantize_model(copy.deepcopy(original), **options)
    assert all(entry.reason is None for entry in qx.report(model).layers)
    expected = model(tokens).logits.cpu()
    assert compute_relative_error(expected, original(tokens).logits.cpu()) < tolerance
    qx.save_model(model, tmp_path / "model.safetensors")
    loaded = qx.load_model(make_mixtral().to(device), tmp_path / "model.safetensors")
    other = qx.quantize_model(make_mixtral().to(device))
    other.load_state_dict(model.state_dict())
    assert torch.equal(loaded(tokens).logits.cpu(), expected) and torch.equal(other(tokens).logits.cpu(), expected)
    assert compute_relative_error(qx.dequantize_model(model)(tokens).logits.cpu(), expected) < 0.02
