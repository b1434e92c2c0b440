import json
import random
from pathlib import Path

import pytest
import safetensors.torch
import torch
from compressed_tensors import ModelCompressor, QuantizationConfig
from compressed_tensors.quantization import apply_quantization_config
from support import tiny_models
from support.graphs import convert_with_pt2e, make_quantizer
from support.oracle import compute_relative_error, is_bitwise_equal
from support.tiny_models import tokens
from torch import nn

from torch_qlinear_xpu import QLinear, load_model, lower, quantize_model, save_model
from torch_qlinear_xpu.checkpoints import native_format


def mlp(width=16):
    return nn.Sequential(nn.Linear(32, width), nn.LayerNorm(width), nn.Linear(width, 8))


@pytest.fixture
def path(tmp_path):
    save_model(quantize_model(mlp()), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def assert_refused(model, path, message):
    before = {name: (type(module), dict(module._parameters)) for name, module in model.named_modules()}
    with pytest.raises(ValueError, match=message):
        load_model(model, path)
    assert before == {name: (type(module), dict(module._parameters)) for name, module in model.named_modules()}


@pytest.mark.parametrize("build", tiny_models.ALL)
@pytest.mark.parametrize(("target", "dtype"), [("meta", torch.float32), ("cpu", torch.bfloat16)])
def test_round_trip_gives_the_same_bits(build, target, dtype, path):
    model = quantize_model(build().to(dtype), calibration=[tokens()], static=target == "cpu")
    save_model(model, path)
    with torch.device(target):
        fresh = build().train()
    assert is_bitwise_equal(load_model(fresh, path)(tokens())[0], model(tokens())[0])


def test_round_trip_of_attention_and_shared_layers(path):
    def build():
        block = nn.TransformerEncoderLayer(64, 2, 64).eval()
        return nn.Sequential(block, block)

    model, x = quantize_model(build(), skip="linear1"), torch.randn(3, 2, 64)
    save_model(model, path)
    assert is_bitwise_equal(load_model(build(), path)(x), model(x))


def test_a_loaded_model_does_not_depend_on_its_file(path):
    model, x = load_model(mlp(), path), torch.randn(3, 32)
    before = model(x)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert is_bitwise_equal(model(x), before)


def test_state_dict_goes_through_safetensors():
    model, fresh, x = quantize_model(mlp()), quantize_model(mlp()), torch.full((3, 32), 0.5)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert is_bitwise_equal(fresh(x), model(x))


def test_files_that_cannot_be_loaded(path):
    good = path.read_bytes()
    assert_refused(mlp(24), path, r"0.weight_int8 is torch.int8 \[16, 32\]; accepted: torch.int8 \[24, 32\]")
    assert_refused(mlp()[:2], path, "checkpoint has tensor '2.bias'")
    assert_refused(mlp().append(nn.Linear(8, 8)), path, "missing tensor '3.weight'")
    path.write_bytes(good[:-5])
    assert_refused(mlp(), path, "truncated")
    path.write_bytes(good.replace(b'"torch_qlinear_xpu":"2"', b'"torch_qlinear_xpu":"3"'))
    assert_refused(mlp(), path, "format version 3, newer than 2")
    torch.save(mlp().state_dict(), path)
    assert_refused(mlp(), path, "not a safetensors file")
    safetensors.torch.save_file(mlp().state_dict(), path)
    assert_refused(mlp(), path, "not written by save_model")


def test_any_flipped_bit_is_noticed(path):
    good, choose = path.read_bytes(), random.Random(0).randrange
    for _ in range(300):
        damaged = bytearray(good)
        damaged[choose(len(good))] ^= 1 << choose(8)
        path.write_bytes(damaged)
        assert_refused(mlp(), path, "cannot load")


@pytest.mark.parametrize(("name", "message"), [(".", "a directory; accepted"), ("absent/model", "does not exist")])
def test_unusable_save_path_is_refused(tmp_path, name, message):
    with pytest.raises(OSError, match=message):
        save_model(quantize_model(mlp()), tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def fail_midway(file, tensors, metadata):
        Path(file).write_bytes(b"half")
        raise OSError("no space")

    before = path.read_bytes()
    monkeypatch.setattr(native_format, "write_safetensors", fail_midway)
    with pytest.raises(OSError, match="no space"):
        save_model(quantize_model(mlp()), path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_target_compiled", [False, True])
def test_compile_wrappers_do_not_change_names(path, is_nested, is_target_compiled):
    def wrap(model):
        if is_nested:
            model[0] = torch.compile(model[0], backend="eager")
        return model if is_nested else torch.compile(model, backend="eager")

    model, target, x = quantize_model(mlp()), mlp(), torch.randn(3, 32)
    expected = model(x)
    save_model(wrap(model), path)
    assert is_bitwise_equal(load_model(wrap(target) if is_target_compiled else target, path)(x), expected)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("initial", ["absent", None, torch.zeros(2), torch.zeros(9, dtype=torch.int64)])
def test_buffers_that_changed_after_construction_load(path, persistent, initial):
    model, target = quantize_model(mlp()), mlp()
    model.register_buffer("cache", torch.randn(5, 2), persistent)
    if not isinstance(initial, str):
        target.register_buffer("cache", initial, persistent)
    save_model(model, path)
    load_model(target, path)
    assert torch.equal(target.cache, model.cache) and target.state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: [t], lambda t: {"a": (t,)}])
def test_tensor_attribute_left_on_meta_is_refused(path, wrap):
    with torch.device("meta"):
        model = mlp()
        model[1].table = wrap(torch.ones(3))
    assert_refused(model, path, "1.table is on the meta device")


def test_loads_across_inference_mode(path):
    with torch.inference_mode():
        model = load_model(mlp(), path)
    source, x = quantize_model(mlp()), torch.randn(3, 32, requires_grad=True)
    model.load_state_dict(source.state_dict())
    assert is_bitwise_equal(*(torch.autograd.grad(m(x).square().sum(), x)[0] for m in (model, source)))


def test_lowered_modules_load_only_with_equal_activation_scales(path):
    float_model, x = mlp().eval(), torch.randn(4, 32)
    source, same, other = (
        lower(convert_with_pt2e(float_model, (scale * x,), make_quantizer("static"))) for scale in (1, 1, 3)
    )
    next(buffer for buffer in same.buffers() if buffer.dtype == torch.float32).mul_(2)
    save_model(source, path)
    with torch.no_grad():
        assert is_bitwise_equal(load_model(same, path)(x), source(x))
    assert_refused(other, path, "other activation scales")


def write_compressed(directory, activations, shard_size):
    """Has compressed-tensors quantize and write a model. Returns the logits of its own simulation."""
    model = tiny_models.llama()
    group = {"targets": ["Linear"], "weights": {"strategy": "channel"}, "input_activations": activations}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"]))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        layer.weight_scale.data = layer.weight.data.abs().amax(1, keepdim=True) / 127
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.04)
            layer.input_zero_point.data.fill_(-9)
    logits = model(tokens()).logits
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory, max_shard_size=shard_size)
    compressor.update_config(directory)
    return logits


@pytest.mark.parametrize(
    ("activations", "shard_size", "target"),
    [
        ({"strategy": "token", "dynamic": True}, "1GB", "cpu"),
        ({"strategy": "tensor", "symmetric": False}, "40KB", "meta"),
    ],
)
def test_compressed_tensors(tmp_path, activations, shard_size, target):
    expected = write_compressed(tmp_path, activations, shard_size)
    with torch.device(target):
        model = tiny_models.llama()
    assert compute_relative_error(load_model(model, tmp_path)(tokens()).logits, expected) < 0.01
    saved = {k: v for file in tmp_path.glob("*.safetensors") for k, v in safetensors.torch.load_file(file).items()}
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QLinear)}
    assert len(layers) == 14
    assert all(
        torch.equal(layer.state_dict()["weight_int8"], saved[f"{name}.weight"]) for name, layer in layers.items()
    )

    config = json.loads((tmp_path / "config.json").read_text())
    next(iter(config["quantization_config"]["config_groups"].values()))["weights"]["num_bits"] = 3
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert_refused(tiny_models.llama(), tmp_path, "num_bits")
