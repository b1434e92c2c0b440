"""This package's `from_pretrained`, and the `quantize` command."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from support import tiny_models
from support.imported_checkpoints import write_imported_checkpoint
from support.oracle import compute_relative_error
from support.pretrained import (
    assert_same_weights,
    editing_config,
    get_quantized_names,
    make_dit,
    make_gpt_neox,
    make_mixtral,
    make_untied_llama,
    run_model,
)

import torch_qlinear_xpu as qx

VERSION_1 = Path(__file__).parents[1] / "compatibility/version_1"


@pytest.mark.parametrize("make_model", [tiny_models.bert, make_dit])
def test_float_then_saved_directory(tmp_path, device, make_model):
    (source := make_model()).save_pretrained(tmp_path)
    model = qx.from_pretrained(tmp_path, activations="float", device_map=device)
    assert type(model) is type(source) and not model.training and model.device.type == device
    assert_same_weights(model, qx.quantize_model(source.to(device), activations="float"))
    model.save_pretrained(tmp_path)
    assert_same_weights(qx.from_pretrained(tmp_path, type(source), activations="float"), model)
    with pytest.raises(ValueError, match="bits is 4, but .* bits=8"):
        qx.from_pretrained(tmp_path, bits=4)


@pytest.mark.parametrize(("options", "group_size"), [({"group_size": 32}, 32), ({"bits": 4}, 64)])
@pytest.mark.parametrize("make_model", [tiny_models.bert, make_dit])
def test_group_size_is_compared_with_the_saved_weights(tmp_path, make_model, options, group_size):
    (model := qx.quantize_model(make_model(), **options)).save_pretrained(tmp_path)
    assert_same_weights(qx.from_pretrained(tmp_path, group_size=group_size), model)
    with pytest.raises(ValueError, match=f"group_size is 128, but .* group_size={group_size}"):
        qx.from_pretrained(tmp_path, group_size=128)


def test_skip_may_be_a_tuple_on_reloading(tmp_path):
    tiny_models.llama().save_pretrained(tmp_path)
    (model := qx.from_pretrained(tmp_path, skip=("mlp",))).save_pretrained(tmp_path)
    assert_same_weights(qx.from_pretrained(tmp_path, skip=("mlp",)), model)


def test_load_model_refers_a_diffusers_directory_to_from_pretrained(tmp_path):
    qx.quantize_model(make_dit()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="use from_pretrained"):
        qx.load_model(make_dit(), tmp_path)


@pytest.mark.parametrize("calibration", ["Some text.", ["Some text."]])
def test_untokenized_calibration_text_is_refused(calibration):
    with pytest.raises(TypeError, match="calibration has the string 'Some text.'; accepted"):
        qx.quantize_model(tiny_models.llama(), calibration=calibration)


@pytest.mark.parametrize("is_saved_quantized", [False, True])
def test_library_options_and_generation_settings_are_kept(tmp_path, is_saved_quantized):
    source = qx.quantize_model(tiny_models.llama()) if is_saved_quantized else tiny_models.llama()
    source.generation_config.eos_token_id = [2, 7, 9]
    source.save_pretrained(tmp_path / "inner")
    options = {"subfolder": "inner", "dtype": torch.bfloat16, "attn_implementation": "eager", "rms_norm_eps": 0.5}
    for model_class in (None, transformers.AutoModelForCausalLM):
        model = qx.from_pretrained(tmp_path, model_class, **options)
        assert model.generation_config.eos_token_id == [2, 7, 9] and model.lm_head.weight.dtype == torch.bfloat16
        assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)


@pytest.mark.parametrize("load", [qx.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained])
@torch.no_grad()
def test_directory_of_format_version_1_is_recovered(tmp_path, device, load):
    expected = safetensors.torch.load_file(VERSION_1 / "expected.safetensors")
    model = load(VERSION_1 / "pretrained", device_map=device)
    assert compute_relative_error(model(expected["tokens"].to(device)).logits.cpu(), expected["logits"]) < 1e-5
    model.save_pretrained(tmp_path)
    assert_same_weights(load(tmp_path), model)


@pytest.mark.parametrize("make_model", [tiny_models.llama, make_gpt_neox, make_mixtral])
@pytest.mark.parametrize("method", ["compressed-tensors", "gptq", "awq"])
def test_imported_checkpoint_with_renamed_and_stacked_tensors(tmp_path, device, make_model, method):
    expected = write_imported_checkpoint(tmp_path, make_model(), method)
    with torch.device("meta"):
        skeleton = make_model()
    for model in (qx.load_model(skeleton, tmp_path), qx.from_pretrained(tmp_path, embeddings=False)):
        assert len(get_quantized_names(model)) >= 8
        for name, parameter in expected.named_parameters():
            assert torch.equal(model.get_parameter(name).contiguous(), parameter), name

    model = qx.from_pretrained(tmp_path, device_map=device)
    assert isinstance(model.get_output_embeddings(), qx.QLinear)
    assert compute_relative_error(run_model(model, device), run_model(expected)) < 0.03
    with pytest.raises(ValueError, match="group_size is 64, but"):
        qx.from_pretrained(tmp_path, group_size=64)
    model.save_pretrained(tmp_path)
    assert_same_weights(qx.from_pretrained(tmp_path), model)


def test_load_model_reads_directory_into_plain_module(tmp_path):
    expected = write_imported_checkpoint(tmp_path, make_untied_llama(), "compressed-tensors")
    module = torch.nn.ModuleDict(dict(make_untied_llama().named_children()))
    qx.load_model(module, tmp_path)
    assert len(get_quantized_names(module)) == 14
    assert all(torch.equal(module.get_parameter(name).contiguous(), p) for name, p in expected.named_parameters())


def test_load_model_reads_saved_directory_and_refuses_other_architecture(tmp_path):
    (source := qx.quantize_model(tiny_models.llama())).save_pretrained(tmp_path)
    assert_same_weights(qx.load_model(tiny_models.llama(), tmp_path), source)
    with pytest.raises(ValueError, match="cannot load"):
        qx.load_model(other := make_untied_llama(), tmp_path)
    assert not get_quantized_names(other)


def edit_config(edit):
    def apply(directory):
        with editing_config(directory) as config:
            edit(config)

    return apply


def truncate_weights(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


DIRECTORY_FAULTS = {
    "truncated or damaged": truncate_weights,
    "has no config.json": lambda directory: (directory / "config.json").unlink(),
    "no file named model.safetensors": lambda directory: (directory / "model.safetensors").unlink(),
    "architecture .'Missing'.": edit_config(lambda config: config.update(architectures=["Missing"])),
    "'bitsandbytes'": edit_config(lambda config: config.update(quantization_config={"quant_method": "bitsandbytes"})),
    "accepted: a JSON object": edit_config(lambda config: config.update(quantization_config="gptq")),
    "is quantized, but config.json": edit_config(lambda config: config.pop("quantization_config")),
    "has no quantized weight": edit_config(
        lambda config: config.update(quantization_config={"quant_method": "qlinear_xpu", "format_version": 2})
    ),
}


@pytest.mark.parametrize("message", DIRECTORY_FAULTS)
def test_faulty_directory_is_refused(tmp_path, message):
    write_imported_checkpoint(tmp_path, tiny_models.llama(), "gptq")
    DIRECTORY_FAULTS[message](tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        qx.from_pretrained(tmp_path)


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["torch_qlinear_xpu", *map(str, arguments)])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module("torch_qlinear_xpu", run_name="__main__")
    return exit_info.value.code


@pytest.mark.parametrize(("seconds", "expected"), [("1500000000", "2147483"), ("30", "30")])
def test_commands_limit_the_hub_timeout(monkeypatch, seconds, expected):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", seconds)
    assert run_command(monkeypatch, "--help") == 0
    assert os.environ["HF_HUB_ETAG_TIMEOUT"] == expected


@pytest.mark.parametrize("make_model", [tiny_models.llama, make_dit])
def test_quantize_command(tmp_path, monkeypatch, capsys, make_model):
    (model := make_model()).save_pretrained(tmp_path / "float")
    assert run_command(monkeypatch, "quantize", tmp_path / "float", tmp_path / "int8") == 0
    output = capsys.readouterr().out
    assert "MB" in output and ("not measured" if make_model is make_dit else "KL") in output
    assert_same_weights(qx.from_pretrained(tmp_path / "int8"), qx.quantize_model(model))
    assert json.loads((tmp_path / "int8/config.json").read_text())["quantization_config"]["optimize"]
    assert "is not empty" in run_command(monkeypatch, "quantize", tmp_path / "float", tmp_path / "float")
    assert "cannot quantize" in run_command(monkeypatch, "quantize", tmp_path, tmp_path / "other")


def test_quantize_command_keeps_tokenizer_of_hub_model(tmp_path, monkeypatch, capsys):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert run_command(monkeypatch, "quantize", name, tmp_path) == 0
    ratio, distance = re.search(r"([\d.]+)x that of float32.*cosine (\S+)", capsys.readouterr().out, re.S).groups()
    assert float(ratio) <= 0.27 and 0 < float(distance) < 2e-3
    expected, actual = (transformers.AutoTokenizer.from_pretrained(source)("A ferry.") for source in (name, tmp_path))
    assert actual == expected
