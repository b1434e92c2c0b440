"""Error against float32, beside torchao's W8A8, on 10,240 tokens."""

import math

import torch.nn.functional as F

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli.timing import print_table

from . import model_registry

SEQUENCES, LENGTH, BATCH = 40, 256, 4
LANGUAGE_MODELS = ("GPT-2", "SmolLM2-135M")


def make_batches(name):
    count, length = {"ViT-base": (16, 0), "whisper-tiny": (8, 64)}.get(name, (SEQUENCES, LENGTH))
    all_inputs = model_registry.make_inputs(name, count, length)
    return [
        {key: tensor[start : start + BATCH] for key, tensor in all_inputs.items()} for start in range(0, count, BATCH)
    ]


def measure_errors(name):
    original, data = model_registry.load_model(name), make_batches(name)
    models = {
        "float32": original,
        "ours, planned": qx.optimize_model(model_registry.quantize_with_qlinear(original)),
        "ours, eager": model_registry.quantize_with_qlinear(original),
        "ours, static": model_registry.quantize_with_qlinear(original, calibration=data[:1], static=True),
        "torchao": model_registry.quantize_with_torchao(original),
    }
    distances, losses = dict.fromkeys(models, 0.0), dict.fromkeys(models, 0.0)
    for batch in data:
        expected = original(**batch)[0]
        for label, model in models.items():
            output = expected if model is original else model(**batch)[0]
            distances[label] += model_registry.compute_cosine_distance(output, expected) / len(data)
            if name in LANGUAGE_MODELS:
                losses[label] += float(
                    F.cross_entropy(output[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())
                ) / len(data)
    perplexity_changes = {
        label: f" ({math.expm1(loss - losses['float32']):+.1%})" if loss else "" for label, loss in losses.items()
    }
    return {label: f"{abs(distances[label]):.1e}{perplexity_changes[label]}" for label in list(models)[1:]}


def run():
    results = {name: measure_errors(name) for name in model_registry.MODELS}
    print("### 1 − cosine to float32 (rise in perplexity)\n")
    print_table(["model", *results["GPT-2"]], [[name, *cells.values()] for name, cells in results.items()])
