"""`SentenceTransformer.encode` on sentences of varying length, including tokenization and pooling."""

import random
from functools import partial

from sentence_transformers import SentenceTransformer

import torch_qlinear_xpu as qx
from torch_qlinear_xpu.cli.timing import print_table, time_interleaved

from . import model_registry
from .common import ROUND_COUNT, format_number
from .results import OURS, compute_speedup

MODEL_NAME, SENTENCE_COUNT, BATCH_SIZE = "MiniLM-L6", 256, 32


def count_tokens(model, sentences):
    """(tokens without padding, tokens with padding) in the batches that `encode` forms"""
    masks = []
    with model[0].register_forward_pre_hook(lambda _, arguments: masks.append(arguments[0]["attention_mask"])):
        model.encode(sentences, batch_size=BATCH_SIZE)
    return sum(int(mask.sum()) for mask in masks), sum(mask.numel() for mask in masks)


def run():
    sentences = random.Random(0).sample(model_registry.TEXT.split(". "), SENTENCE_COUNT)
    model = SentenceTransformer(model_registry.MODELS[MODEL_NAME][0], device="cpu")
    models = {
        OURS: qx.optimize_model(model_registry.quantize_with_qlinear(model)),
        "quantize_dynamic": model_registry.quantize_dynamic(model),
        "float32": model,
    }
    calls = {
        label: partial(each.encode, sentences, batch_size=BATCH_SIZE, convert_to_tensor=True)
        for label, each in models.items()
    }
    errors = model_registry.compute_errors(calls)
    rates = {label: SENTENCE_COUNT / seconds for label, seconds in time_interleaved(calls, ROUND_COUNT).items()}
    token_count, padded_count = count_tokens(model, sentences)
    cells = [f"{format_number(rates[label])} ({errors[label]:.4f})" for label in calls]
    print(f"### encode, {SENTENCE_COUNT} sentences in batches of {BATCH_SIZE}, sentences/s (1 − cosine to float32)\n")
    print_table(
        ["model", "tokens", "padding", *calls, "ours ÷ fastest peer"],
        [[MODEL_NAME, token_count, f"{1 - token_count / padded_count:.0%}", *cells, f"{compute_speedup(rates):.2f}"]],
    )
