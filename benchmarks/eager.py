"""The registered models in eager mode, with the cost of converting them."""

import copy
import time
from functools import partial

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli.timing import print_table, time_interleaved

from . import model_registry
from .common import format_number


def run():
    rows = []
    for name in model_registry.MODELS:
        original, inputs = model_registry.load_model(name), model_registry.make_inputs(name, 1, 50)
        ours, start = copy.deepcopy(original), time.perf_counter()
        qx.quantize_model(ours)
        seconds = time.perf_counter() - start
        layers = [layer for layer in ours.modules() if isinstance(layer, qx.QLinear)]
        weights, size = (
            sum(layer.weight.numel() for layer in layers),
            sum(tensor.nbytes for layer in layers for tensor in layer.state_dict().values()),
        )
        models = {
            "ours": ours,
            "unrotated": model_registry.quantize_with_qlinear(original, rotate=False),
            "quantize_dynamic": model_registry.quantize_dynamic(original),
            "torchao": model_registry.quantize_with_torchao(original),
        }
        times = time_interleaved({label: partial(model, **inputs) for label, model in models.items()}, rounds=5)
        rows.append(
            [
                name,
                *(format_number(t * 1e3) for t in times.values()),
                f"{size / weights / 4:.3f}",
                f"{seconds / weights * 1e8:.2f}",
            ]
        )
    print("### Eager, one sequence of 50 tokens or one image, ms\n")
    print_table(["model", *times, "bytes ÷ float32", "s to convert 100 M weights"], rows)
