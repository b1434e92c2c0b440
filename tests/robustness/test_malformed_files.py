"""One explicit case for each kind of fault that the file fuzzer looks for."""

import json
import struct

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import tiny_models
from support.gguf_files import WIDTH, write_gguf_file
from support.imported_checkpoints import write_imported_checkpoint
from support.pretrained import editing_config, make_mixtral
from torch import nn

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.checkpoints.importers import get_importer
from torch_qlinear_xpu.checkpoints.native_format import compute_checksum
from torch_qlinear_xpu.checkpoints.safetensors_file import read_safetensors, write_safetensors


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"aliases": 3}, r"description\['aliases'\] is 3; accepted: a JSON object"),
        ({"aliases": {"a": "b"}}, "missing tensor 'b', for which it has an alias"),
        ({"training": [[]]}, r"description\['training'\]\[0\] is \[\]; accepted: a string"),
        ({"layers": {"": "float8_e5m2"}}, "is 'float8_e5m2'; accepted: 'float32'"),
    ],
)
def test_malformed_description_is_refused(tmp_path, changes, message):
    qx.save_model(qx.quantize_model(nn.Linear(32, 8)), tmp_path / "valid")
    tensors, metadata = read_safetensors(tmp_path / "valid")
    text = json.dumps(json.loads(metadata["description"]) | changes)
    metadata |= {"description": text, "crc32": compute_checksum(tensors, f"2 {text}")}
    write_safetensors(tmp_path / "malformed", tensors, metadata)
    with pytest.raises(ValueError, match=message):
        qx.load_model(nn.Linear(32, 8), tmp_path / "malformed")


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000; accepted: 0 to 1024"),
        ({"text_config": {"n_layer": 10**9}}, "text_config.n_layer is 1000000000"),
        ({"vocab_size": 2**63}, "vocab_size is 9223372036854775808; accepted"),
        ({"hidden_size": -64}, "hidden_size is -64; accepted"),
        ({"vocab_size": 2**31 - 1}, r"embed_tokens.weight.* \[100, 64\]; accepted.* \[2147483647, 64\]"),
        ({"num_key_value_heads": 0}, "division by zero: num_key_value_heads is 0$"),
        ({"hidden_size": "64"}, "'hidden_size' expected int"),
        ({"hidden_act": "SILU"}, "hidden_act is 'SILU'; accepted"),
        ({"dtype": "int8"}, "dtype is 'int8'; accepted: 'float32'"),
        ({"quantization_config": ""}, "quantization_config is ''; accepted: a JSON object"),
        ({"architectures": 3}, "architectures is 3; accepted: a JSON array"),
        ({"model_type": []}, r"model_type is \[\]; accepted: a string"),
    ],
)
def test_malformed_config_is_refused(tmp_path, is_quantized, changes, message):
    (qx.quantize_model(tiny_models.llama()) if is_quantized else tiny_models.llama()).save_pretrained(tmp_path)
    with editing_config(tmp_path) as config:
        config |= changes
    with pytest.raises(ValueError, match=f"^cannot load {tmp_path}: (?!cannot load).*{message}"):
        qx.from_pretrained(tmp_path)


def test_layer_count_is_refused_by_the_loader_of_transformers(tmp_path):
    qx.quantize_model(tiny_models.llama()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="num_hidden_layers is 1025"):
        transformers.AutoModel.from_pretrained(tmp_path, num_hidden_layers=1025)


def test_mismatched_sizes_can_still_be_ignored(tmp_path):
    tiny_models.llama().save_pretrained(tmp_path)
    assert qx.from_pretrained(tmp_path, vocab_size=50, ignore_mismatched_sizes=True).lm_head.weight.shape == (50, 64)


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("config.json", "7", "config.json is 7; accepted: a JSON object"),
        ("config.json", '{"a": 1,\n}', "config.json is not valid JSON .*line 1"),
        ("model.safetensors.index.json", '{"weight_map": {"a": 1}}', r"weight_map.*\['a'\] is 1; accepted: a string"),
        ("model.safetensors.index.json", '{"weight_map": {}, "metadata": {}}', "weight_map .* is empty"),
    ],
)
def test_malformed_json_file_is_refused(tmp_path, file_name, text, message):
    qx.quantize_model(tiny_models.llama()).save_pretrained(tmp_path, max_shard_size="30KB")
    (tmp_path / file_name).write_text(text)
    for load in (qx.from_pretrained, lambda path: qx.load_model(tiny_models.llama(), path)):
        with pytest.raises(ValueError, match=message):
            load(tmp_path)


@pytest.mark.parametrize("scheme_name", ["compressed-tensors", "fp8"])
def test_quantized_values_are_not_loaded_as_float_weights(tmp_path, scheme_name):
    write_imported_checkpoint(tmp_path, tiny_models.llama(), scheme_name)
    with editing_config(tmp_path) as config:
        del config["quantization_config"]
    with pytest.raises(ValueError, match="weight_scale.* is quantized, but config.json has no quantization_config"):
        qx.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "model.norm.weight is torch.int8; accepted"),
        ("model.layers.0.block_sparse_moe.experts.1.w2.weight", torch.ones(3, 3), "down_proj cannot be built"),
    ],
)
def test_malformed_float_tensor_is_refused(tmp_path, name, tensor, message):
    make_mixtral().save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()) | {name: tensor}, path)
    with pytest.raises(ValueError, match=message):
        qx.from_pretrained(tmp_path)


def test_fp8_tensor_outside_a_quantized_layer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    safetensors.torch.save_file({"0.weight": torch.ones(8).to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="0.weight is torch.float8_e4m3fn; accepted"):
        qx.load_model(nn.Sequential(nn.RMSNorm(8)), tmp_path)


def describe_block_scheme(structure, target="Linear"):
    group = {"targets": [target], "weights": {"type": "float", "strategy": "block", "block_structure": structure}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"all": group}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq"}, "GPTQ bits is None; accepted: 4, 8"),
        ({"quant_method": "gptq", "bits": 4.0}, "GPTQ bits is 4.0; accepted: 4, 8"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"(": {}}}, "has the pattern '\\('"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, r"weight_block_size is \[0, 128\]; accepted"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"weight_block_size is \[128\]; accepted"),
        (describe_block_scheme("-2x32"), "block_structure is '-2x32'; accepted"),
        (describe_block_scheme([1, 32], "re:("), "targets has the pattern"),
        ({"quant_method": "compressed-tensors", "config_groups": {"all": {}}}, "all targets is None"),
    ],
)
def test_malformed_quantization_config_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        get_importer(config)


@pytest.mark.parametrize(
    "config", [{"quant_method": "fp8", "weight_block_size": [2**40, 2**70]}, describe_block_scheme([2**40, 2**70])]
)
def test_block_larger_than_the_weight_allocates_only_the_weight(config):
    values = torch.randn(8, 64).to(torch.float8_e4m3fn)
    tensors = {"weight": values, "weight_scale": torch.tensor([[0.5]])}
    assert torch.equal(get_importer(config).import_weight("layer", tensors, (8, 64)).dequantize(), values.float() / 2)


# In a field of GGUFReader, the parts are key length, key, type and value; an array has item type and length first.
# In a tensor's field, they are name length, name, rank, dimensions, type and offset.
@pytest.mark.parametrize(
    ("name", "part_index", "value", "message"),
    [
        ("GGUF.version", 0, 3 << 24, "little-endian"),
        ("GGUF.tensor_count", 0, 2**60, f"the tensor count is {2**60}"),
        ("GGUF.kv_count", 0, 2**60, f"the metadata count is {2**60}"),
        ("general.architecture", 3, 2**60, f"the length of general.architecture is {2**60}"),
        ("tokenizer.ggml.scores", 4, 2**60, f"the length of tokenizer.ggml.scores is {2**60}"),
        ("tokenizer.ggml.tokens", 4, 2**60, f"the length of tokenizer.ggml.tokens is {2**60}"),
        ("llama.block_count", 3, 2**30, f"block_count is {2**30}, but it has tensors for 1 blocks"),
        ("llama.block_count", 3, 0, "block_count is 0, but it has tensors for 1 blocks"),
        ("llama.vocab_size", 3, 2**30, rf"token_embd.weight has shape \[100, 256\].* \[{2**30}, 256\]"),
        ("llama.embedding_length", 3, 2**30, rf"norm.weight has shape \[256\].* \[{2**30}\]"),
        ("llama.attention.head_count", 3, 0, "llama.attention.head_count is 0"),
        ("llama.rope.freq_base", 3, 0, "llama.rope.freq_base is 0.0"),
        ("blk.0.attn_q.weight", 2, 2**30, f"has {2**30} dimensions"),
        ("blk.0.attn_q.weight", 3, 2**40, rf"attn_q.weight, Q4_0 \[256, {2**40}\] at offset"),
        ("blk.0.attn_q.weight", 3, 0, r"attn_q.weight is Q4_0 \[256, 0\]"),
        ("blk.0.attn_q.weight", 4, 999, "attn_q.weight has the type 999"),
        ("blk.0.attn_q.weight", 4, gguf.GGMLQuantizationType.F16, "attn_k.weight has offset"),
        ("blk.0.attn_q.weight", 5, 32, "attn_q.weight has offset 32"),
        ("output_norm.weight", 4, gguf.GGMLQuantizationType.I32, "output_norm.weight has the type I32"),
    ],
)
def test_malformed_gguf_header_is_refused(tmp_path, name, part_index, value, message):
    write_gguf_file(tmp_path / "model.gguf", "Q4_0")
    reader = gguf.GGUFReader(tmp_path / "model.gguf", "r+")
    (reader.fields | {tensor.name: tensor.field for tensor in reader.tensors})[name].parts[part_index][0] = value
    with pytest.raises(ValueError, match=message):
        qx.from_pretrained(tmp_path, gguf_file="model.gguf")


def test_gguf_scale_that_is_nan_is_refused(tmp_path):
    write_gguf_file(tmp_path / "model.gguf", "Q4_0", changes={"output": ("Q8_0", 100, WIDTH)})
    data = gguf.GGUFReader(tmp_path / "model.gguf", "r+").tensors[-1].data
    data[3, :2] = np.frombuffer(struct.pack("<e", np.nan), np.uint8)
    with pytest.raises(ValueError, match="a Q8_0 block has a scale that is NaN"):
        qx.from_pretrained(tmp_path, gguf_file="model.gguf")
