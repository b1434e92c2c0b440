"""Embeddings, convolutions, experts and subclasses, against their float modules."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.oracle import compute_relative_error, is_bitwise_equal
from support.tiny_models import tokens
from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.models.gemma3.modeling_gemma3 import Gemma3TextScaledWordEmbedding

from torch_qlinear_xpu import QLinear, dequantize_model, load_model, quantize_model, report, save_model

MOE_SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 96,
    "num_experts_per_tok": 2,
}


def make_experts(model_type, **sizes):
    config = transformers.AutoConfig.for_model(model_type, **MOE_SIZES, **sizes)
    experts = transformers.AutoModel.from_config(config).layers[0].mlp.experts
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.1)
    return experts


def make_routing():
    return torch.randn(7, 64), torch.rand(7, 4).topk(2).indices, torch.rand(7, 2)


def make_image(*shape):
    return lambda: (torch.randn(shape),)


CASES = {
    "embedding": (lambda: nn.Embedding(2048, 70, padding_idx=0), lambda: (tokens(),)),
    "scaled embedding": (lambda: Gemma3TextScaledWordEmbedding(2048, 64, 0, 8.0), lambda: (tokens(),)),
    "conv1d": (lambda: nn.Conv1d(70, 24, 1), make_image(70, 5)),
    "conv2d": (lambda: nn.Conv2d(70, 24, 1, stride=(2, 3)), make_image(2, 70, 5, 7)),
    "conv3d": (lambda: nn.Conv3d(70, 24, 1, bias=False), make_image(1, 70, 2, 3, 4)),
    "falcon": (lambda: FalconLinear(70, 24), make_image(3, 70)),
    "mixtral": (lambda: make_experts("mixtral", num_local_experts=4), make_routing),
    "qwen3_moe": (lambda: make_experts("qwen3_moe", num_experts=4, moe_intermediate_size=40), make_routing),
    "gpt_oss": (lambda: make_experts("gpt_oss", num_local_experts=4, head_dim=32), make_routing),
}


@pytest.fixture(params=CASES)
def case(request):
    build, make_inputs = CASES[request.param]
    return build, make_inputs()


def test_output_matches_float(case, device):
    module, inputs = case[0](), case[1]
    expected, shapes = module(*inputs), {name: p.shape for name, p in module.named_parameters()}
    actual = quantize_model(module).to(device)(*(x.to(device) for x in inputs))
    assert [layer.reason for layer in report(module).layers] == [None]
    assert {name: p.shape for name, p in module.named_parameters()} == shapes
    assert actual.is_contiguous() and 0 < compute_relative_error(actual, expected) < 0.025


def test_every_copy_gives_the_same_bits(case, tmp_path):
    build, inputs = case
    module, reloaded = quantize_model(build()), quantize_model(build())
    save_model(module, tmp_path / "model")
    reloaded.load_state_dict(module.state_dict())
    copies = [
        reloaded,
        load_model(build(), tmp_path / "model"),
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
    ]
    assert all(is_bitwise_equal(each(*inputs), module(*inputs)) for each in copies)


def test_dequantize_restores_the_float_class(case):
    module, inputs = case[0](), case[1]
    float_class, keys, expected = type(module), module.state_dict().keys(), module(*inputs)
    dequantize_model(quantize_model(module))
    assert type(module) is float_class and module.state_dict().keys() == keys
    assert compute_relative_error(module(*inputs), expected) < 0.02


def test_float_state_dict_loads(case):
    source, target = case[0](), quantize_model(case[0]())
    target.load_state_dict(source.state_dict())
    assert compute_relative_error(target(*case[1]), source(*case[1])) < 0.02


@pytest.mark.parametrize(
    ("forward", "is_linear"),
    [
        (lambda self, x: F.linear(x, self.weight, self.bias), True),
        (lambda self, x: self.bias + torch.matmul(x, self.weight.t()), True),
        (lambda self, x: F.linear(x, self.weight), False),
        (lambda self, x: x @ self.weight + self.bias, False),
        (lambda self, x: F.linear(x.relu_(), self.weight, self.bias), False),
        (lambda self, x: F.linear(x / 2 if self.training else x, self.weight, self.bias), False),
        (lambda self, x: F.linear(x if x.dim() == 2 else x[0], self.weight, self.bias), False),
    ],
)
def test_only_subclasses_that_compute_a_linear_are_converted(forward, is_linear):
    layer = type("Subclass", (nn.Linear,), {"forward": forward})(8, 8).eval()
    quantize_model(nn.Sequential(layer, nn.Linear(8, 8)))
    assert isinstance(layer, QLinear) == is_linear


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_weights_are_converted(dtype):
    layer, x = nn.Linear(64, 32).to(dtype), torch.randn(5, 64)
    expected = F.linear(x, layer.weight.float(), layer.bias.float())
    assert compute_relative_error(quantize_model(layer)(x), expected) < 0.015


def test_report_accounts_for_every_parameter_byte():
    config = transformers.MixtralConfig(**MOE_SIZES, num_local_experts=4, tie_word_embeddings=True)
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert report(model).total_bytes == 4 * model.num_parameters() and report(model).quantized_bytes == 0
    result = report(quantize_model(model, skip="experts"))
    assert result.total_bytes == sum(parameter.nbytes for parameter in model.parameters())
    assert [layer.name for layer in result.layers if layer.reason] == ["model.layers.0.mlp.experts"]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.Conv2d(3, 8, 3), "has no linear layer"),
        (lambda: nn.Linear(8, 8).double(), "1 because its weight is torch.float64"),
        (lambda: quantize_model(nn.Linear(8, 8)), "quantized already"),
    ],
)
def test_conversion_of_nothing_says_why(build, cause):
    model = build()
    with pytest.warns(UserWarning, match=cause):
        quantize_model(model)
