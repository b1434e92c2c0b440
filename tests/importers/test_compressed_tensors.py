import json

import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from support import tiny_models
from support.oracle import compute_relative_error

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.checkpoints.importers import get_importer

DYNAMIC = {"strategy": "token", "dynamic": True}
STATIC = {"strategy": "tensor"}
FP8 = {"type": "float"}
GROUPS = {"strategy": "group", "group_size": 32}
# name: (weights, input_activations, the start of our scheme)
SCHEMES = {
    "W8A8": ({"strategy": "channel"}, DYNAMIC, "W8A8 per-row"),
    "W8A8 asymmetric": ({"strategy": "tensor", "symmetric": False}, STATIC, "W8A8 static"),
    "W8A16": ({"strategy": "channel"}, None, "W8A16"),
    "W8A16 groups": (GROUPS | {"symmetric": False}, None, "W8A8 group-32"),
    "W4A16": (GROUPS | {"num_bits": 4}, None, "W4A8 group-32"),
    "W4A16 asymmetric": (GROUPS | {"num_bits": 4, "symmetric": False}, None, "W4A8 group-32"),
    "W4A16 channel": ({"num_bits": 4, "strategy": "channel", "symmetric": False}, None, "W4A8"),
    "W4A8": (GROUPS | {"num_bits": 4}, DYNAMIC, "W4A8 group-32"),
    "FP8 tensor": (FP8 | {"strategy": "tensor"}, FP8 | STATIC, "WF8A16"),
    "FP8 channel": (FP8 | {"strategy": "channel"}, FP8 | DYNAMIC, "WF8A16"),
    "FP8 block": (FP8 | {"strategy": "block", "block_structure": [16, 32]}, None, "WF8A16 group-32"),
}


def write_checkpoint(directory, scheme_name):
    """Returns the float model with the weights that compressed-tensors decodes from what it wrote."""
    weights, inputs, _ = SCHEMES[scheme_name]
    model = tiny_models.llama()
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"]))
    step = 0.1 / (448 if weights.get("type") else 2 ** (weights.get("num_bits", 8) - 1))
    for name, tensor in model.state_dict().items():
        if name.endswith("weight_scale"):
            tensor.uniform_(step / 2, step)
        elif name.endswith("weight_zero_point") and not weights.get("symmetric", True):
            tensor.random_(-3, 4)
        elif name.endswith("input_scale"):
            tensor.fill_(0.02 if "down_proj" not in name else 0.002)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory)
    compressor.update_config(directory)
    compressor.decompress_model(model)
    decoded = tiny_models.llama()
    assert not decoded.load_state_dict(model.state_dict(), strict=False).missing_keys
    for name, layer in model.named_modules():
        if inputs == STATIC and hasattr(layer, "input_scale"):  # the checkpoint prescribes this rounding of the input
            decoded.get_submodule(name).register_forward_pre_hook(
                lambda _, args, scale=layer.input_scale: (args[0] / scale).round().clamp(-128, 127) * scale
            )
    return decoded


@pytest.mark.parametrize("scheme_name", SCHEMES)
def test_weights_equal_the_producers_decoding(tmp_path, scheme_name, device):
    expected = write_checkpoint(tmp_path, scheme_name)
    model = qx.load_model(tiny_models.llama().to(device), tmp_path)
    entries = [entry for entry in qx.report(model).layers if entry.reason is None]
    assert len(entries) == 14
    for entry in entries:
        assert entry.scheme.startswith(SCHEMES[scheme_name][2])
        assert torch.equal(
            model.get_submodule(entry.name).dequantize().cpu(), expected.get_submodule(entry.name).weight
        )
    logits = model(tiny_models.tokens().to(device)).logits
    assert compute_relative_error(logits.cpu(), expected(tiny_models.tokens()).logits) < 0.03


@pytest.mark.parametrize(
    ("scheme_name", "path", "value", "message"),
    [
        ("W8A8", "weights.symmetric", False, "weight_zero_point is missing.*symmetric: false"),
        ("W4A16 asymmetric", "weights.symmetric", True, "weight_zero_point is stored.*symmetric: true"),
        ("W8A8 asymmetric", "input_activations.dynamic", True, "input_scale is stored.*dynamic: true"),
        ("W8A8 asymmetric", "input_activations.symmetric", False, "input_zero_point is missing"),
        ("W8A8", "input_activations", STATIC, "input_scale is missing"),
        ("W8A8", "output_activations", STATIC, "output_activations"),
        ("W8A8", "weights.num_bits", 4, "values outside -8 to 7"),
        ("W8A8", "weights.strategy", "tensor", "weight_scale is"),
        ("W4A16", "weights.group_size", 64, "weight_scale is"),
        ("W4A16", "weights.actorder", "group", "weight_g_idx is missing"),
        ("W4A16", "format", "nvfp4-pack-quantized", "'nvfp4-pack-quantized'.*float checkpoint"),
    ],
)
def test_unsupported_or_inconsistent_checkpoint_is_refused(tmp_path, scheme_name, path, value, message):
    write_checkpoint(tmp_path, scheme_name)
    config = json.loads((tmp_path / "config.json").read_text())
    (settings,) = config["quantization_config"]["config_groups"].values()
    parent, _, key = path.rpartition(".")
    (settings[parent] if parent else settings)[key] = value
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        qx.load_model(tiny_models.llama(), tmp_path)


def test_uncalibrated_input_scale_is_refused():
    group = {"targets": ["Linear"], "weights": {"strategy": "tensor"}, "input_activations": STATIC}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": group}}
    tensors = {"weight": torch.ones(8, 32).char(), "weight_scale": torch.ones(1), "input_scale": torch.zeros(1)}
    with pytest.raises(ValueError, match="input_scale is 0.0; accepted"):
        get_importer(config).import_weight("layer", tensors, (8, 32))


def test_most_specific_target_selects_the_scheme(tmp_path):
    expected = write_checkpoint(tmp_path, "W4A16")
    config = transformers.AutoConfig.from_pretrained(tmp_path).quantization_config
    (group,) = config["config_groups"].values()
    other = group | {"weights": group["weights"] | {"num_bits": 8}}
    importer = get_importer(config | {"config_groups": {"a": other, "b": group | {"targets": ["re:.*up_proj"]}}})
    name, saved = "model.layers.0.mlp.up_proj", safetensors.torch.load_file(tmp_path / "model.safetensors")
    tensors = {key: saved[f"{name}.{key}"] for key in importer.tensor_keys if f"{name}.{key}" in saved}
    assert torch.equal(
        importer.import_weight(name, tensors, (128, 64)).dequantize(), expected.get_submodule(name).weight
    )
    with pytest.raises(ValueError, match="weight_packed is"):
        importer.import_weight("model.layers.0.mlp.gate_proj", tensors, (128, 64))


def test_fp8_method_with_partial_blocks():
    values, scales = torch.randn(130, 200).to(torch.float8_e4m3fn), torch.rand(2, 2)
    importer = get_importer({"quant_method": "fp8", "weight_block_size": [128, 128]})
    weight = importer.import_weight("layer", {"weight": values, "weight_scale_inv": scales}, values.shape)
    assert torch.equal(weight.dequantize(), values.float() * scales.kron(torch.ones(128, 128))[:130, :200])
