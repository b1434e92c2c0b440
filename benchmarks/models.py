"""One forward pass of whole models after `optimize_model`, beside the int8 peers that need no compiler.

Peer files are cached in build/benchmarks/models.
"""

import os
import re
from functools import partial

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli.timing import print_table, time_interleaved

from . import model_registry, onnx_peer, openvino_peer
from .common import CACHE, ROUND_COUNT, format_number, print_summary
from .results import OURS, compute_speedup, save_results

# label: (model name, batch size, token count)
ROWS = {
    "MiniLM-L6 1 × 32": ("MiniLM-L6", 1, 32),
    "MiniLM-L6 16 × 128": ("MiniLM-L6", 16, 128),
    "BERT-base 1 × 128": ("BERT-base", 1, 128),
    "BERT-base 4 × 256": ("BERT-base", 4, 256),
    "MiniLM-L6 reranker 8 × 192": ("MiniLM-L6 reranker", 8, 192),
    "flan-t5-small 1 × 128": ("flan-t5-small", 1, 128),
    "whisper-tiny 30 s, 32 tokens": ("whisper-tiny", 1, 32),
    "ViT-base 1 image": ("ViT-base", 1, 0),
}
CALIBRATION_BATCH_COUNT = 8


def create_contenders(name, batch_size, length, create_extra_models):
    all_inputs = model_registry.make_inputs(name, batch_size * (1 + CALIBRATION_BATCH_COUNT), length)
    inputs, *calibration_batches = zip(*(tensor.split(batch_size) for tensor in all_inputs.values()), strict=True)
    model = model_registry.FirstOutput(model_registry.load_model(name), all_inputs).eval()
    directory = CACHE / "models" / f"{name}-{batch_size}x{length}"
    directory.mkdir(parents=True, exist_ok=True)
    return {
        OURS: partial(qx.optimize_model(model_registry.quantize_with_qlinear(model)), *inputs),
        **{label: partial(extra_model, *inputs) for label, extra_model in create_extra_models(model).items()},
        **onnx_peer.create_model_contender(directory, model, inputs),
        **openvino_peer.create_model_contender(directory, model, inputs, calibration_batches),
        "quantize_dynamic": partial(model_registry.quantize_dynamic(model), *inputs),
        "float32": partial(model, *inputs),
    }


def compare_contenders(title, results_name, create_extra_models=lambda model: {}):
    """`create_extra_models` maps the float32 model to {label: model} of further contenders."""
    pattern = os.environ.get("BENCHMARK_ROWS", "")
    labels = [label for label in ROWS if re.search(pattern, label)]
    if not labels:
        raise SystemExit(f"BENCHMARK_ROWS is {pattern!r}, which matches none of {list(ROWS)}")
    rows, speedups = [], []
    for label in labels:
        calls = create_contenders(*ROWS[label], create_extra_models)
        errors, seconds = model_registry.compute_errors(calls), time_interleaved(calls, ROUND_COUNT)
        rates = {name: 1 / duration for name, duration in seconds.items()}
        save_results(results_name, {label: rates})
        speedups.append(compute_speedup(rates))
        cells = [f"{format_number(seconds[name] * 1e3)} ({errors[name]:.4f})" for name in calls]
        rows.append([label, *cells, f"{speedups[-1]:.2f}"])
    print(f"### {title}, ms (1 − cosine to float32)\n")
    print_table(["model, batch × tokens", *calls, "fastest peer ÷ ours"], rows)
    print_summary("against the fastest peer", speedups)


def run():
    compare_contenders("One forward pass", "models")
