"""The layer with float input and output, on real models' weights and activations, hot and cold."""

import copy
import itertools
from functools import partial

import torch
from torch import nn

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli.timing import print_table, time_interleaved

from . import model_registry, onnx_peer
from .common import compute_relative_error, create_read_baseline, format_number, print_summary

REAL_LAYERS = [
    ("MiniLM-L6", 32, "encoder.layer.2.intermediate.dense"),
    ("BERT-base", 128, "encoder.layer.5.intermediate.dense"),
    ("BERT-base", 128, "encoder.layer.5.output.dense"),
    ("SmolLM2-135M", 1, "model.layers.15.mlp.up_proj"),
    ("SmolLM2-135M", 77, "model.layers.15.mlp.down_proj"),
    ("SmolLM2-135M", 256, "model.layers.15.self_attn.q_proj"),
]
COLD_BYTES = 2**29


def capture_real_layers():
    """(float layer, its input)"""
    for name, length, path in REAL_LAYERS:
        model, captured_inputs = model_registry.load_model(name), []
        layer = model.get_submodule(path)
        with layer.register_forward_pre_hook(
            lambda _, args, captured_inputs=captured_inputs: captured_inputs.append(args[0][0])
        ):
            model(**model_registry.make_inputs(name, 1, length))
        yield layer, captured_inputs[0]


def create_contenders(layer, x):
    ours, sequential = qx.QLinear.from_float(layer), nn.Sequential(layer)
    values, scale = qx.quantize_weight(layer.weight)
    return {
        "QLinear": partial(ours, x),
        "linear(), unrotated": partial(qx.linear, x, qx.prepack(values), scale, ours.bias),
        "QLinear, unrotated": partial(qx.QLinear.from_float(layer, rotate=False), x),
        **onnx_peer.create_operator_contender(
            "DynamicQuantizeMatMul", x, [values.T.contiguous(), scale, None, ours.bias]
        ),
        "quantize_dynamic": partial(model_registry.quantize_dynamic(sequential)[0], x),
        "torchao": partial(model_registry.quantize_with_torchao(sequential)[0], x),
        "bfloat16": partial(copy.deepcopy(layer).bfloat16(), x.bfloat16()),
        "float32": partial(layer, x),
    }


def benchmark_cached_weights(layers):
    rows, ratios = [], []
    for layer, x in layers:
        calls = create_contenders(layer, x)
        errors, seconds = (
            {name: compute_relative_error(call(), layer(x).double()) for name, call in calls.items()},
            time_interleaved(calls),
        )
        ratios.append(min(list(seconds.values())[3:]) / seconds["QLinear"])
        rows.append(
            [
                f"{len(x)} × {x.shape[1]} × {layer.out_features}",
                *(f"{format_number(t * 1e6)} ({errors[k]:.1%})" for k, t in seconds.items()),
            ]
        )
    print("### Float in and out, real layers, µs (relative error)\n")
    print_table(["M × K × N", *seconds], rows)
    print_summary("QLinear against the best peer", ratios)


def benchmark_uncached_weights():
    """Cycles through more weights than any cache holds."""
    rows = []
    for row_count, in_features, out_features in [(1, 576, 1536), (1, 4096, 4096), (1, 1001, 9999), (16, 4096, 4096)]:
        layer, x = nn.Linear(in_features, out_features), torch.randn(row_count, in_features)
        ours = itertools.cycle([qx.QLinear.from_float(layer) for _ in range(COLD_BYTES // layer.weight.numel())])
        seconds, read_seconds = time_interleaved(
            {"ours": lambda ours=ours, x=x: next(ours)(x), "read": create_read_baseline(COLD_BYTES)}
        ).values()
        rate, bandwidth = layer.weight.numel() / seconds, COLD_BYTES / read_seconds
        rows.append(
            [
                f"{row_count} × {in_features} × {out_features}",
                format_number(seconds * 1e6),
                format_number(rate / 1e9),
                format_number(bandwidth / 1e9),
                f"{rate / bandwidth:.0%}",
            ]
        )
    print("### QLinear on cold weights\n")
    print_table(["M × K × N", "µs", "GB/s", "memory, GB/s", "utilization"], rows)


def benchmark_post_ops():
    x, (values, scale) = torch.randn(128, 768), qx.quantize_weight(torch.randn(3072, 768) / 50)
    names = [
        "none",
        "relu",
        "gelu_erf",
        "gelu_tanh",
        "swish",
        "tanh",
        "logistic",
        "elu",
        "hardswish",
        "exp",
        "log",
        "soft_relu",
        "mish",
        "sqrt",
    ]
    call = partial(qx.linear, x, qx.prepack(values), scale, torch.randn(3072))
    calls = {name: partial(call, post_op=name) for name in names} | {"pow 1.7": partial(call, post_op="pow", beta=1.7)}
    seconds = time_interleaved(calls | {"residual": partial(call, other=torch.randn(128, 3072))}, rounds=11)
    print("### What a post-op adds to 128 × 768 × 3072\n")
    print_table(list(seconds)[1:], [[f"{t / seconds['none'] - 1:.0%}" for t in list(seconds.values())[1:]]])


def run():
    benchmark_cached_weights(capture_real_layers())
    benchmark_uncached_weights()
    benchmark_post_ops()
