import gguf
import numpy as np
import pytest
import torch
import transformers
from support import tiny_models
from support.gguf_files import TYPES, VOCABULARY_SIZE, WIDTH, make_blocks, write_gguf_file, write_gguf_tensors
from support.oracle import compute_relative_error

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.checkpoints.importers.gguf_blocks import import_gguf_blocks
from torch_qlinear_xpu.checkpoints.importers.gguf_model import load_gguf_model


def load_both(directory):
    """(ours, the model that transformers dequantizes with the gguf package)"""
    expected = transformers.AutoModelForCausalLM.from_pretrained(directory, gguf_file="model.gguf", dtype=torch.float32)
    return load_gguf_model(directory, "model.gguf"), expected


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_1", "Q8_0", "Q4_K"])
def test_blocks_equal_the_producers_decoding(type_name, device):
    blocks = make_blocks(type_name, 2, 5, 512)
    weight = import_gguf_blocks(torch.from_numpy(blocks), type_name).to(torch.device(device))
    assert torch.equal(weight.dequantize().cpu(), torch.from_numpy(gguf.dequantize(blocks, TYPES[type_name])))


@pytest.mark.parametrize(("type_name", "architecture"), [("Q4_0", "llama"), ("Q4_K", "llama"), ("Q8_0", "qwen3moe")])
def test_model_equals_the_dequantized_model(tmp_path, type_name, architecture, device):
    write_gguf_file(tmp_path / "model.gguf", type_name, architecture)
    model, expected = load_both(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, parameter in expected.named_parameters():
        assert torch.equal(model.get_parameter(name).contiguous(), parameter), name
    assert {entry.note for entry in qx.report(model).layers} == {f"GGUF {type_name}"}
    logits = model.to(device)(tiny_models.tokens().to(device)).logits
    assert compute_relative_error(logits.cpu(), expected(tiny_models.tokens()).logits) < 0.03


def test_architecture_with_reordered_columns_and_fused_experts(tmp_path):
    """Qwen3.5, whose linear attention has its value heads in another order in GGUF."""
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "qwen35moe")
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 64, "full_attention_interval": 4}
    sizes |= {"attention.key_length": 32, "attention.head_count": 2, "attention.head_count_kv": 1}
    sizes |= {"ssm.time_step_rank": 4, "ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2}
    sizes |= {"ssm.inner_size": 64, "rope.dimension_count": 8, "expert_count": 2, "expert_used_count": 2}
    for key, size in (sizes | {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 32}).items():
        writer.add_uint32(f"qwen35moe.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e4)
    writer.add_rope_dimension_sections([2, 1, 1, 0])
    writer.add_token_list([str(index) for index in range(VOCABULARY_SIZE)])
    matrices = {"attn_qkv": (128, 64), "attn_gate": (64, 64), "ssm_out": (64, 64)}
    matrices |= {"ssm_alpha": (4, 64), "ssm_beta": (4, 64)}
    for name, shape in {"gate": (32, 64), "up": (32, 64), "down": (64, 32)}.items():
        matrices |= {f"ffn_{name}_exps": (2, *shape), f"ffn_{name}_shexp": shape}
    floats = {"attn_norm": (64,), "post_attention_norm": (64,), "ssm_norm": (16,), "ssm_dt.bias": (4,)}
    floats |= {"ssm_conv1d": (128, 4), "ffn_gate_inp": (2, 64), "ffn_gate_inp_shexp": (64,)}
    tensors = {f"blk.0.{name}": ("Q4_0", *shape) for name, shape in matrices.items()}
    tensors |= {f"blk.0.{name}": ("F32", *shape) for name, shape in floats.items()}
    tensors |= {"blk.0.ssm_a": -torch.rand(4).numpy(), "output_norm": ("F32", 64)}
    write_gguf_tensors(writer, tensors | {"token_embd": ("Q8_0", VOCABULARY_SIZE, 64)})

    model, expected = load_both(tmp_path)
    for name, parameter in expected.named_parameters():
        if "shared_expert_gate" not in name:  # a float layer in the file, and so rounded to int8
            assert torch.equal(model.get_parameter(name).contiguous(), parameter), name
    assert model.model.layers[0].linear_attn.out_proj.weight.input_permutation is not None


def test_other_types_are_rounded_to_int8_and_reported(tmp_path):
    changes = {"blk.0.attn_q": ("Q5_0", WIDTH, WIDTH), "output": ("F16", VOCABULARY_SIZE, WIDTH)}
    write_gguf_file(tmp_path / "model.gguf", "Q4_1", changes=changes)
    model, expected = load_both(tmp_path)
    entries = {entry.name: entry for entry in qx.report(model).layers}
    for name in ("model.layers.0.self_attn.q_proj", "lm_head"):
        assert entries[name].scheme.startswith("W8A8") and "rounded to int8" in entries[name].note
        assert (
            compute_relative_error(model.get_submodule(name).dequantize(), expected.get_submodule(name).weight) < 0.01
        )
    assert "GGUF Q5_0, rounded to int8" in str(qx.report(model))


def test_llama_3_rope_scaling_is_restored(tmp_path):
    frequencies = 5e5 ** -(np.arange(32) / 32)
    blend = np.clip((8192 * frequencies / (2 * np.pi) - 1) / 3, 0, 1)
    divisors = 1 / ((1 - blend) / 32 + blend)
    write_gguf_file(tmp_path / "model.gguf", "Q4_0", changes={"rope_freqs": divisors.astype(np.float32)})
    actual = load_gguf_model(tmp_path, "model.gguf").model.rotary_emb.inv_freq
    np.testing.assert_allclose(actual, frequencies / divisors, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blk.0.ffn_up": None}, "no tensor for 'model.layers.0.mlp.up_proj.weight'"),
        ({"blk.0.ffn_up": ("Q4_0", 32, WIDTH)}, r"blk.0.ffn_up.weight has shape \[32, 256\]"),
        ({"rope_freqs": np.full(32, 2, np.float32)}, "rope_freqs"),
    ],
)
def test_inconsistent_file_is_refused(tmp_path, changes, message):
    write_gguf_file(tmp_path / "model.gguf", "Q4_0", changes=changes)
    with pytest.raises(ValueError, match=message):
        load_gguf_model(tmp_path, "model.gguf")


@pytest.mark.parametrize("byte_count", [100, 100_000])
def test_truncated_file_is_refused(tmp_path, byte_count):
    path = tmp_path / "model.gguf"
    write_gguf_file(path, "Q4_0")
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(ValueError, match="cannot load .*model.gguf"):
        load_gguf_model(tmp_path, "model.gguf")
