"""A mixture-of-experts layer against a dense one that has as many active weights."""

import itertools
from functools import partial

import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli.timing import print_table, time_interleaved

from .common import format_number

# (model, hidden size, expert width, experts, active experts)
LAYERS = [
    ("Granite-3.1-1B-A400M", 1024, 512, 32, 8),
    ("Qwen3-30B-A3B", 2048, 768, 128, 8),
    ("Mixtral-8x7B at half its widths", 2048, 7168, 8, 2),
]
TOKEN_COUNTS = (1, 256)


def create_quantized(module_class, config):
    """The time does not depend on the values, so these are the zeros of a meta-device layer, in real memory."""
    with torch.device("meta"):
        module = qx.quantize_model(nn.Sequential(module_class(config)))[0]
    module.to_empty(device="cpu")
    for parameter in module.parameters():
        for tensor in parameter.quantized.get_tensors().values():
            tensor.zero_()
    return module


def run():
    rows = []
    for name, hidden_size, width, expert_count, active_count in LAYERS:
        config = transformers.Qwen3MoeConfig(
            hidden_size=hidden_size, moe_intermediate_size=width, num_experts=expert_count
        )
        experts = create_quantized(Qwen3MoeExperts, config)
        # As many dense layers as have the experts' bytes, so that both read their weights from the same cache level.
        config = transformers.LlamaConfig(hidden_size=hidden_size, intermediate_size=active_count * width)
        dense = itertools.cycle([create_quantized(LlamaMLP, config) for _ in range(expert_count // active_count)])
        for token_count in TOKEN_COUNTS:
            x = torch.randn(token_count, hidden_size)
            choices = [torch.rand(token_count, expert_count).topk(active_count) for _ in range(64)]
            calls = itertools.cycle([partial(experts, x, indices, weights) for weights, indices in choices])
            seconds = time_interleaved(
                {"experts": lambda calls=calls: next(calls)(), "dense": lambda dense=dense, x=x: next(dense)(x)}
            )
            times = [format_number(value * 1e3) for value in seconds.values()]
            rows.append([name, str(token_count), *times, f"{seconds['experts'] / seconds['dense']:.2f}x"])
    print("### An int8 expert layer and a dense gated MLP, eager, uniform routing, ms\n")
    print_table(["layer", "tokens", "experts", "dense", "ratio"], rows)
