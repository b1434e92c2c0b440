"""Planned models compute what the eager quantized models do."""

import pytest
import torch
from hypothesis import given, settings
from support.decoders import (
    compute_generation_error,
    compute_step_errors,
    get_plan_details,
    make_model_pair,
    make_tokens,
)
from support.oracle import compute_relative_error, is_bitwise_equal
from support.tensors import seeded_draws
from torch import nn

import torch_qlinear_xpu as qx

MIXED_LAYERS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
DENSE_DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {"head_dim": 20},
    "gemma": {},
    "gemma2": MIXED_LAYERS | {"attn_logit_softcapping": 0.5},
    "gemma3_text": MIXED_LAYERS,
    "phi": {},
    "phi3": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "olmo": {"clip_qkv": 1.0},
    "olmo2": {},
    "granite": {"residual_multiplier": 0.3},
    "cohere": {},
    "stablelm": {},
    "starcoder2": {},
    "smollm3": {"no_rope_layers": [1, 0, 1]},
    "glm": {},
    "falcon": {"head_dim": "default"},
}
MOE_DECODERS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen2_moe": {"num_experts": 5, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 40},
    "granitemoe": {"num_local_experts": 3},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
}


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("model_type", DENSE_DECODERS | MOE_DECODERS)
def test_decoder_is_planned(model_type):
    models = make_model_pair(model_type, **(DENSE_DECODERS | MOE_DECODERS)[model_type])
    for padding_count in (0, 2):
        assert max(compute_step_errors(models, make_tokens(2, 17), [7, 1, 3, 5, 1], padding_count)) < 1e-3
    assert compute_generation_error(models, {"input_ids": make_tokens(1, 2)}) < 1e-3
    assert get_plan_details(models[1]) == {"planned"}


@settings(max_examples=12)
@given(seeded_draws())
def test_shapes_dtypes_and_formats(draw):
    dtype = draw([torch.float32, torch.bfloat16, torch.float16])
    options = draw([{}, {"bits": 4, "calibration": [make_tokens()]}, {"group_size": 32}, {"rotate": False}])
    sizes = {"head_dim": draw([6, 16, 64, 72]), "num_key_value_heads": draw([1, 2, 4]), "num_hidden_layers": 2}
    models = make_model_pair("llama", dtype, options, attn_implementation=draw(["sdpa", "eager"]), **sizes)
    chunk_sizes = [draw([5, 70, 140]), 1, draw([2, 20, 130]), 1]
    errors = compute_step_errors(models, make_tokens(draw([1, 3]), sum(chunk_sizes)), chunk_sizes, draw([0, 3]))
    assert max(errors) < 0.04 and get_plan_details(models[1]) == {"planned"}


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
def test_long_context_on_each_kernel(kernel, model_type):
    sizes = (DENSE_DECODERS | MOE_DECODERS)[model_type] | {"num_hidden_layers": 3, "sliding_window": 150}
    assert max(compute_step_errors(make_model_pair(model_type, **sizes), make_tokens(1, 303), [300, 1, 2])) < 1e-3


def test_result_does_not_depend_on_the_thread_count(set_threads):
    model, tokens, results = make_model_pair(options={})[1], make_tokens(2, 200), []
    for count in (1, 2, 7):
        set_threads(count)
        output = model(tokens, use_cache=True)
        results.append(torch.cat([output.logits, model(tokens[:, :1], cache=output.cache).logits], 1))
    assert all(is_bitwise_equal(result, results[0]) for result in results)


def test_unsupported_router_runs_in_pytorch():
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
    models = make_model_pair("glm4_moe", **sizes)
    assert compute_generation_error(models, {"input_ids": make_tokens()}) < 1e-3
    assert get_plan_details(models[1]) == {"planned", "planned, with mlp in PyTorch"}


def test_headroom_adds_little_error(kernel):
    """Rows of this width get headroom on AVX2, and the eager model's scales on every other kernel."""
    torch.manual_seed(0)
    exact = make_model_pair(hidden_size=256, intermediate_size=320, initializer_range=0.03)[0]
    torch.manual_seed(0)
    models = make_model_pair(options={}, hidden_size=256, intermediate_size=320, initializer_range=0.03)
    tokens = make_tokens(3, 40)
    eager_error, planned_error = (compute_relative_error(m(tokens).logits, exact(tokens).logits) for m in models)
    assert planned_error < (4 / 3 if kernel == "avx2" else 1.05) * eager_error
    assert is_bitwise_equal(models[1](tokens).logits[:1], models[1](tokens[:1]).logits)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.gain, self.function = (
            nn.Linear(8, 8),
            nn.Linear(8, 8),
            nn.Parameter(torch.randn(8)),
            function,
        )

    def forward(self, x):
        return self.function(self, x)


def add_through_a_view(block, x):
    y = block.a(x)
    y[..., ::2] += x[..., 1::2]
    return y * y.flip(-1)


def write_to_the_input(block, x):
    x += block.a(x)
    return x


@pytest.mark.parametrize(
    ("function", "details"),
    [
        (lambda m, x: m.a(x) * m.b(x).relu(), "planned"),
        (lambda m, x: m.a(x).tanh() * m.a(x) - (y := m.b(x)) * y.sigmoid(), "planned"),
        (lambda m, x: m.a(x.flatten(0, 1)).view_as(x).roll(3, -1) / (2 + m.gain.square()), "planned"),
        (lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1) - x.mean(-1, keepdim=True), "planned"),
        (lambda m, x: nn.functional.rms_norm(m.a(x), [8], m.gain, 1e-3), "planned"),
        (lambda m, x: x, "planned"),
        (lambda m, x: (y := m.a(x)).softmax(-1) * y.topk(3).values.sum(-1, keepdim=True), "planned"),
        (lambda m, x: m.a(x) + x.topk(8).indices, "planned"),
        (lambda m, x: torch.stack([m.a(x), m.b(x), x], 2).sum(2), "planned"),
        (add_through_a_view, "planned"),
        (lambda m, x: m.a(x).sum(1, keepdim=True) + x, "it treats tokens differently"),
        (
            lambda m, x: m.a(x) + torch.zeros(8),
            "it computes with a tensor that is neither per-token nor a float weight",
        ),
        (write_to_the_input, "it writes to one of its arguments or weights"),
        (lambda m, x: m.a(x) + x[:, :1], "it mixes tokens outside attention"),
        (lambda m, x: m.a(x).flip(1), "it returns something other than new hidden states"),
        (lambda m, x: m.a(x).cumsum(1), "it calls aten.cumsum"),
        (lambda m, x: m.a(x) * x.shape[1], "its operations depend on the batch size or the token count"),
    ],
)
def test_custom_blocks(function, details):
    model, x = nn.Sequential(*(Block(function) for _ in range(3))), torch.randn(3, 4, 8)
    expected = qx.quantize_model(model, activations="float")(x.clone())
    assert compute_relative_error(qx.optimize_model(model)(x), expected) < 1e-3
    assert get_plan_details(model) == {details}
