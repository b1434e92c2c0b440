"""The first call of a compiled model, with empty caches."""

import time

import torch
from torch._inductor.utils import fresh_cache

from torch_qlinear_xpu.cli.timing import print_table

from . import model_registry

MODEL_NAMES = ["MiniLM-L6", "SmolLM2-135M"]


def time_first_call(model, backend, ids):
    torch.compiler.reset()
    with fresh_cache():
        start = time.perf_counter()
        torch.compile(model, backend=backend)(ids)
        return time.perf_counter() - start


def run():
    time_first_call(torch.nn.ReLU(), "inductor", torch.ones(9))  # what a process does only once
    rows = []
    for name in MODEL_NAMES:
        model, ids = (
            model_registry.FirstOutput(model_registry.load_model(name), ["input_ids"]),
            model_registry.get_tokens(name, 1, 32),
        )
        ours, original = (
            time_first_call(model_registry.quantize_with_qlinear(model), "qlinear_xpu", ids),
            time_first_call(model, "inductor", ids),
        )
        rows.append([name, f"{ours:.1f}", f"{original:.1f}", f"{ours / original:.2f}"])
    print("### Compile time, s\n")
    print_table(["model", "ours", "float32 under Inductor", "ratio"], rows)
