"""How time grows at ten times the rows, the depth and the layers."""

from functools import partial

import torch
from torch import nn

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli.timing import print_table, time_interleaved


def create_forward_call(row_count=128, in_features=768, layer_count=12):
    model = qx.quantize_model(nn.ModuleList(nn.Linear(in_features, 768) for _ in range(layer_count)))
    x = torch.randn(row_count, in_features)
    return lambda: [layer(x).shape for layer in model]


def convert_layers(layer_count):
    qx.quantize_model(nn.Sequential(*(nn.Linear(64, 64) for _ in range(layer_count))))


def run():
    calls = {
        "base": create_forward_call(),
        "rows": create_forward_call(row_count=1280),
        "depth": create_forward_call(in_features=7680),
        "layers": create_forward_call(layer_count=120),
    }
    seconds = time_interleaved(calls | {count: partial(convert_layers, count) for count in (100, 1000)}, rounds=5)
    ratios = [seconds[name] / seconds["base"] for name in list(calls)[1:]] + [seconds[1000] / seconds[100]]
    print("### Time at ten times the size ÷ time at 128 rows, depth 768, 12 layers\n")
    print_table(["rows", "depth", "layers", "layers, converting"], [[f"{ratio:.1f}" for ratio in ratios]])
