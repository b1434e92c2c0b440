"""Each conversion and elementwise operator, beside its fastest equivalent in PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli.timing import print_table, time_interleaved

from .common import format_number, load_baselines, print_summary

SHAPES = {"1 K": (32, 32), "1 M": (1024, 1024), "64 M": (8192, 8192)}
E4M3 = torch.float8_e4m3fn


def _quantize_rows_in_pytorch(x):
    scale = x.abs().amax(1, keepdim=True) / 127
    return (x / scale).round_().to(torch.int8), scale


def _round_stochastically_in_pytorch(x):
    return (
        ((x.view(torch.int32) + torch.randint(1 << 16, x.shape, dtype=torch.int32)) >> 16).short().view(torch.bfloat16)
    )


def create_conversion_cases(x):
    """{name: (ours, PyTorch's, bytes read and written per element)}"""
    scales, zeros, order = torch.rand(len(x)) + 0.01, torch.zeros(len(x), dtype=torch.int64), torch.randperm(len(x))
    per_tensor, per_row = (
        torch.quantize_per_tensor(x, 0.1, 3, torch.qint8),
        torch.quantize_per_channel(x, scales, zeros, 0, torch.qint8),
    )
    q, out, half, mx = per_tensor.int_repr(), torch.zeros_like(x), x.bfloat16(), qx.mx_quantize(x, E4M3)
    return {
        "quantize": (
            partial(qx.quantize, x, 0.1, 3, torch.int8),
            partial(torch.quantize_per_tensor, x, 0.1, 3, torch.qint8),
            5,
        ),
        "quantize per axis": (
            partial(qx.quantize, x, scales, zeros, torch.int8, axis=0),
            partial(torch.quantize_per_channel, x, scales, zeros, 0, torch.qint8),
            5,
        ),
        "dequantize": (partial(qx.dequantize, q, 0.1, 3), per_tensor.dequantize, 5),
        "dequantize per axis": (partial(qx.dequantize, q, scales, zeros, axis=0), per_row.dequantize, 5),
        "quantize_rows": (partial(qx.quantize_rows, x), partial(_quantize_rows_in_pytorch, x), 5),
        "reorder to bfloat16": (partial(qx.reorder, x, half), partial(half.copy_, x), 6),
        "reorder, transposing": (partial(qx.reorder, x.T, out), partial(out.copy_, x.T), 8),
        "batch_permutation": (partial(qx.batch_permutation, x, order), partial(torch.index_select, x, 0, order), 8),
        "stochastic_round": (
            partial(qx.stochastic_round, x, torch.bfloat16, 1),
            partial(_round_stochastically_in_pytorch, x),
            6,
        ),
        "mx_quantize": (partial(qx.mx_quantize, x, E4M3), partial(to_mx, x, E4M3, 32), 5),
        "mx_dequantize": (partial(qx.mx_dequantize, *mx), partial(to_dtype, *mx, E4M3, 32, torch.float32), 5),
    }


def create_function_cases(x):
    peer = {"relu": F.relu, "gelu_erf": F.gelu, "swish": F.silu, "tanh": torch.tanh, "exp": torch.exp, "mish": F.mish}
    positive = x.abs()
    cases = {name: (partial(qx.eltwise, x, name), partial(function, x), 8) for name, function in peer.items()}
    return cases | {
        name: (partial(qx.eltwise, positive, name), partial(getattr(torch, name), positive), 8)
        for name in ("log", "sqrt")
    }


CASE_FACTORIES = {"conversions": create_conversion_cases, "functions": create_function_cases}


def _create_copy_baseline(total_bytes, allocates_output):
    """Reads half of the bytes and writes half."""
    source = torch.ones(total_bytes // 2, dtype=torch.uint8)
    target = source.clone()
    return source.clone if allocates_output else partial(target.copy_, source)


def run():
    load_baselines()
    rows, ratios = {}, {name: [] for name in CASE_FACTORIES}
    for label, shape in SHAPES.items():
        x = torch.randn(shape)
        for group, group_ratios in ratios.items():
            for name, (ours, peer, width) in CASE_FACTORIES[group](x).items():
                baseline = partial(torch.ops.empty.quantize.default, x, torch.int8, 0.1, 3)
                if label == "64 M":
                    baseline = _create_copy_baseline(x.numel() * width, allocates_output="reorder" not in name)
                seconds = time_interleaved(
                    {"ours": ours, "peer": peer, "baseline": baseline}, rounds=3 if label == "64 M" else 5
                )
                group_ratios.append(seconds["peer"] / seconds["ours"])
                cells = [f"{format_number(seconds['ours'] * 1e6)} ({group_ratios[-1]:.1f}×)"]
                cells += [f"{(seconds['ours'] - seconds['baseline']) * 1e6:.1f}"] * (label == "1 K")
                cells += [f"{seconds['ours'] / seconds['baseline']:.2f}"] * (label == "64 M")
                rows.setdefault(name, [name]).extend(cells)
    print("### Conversions and functions, µs (PyTorch's time ÷ ours)\n")
    print_table(["", "1 K", "µs over an empty operator", "1 M", "64 M", "÷ a copy of the bytes"], rows.values())
    for group, group_ratios in ratios.items():
        print_summary(group, group_ratios)
