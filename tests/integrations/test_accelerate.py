"""Device maps and offloading."""

import copy

import accelerate
import pytest
import torch
import transformers
from support import tiny_models
from support.pretrained import (
    assert_same_weights,
    get_quantized_names,
    make_dit,
    make_gpt2_with_outlier_gain,
    make_mixtral,
    run_model,
)

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.weight import QuantizedWeight

MODELS = [tiny_models.llama, make_gpt2_with_outlier_gain, make_mixtral, make_dit]
OFFLOADERS = {
    "cpu": lambda model, _, device: accelerate.cpu_offload(model, device, offload_buffers=True),
    "disk": lambda model, directory, device: accelerate.disk_offload(model, directory, device),
}


def make_device_map(model, device):
    """Everything on disk but the last module with parameters."""
    names = [name for name, child in model.named_children() if list(child.parameters())]
    own_parameters = [name for name, _ in model.named_parameters(recurse=False)]
    return (
        dict.fromkeys(names[:-1], "disk")
        | {names[-1]: device}
        | dict.fromkeys(own_parameters, "cpu" if device == "disk" else device)
    )


def count_offloaded_weights(model):
    return sum(model.get_parameter(name).is_meta for name in get_quantized_names(model))


@pytest.mark.parametrize("make_model", MODELS)
@pytest.mark.parametrize("offloader", OFFLOADERS)
@pytest.mark.parametrize("is_offloaded_first", [False, True])
def test_offloaded_model_runs_and_saves(tmp_path, monkeypatch, device, make_model, offloader, is_offloaded_first):
    model = make_model()
    expected_model = qx.quantize_model(copy.deepcopy(model))
    steps = [qx.quantize_model, lambda model: OFFLOADERS[offloader](model, tmp_path / "offload", device)]
    for step in steps[:: -1 if is_offloaded_first else 1]:
        step(model)
    expected = run_model(expected_model.to(device), device)
    with monkeypatch.context() as patch:
        patch.delattr(QuantizedWeight, "from_state")  # a forward call must not repack
        assert all(torch.equal(run_model(model, device), expected) for _ in range(2))
    assert count_offloaded_weights(model) == len(get_quantized_names(expected_model))

    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(type(model).from_pretrained(tmp_path / "saved"), expected_model)
    assert torch.equal(run_model(model, device), expected)
    expected = run_model(qx.dequantize_model(expected_model.cpu()).to(device), device)
    assert torch.equal(run_model(qx.dequantize_model(model), device), expected)


@pytest.mark.parametrize("offloader", OFFLOADERS)
def test_removing_hooks_restores_weights(tmp_path, device, offloader):
    model = qx.quantize_model(make_dit())
    expected = run_model(model)
    accelerate.hooks.remove_hook_from_module(OFFLOADERS[offloader](model, tmp_path, device), recurse=True)
    assert count_offloaded_weights(model) == 0 and torch.equal(run_model(model), expected)


@pytest.mark.filterwarnings("ignore:The following device_map keys")  # accelerate requires, and warns of, parameter keys
@pytest.mark.parametrize("make_model", MODELS)
@pytest.mark.parametrize("source", ["float", "quantized", "float, converted after loading"])
def test_from_pretrained_with_disk_in_device_map(tmp_path, device, make_model, source):
    model = make_model()
    expected_model = qx.quantize_model(copy.deepcopy(model))
    (expected_model if source == "quantized" else model).save_pretrained(tmp_path)
    options = {"quantization_config": qx.QLinearConfig()} if source == "float" else {}
    # The libraries cannot split tied float weights between a device and the disk.
    device_map = make_device_map(model, "disk" if "after" in source else device)
    loaded = type(model).from_pretrained(
        tmp_path, device_map=device_map, offload_folder=tmp_path / "offload", **options
    )
    if source == "float, converted after loading":
        qx.quantize_model(loaded)
    assert count_offloaded_weights(loaded) > 0
    device = "cpu" if "after" in source else device
    assert torch.equal(run_model(loaded, device), run_model(expected_model.to(device), device))


def test_automatic_device_map_uses_quantized_sizes(tmp_path):
    (model := tiny_models.llama()).save_pretrained(tmp_path)
    max_memory = {"cpu": qx.report(model).total_bytes // 2}
    options = {"device_map": "auto", "max_memory": max_memory, "quantization_config": qx.QLinearConfig()}
    assert count_offloaded_weights(type(model).from_pretrained(tmp_path, **options)) == 0
    assert "disk" in accelerate.infer_auto_device_map(model, max_memory).values()
    assert accelerate.infer_auto_device_map(qx.quantize_model(model), max_memory) == {"": "cpu"}
    sizes = accelerate.utils.compute_module_sizes(model)
    assert sizes["model.layers"] == qx.report(model.model.layers).total_bytes


@pytest.mark.parametrize("make_model", [tiny_models.llama, make_mixtral])
@pytest.mark.parametrize("is_skeleton_quantized", [False, True])
@pytest.mark.parametrize("has_disk", [False, True])
def test_load_checkpoint_and_dispatch(tmp_path, device, make_model, is_skeleton_quantized, has_disk):
    model = qx.quantize_model(make_model())
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    with accelerate.init_empty_weights():
        skeleton = make_model()
    skeleton.tie_weights()
    skeleton = qx.quantize_model(skeleton) if is_skeleton_quantized else skeleton
    device_map = make_device_map(model, device) if has_disk else {"": device}
    accelerate.load_checkpoint_and_dispatch(skeleton, str(tmp_path), device_map, offload_folder=tmp_path / "offload")
    assert torch.equal(run_model(skeleton, device), run_model(model.to(device), device))
    assert (count_offloaded_weights(skeleton) > 0) == has_disk


@pytest.mark.parametrize("offload_type", ["block_level", "leaf_level"])
def test_diffusers_group_offloading(device, offload_type):
    model = qx.quantize_model(make_dit())
    expected = run_model(copy.deepcopy(model).to(device), device)
    model.enable_group_offload(torch.device(device), offload_type=offload_type, num_blocks_per_group=1)
    assert all(torch.equal(run_model(model, device), expected) for _ in range(2))


def test_generate_with_offloading(tmp_path):
    model = qx.quantize_model(tiny_models.llama())
    config = transformers.GenerationConfig(max_new_tokens=3, pad_token_id=0)
    expected = model.generate(tiny_models.tokens(), config)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, device_map={"model": "disk", "lm_head": "cpu"})
    assert torch.equal(loaded.generate(tiny_models.tokens(), config), expected)
