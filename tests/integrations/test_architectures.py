"""Convert, run, save and reload. `make test-architectures` runs all architectures, and `make test` a sample."""

import os

import pytest
import torch
import transformers
from support.architectures import ARCHITECTURES, make_architecture
from support.oracle import compute_relative_error
from support.pretrained import assert_same_weights

import torch_qlinear_xpu as qx

SAMPLE = ["gpt_oss", "llama4_text", "falcon", "t5", "siglip", "gemma3", "FluxTransformer2DModel"]


def run_model(model, inputs):
    outputs = model(**inputs)
    return outputs.image_embeds if "image_embeds" in outputs else outputs[0]


@pytest.mark.parametrize("name", ARCHITECTURES if os.environ.get("ALL_ARCHITECTURES") else SAMPLE)
@torch.no_grad()
def test_architecture(tmp_path, name):
    model, inputs = make_architecture(name)
    model.save_pretrained(tmp_path)
    expected = run_model(model, inputs)
    streamed = qx.from_pretrained(tmp_path, type(model))
    assert_same_weights(streamed, qx.quantize_model(model))
    actual = run_model(streamed, inputs)
    assert compute_relative_error(actual, expected) < 0.05
    entries = qx.report(model).layers + [entry for entry in qx.report(model).other_modules if "experts" in entry.name]
    float_layers = [entry for entry in entries if entry.reason]
    assert sum(entry.bytes for entry in float_layers) < 0.1 * qx.report(model).total_bytes, float_layers

    streamed.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_same_weights(loaded, model)
    assert torch.equal(run_model(loaded, inputs), actual)


REAL_CONFIGS = {
    "SmolLM2-135M": lambda: transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    "Mixtral-8x7B": transformers.MixtralConfig,
    "Qwen3-30B-A3B": lambda: transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128),
    "gpt-oss-120b": transformers.GptOssConfig,
}


@pytest.mark.parametrize("name", REAL_CONFIGS)
def test_size_at_real_widths(name):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(REAL_CONFIGS[name](), dtype=torch.float32)
    float_bytes = qx.report(model).total_bytes
    ratio = qx.report(qx.quantize_model(model)).total_bytes / float_bytes
    print(f"{name}: {ratio:.4f}")
    assert 0.25 < ratio <= 0.27


def test_llama4_experts_match_float(device):
    experts = make_architecture("llama4_text")[0].model.layers[0].feed_forward.experts.to(device)
    x = (torch.randn(20, 64) * (torch.rand(20, 1) < 0.5)).to(device)
    expected = experts(x)
    assert compute_relative_error(qx.quantize_model(experts)(x).cpu(), expected.cpu()) < 0.03
    assert qx.report(experts).quantized_bytes == qx.report(experts).total_bytes
