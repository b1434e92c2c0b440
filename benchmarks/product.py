"""The operator through torch.ops: uint8 by int8, plus bias, into float32."""

from functools import partial

import torch
import torch.nn.functional as F

from torch_qlinear_xpu.cli.bench import make_pointwise_call
from torch_qlinear_xpu.cli.timing import print_table, time_interleaved

from . import onnx_peer
from .common import compute_relative_error, create_multiply_baseline, format_number, load_baselines, print_summary

ALIGNED_SHAPES = [
    (1, 256, 256), (1, 768, 3072), (1, 4096, 4096), (8, 768, 768), (16, 4096, 4096),
    (32, 384, 1536), (128, 768, 3072), (128, 3072, 768), (512, 768, 768), (1024, 1024, 1024),
]  # fmt: skip
UNALIGNED_SHAPES = [(3, 1000, 1001), (13, 577, 2999), (50, 80, 333), (197, 771, 1155), (2001, 130, 70)]
OURS = "qlinear_xpu"


def create_contenders(x, w):
    scale, bias = torch.rand(len(w)) / 100 + 0.001, torch.randn(len(w))
    float_x, float_w = (x.float() - 128) * 0.02, w * scale[:, None]
    quantized_w = torch._make_per_channel_quantized_tensor(w, scale.double(), torch.zeros(len(w), dtype=torch.int64), 0)
    torch.backends.quantized.engine = "fbgemm"
    packed = torch.ops.quantized.linear_prepack(quantized_w, bias)
    constants = [w.T.contiguous(), torch.tensor(0.02), scale, torch.tensor(128, dtype=torch.uint8), None, bias]
    exact = F.linear(float_x.double(), float_w.double(), bias.double())
    output_step = float(exact.abs().max()) / 127
    calls = {
        OURS: make_pointwise_call(torch.ops.qlinear_xpu, x, w, scale, bias),
        "onednn": make_pointwise_call(torch.ops.onednn, x, w, scale, bias),
        # Its output is 8-bit, which shows in its error.
        "FBGEMM": partial(
            torch.ops.quantized.linear, torch._make_per_tensor_quantized_tensor(x, 0.02, 128), packed, output_step, 128
        ),
        **onnx_peer.create_operator_contender("MatMulIntegerToFloat", x, constants),
        "float32": partial(F.linear, float_x, float_w, bias),
    }
    return exact, calls


def make_random_operands(row_count, in_features, out_features):
    return torch.randint(256, (row_count, in_features), dtype=torch.uint8), torch.randint(
        -128, 128, (out_features, in_features), dtype=torch.int8
    )


def compare_contenders(title, operands):
    rows, max_errors, onednn_ratios, best_peer_ratios = [], {}, [], []
    for x, w in operands:
        load_baselines()
        exact, calls = create_contenders(x, w)
        for name, call in calls.items():
            max_errors[name] = max(
                max_errors.get(name, 0), compute_relative_error(torch.as_tensor(call()).dequantize(), exact)
            )
        empty = partial(torch.ops.empty.qlinear_pointwise.default, *calls[OURS].args)
        multiply, products = create_multiply_baseline()
        seconds = time_interleaved(calls | {"empty": empty, "rate": multiply})
        rate = products / seconds.pop("rate")
        ours = seconds[OURS]
        onednn_ratios.append(seconds["onednn"] / ours)
        best_peer_ratios.append(min(seconds[name] for name in calls if name != OURS) / ours)
        utilization = f"{x.numel() * len(w) / ours / rate:.0%}" if rate else ""
        rows.append(
            [
                f"{len(x)} × {x.shape[1]} × {len(w)}",
                *(format_number(t * 1e6) for t in seconds.values()),
                f"{best_peer_ratios[-1]:.2f}",
                utilization,
            ]
        )
    print(f"### {title}, {torch.get_num_threads()} threads, µs\n")
    errors = ["max error", *(f"{error:.0e}" for error in max_errors.values()), "", "", ""]
    print_table(["M × K × N", *seconds, "best peer ÷ ours", "of peak rate"], [*rows, errors])
    print_summary("against onednn", onednn_ratios)
    print_summary("against the best peer", best_peer_ratios)


def run():
    threads = torch.get_num_threads()
    compare_contenders("Aligned shapes", (make_random_operands(*shape) for shape in ALIGNED_SHAPES))
    compare_contenders("Unaligned shapes", (make_random_operands(*shape) for shape in UNALIGNED_SHAPES))
    torch.set_num_threads(1)
    compare_contenders("Aligned shapes", (make_random_operands(*shape) for shape in ALIGNED_SHAPES))
    torch.set_num_threads(threads)
