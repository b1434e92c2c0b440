"""Execution plans on the xpu device, beside the eager quantized model on the CPU."""

import pytest
import torch
import transformers
from support import xpu
from support.decoders import (
    compute_generation_error,
    compute_step_errors,
    get_plan_details,
    make_encoder_decoder_pair,
    make_model_pair,
    make_padding_mask,
    make_tokens,
)
from support.oracle import compute_relative_error
from torch import nn

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli import check
from torch_qlinear_xpu.config import WeightFormat
from torch_qlinear_xpu.plans.padding import discarded_padding_mask

SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}


@torch.no_grad()
@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("qwen3", {"head_dim": 20}),
        ("gemma2", SLIDING | {"attn_logit_softcapping": 0.5}),
        ("gpt2", {}),
        ("gpt_oss", SLIDING | {"num_local_experts": 3, "num_experts_per_tok": 2}),
    ],
)
def test_decoder_is_planned(model_type, sizes):
    models = make_model_pair(model_type, num_hidden_layers=2, **sizes)
    assert max(compute_step_errors(models, make_tokens(2, 9), [5, 1, 3], 2, "xpu")) < 1e-3
    assert compute_generation_error(models, {"input_ids": make_tokens(1, 2)}, "xpu", max_new_tokens=4) < 1e-3
    assert get_plan_details(models[1]) == {"planned"}


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_encoder_decoder_is_planned(model_type):
    models, inputs = make_encoder_decoder_pair(model_type)
    assert compute_generation_error(models, inputs, "xpu", max_new_tokens=4) < 1e-3
    assert get_plan_details(models[1]) == {"planned"}


@torch.no_grad()
def test_discarded_padding_is_skipped():
    eager, planned = make_model_pair("bert", model_class=transformers.AutoModel, head_dim="default")
    tokens, mask = make_tokens(), make_padding_mask([4, 9])
    with discarded_padding_mask.set(mask.to("xpu")):
        actual = planned.to("xpu")(tokens.to("xpu"), mask.to("xpu"))[0].cpu()
    assert compute_relative_error(actual, eager(tokens, mask)[0] * mask[..., None]) < 1e-3


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "options"), [(torch.bfloat16, {}), (torch.float16, {"bits": 4})])
def test_long_context_with_int8_activations(dtype, options):
    options = options | {"calibration": [make_tokens()]}
    models = make_model_pair("llama", dtype, options, num_hidden_layers=1)
    assert max(compute_step_errors(models, make_tokens(1, 141), [140, 1], device="xpu")) < 0.04
    assert get_plan_details(models[1]) == {"planned"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


@torch.no_grad()
@pytest.mark.skipif(xpu.IS_REAL, reason="it records the fake device's queue")
def test_plan_is_captured_in_a_graph():
    model, x = qx.quantize_model(nn.Sequential(Block(), Block())), torch.randn(2, 3, 64)
    # oneDNN's CPU engine cannot be captured, and offsets use a SYCL kernel instead.
    for layer in (layer for block in model for layer in (block.up, block.down)):
        weight = check._make_weight(WeightFormat("int4", 32, "offset", torch.float16), tuple(layer.weight.shape), 0)
        layer.weight.quantized.assign(weight)
    expected, captured_input = model(x), torch.zeros_like(x).to("xpu")
    qx.optimize_model(model.to("xpu"))(captured_input)
    with xpu.capture_graph():
        y = model(captured_input)
    assert xpu.count_captured_commands() == (2 * 6, 0)
    captured_input.copy_(x)
    xpu.fake_device.replay_capture()
    assert compute_relative_error(y.cpu(), expected) < 0.02
