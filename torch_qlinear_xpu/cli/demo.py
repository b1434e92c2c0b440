"""Compares a quantized embedding model with float32, then generates text with a quantized language model."""

import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor, nn
lazy import transformers

from ..integrations.pretrained import from_pretrained
from ..reporting import report
from .generate import Chat
from .machine import describe_device
from .timing import print_table, time_interleaved

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUERY = "How do I keep bread from going stale?"
SENTENCES = [
    "The night train to Vienna has been cancelled because of snow.",
    "Wrap the loaf in cloth and store it somewhere cool and dry.",
    "Interest rates were left unchanged for the third month running.",
    "Octopuses have three hearts and blue blood.",
    "The compiler warns about an unused variable on line twelve.",
    "She tuned the cello and waited for the conductor.",
    "Tomatoes need six hours of sun and regular watering.",
]


def _embed(model: nn.Module, batch: Any) -> Tensor:
    return nn.functional.normalize((model(**batch)[0] * batch["attention_mask"][..., None]).sum(1))


def _compare_embeddings() -> None:
    batch = transformers.AutoTokenizer.from_pretrained(MODEL)([QUERY, *SENTENCES], padding=True, return_tensors="pt")
    original = transformers.AutoModel.from_pretrained(MODEL)
    models = {"float32": original, "int8": from_pretrained(MODEL)}
    seconds = time_interleaved({name: lambda m=model: _embed(m, batch) for name, model in models.items()})

    print(f"{MODEL}, {len(SENTENCES) + 1} sentences\n{describe_device(torch.device('cpu'))}\n")
    rows, answers = [], []
    for name, model in models.items():
        embeddings = _embed(model, batch)
        size = report(model).total_bytes
        agreement = (embeddings * _embed(original, batch)).sum(1).min()
        rows.append(
            [
                name,
                f"{seconds[name] * 1e3:.1f}",
                f"{seconds['float32'] / seconds[name]:.1f}x",
                f"{size / 1e6:.0f}",
                f"{agreement:.5f}",
            ]
        )
        answers.append(f"  {name}: {SENTENCES[int((embeddings[1:] @ embeddings[0]).argmax())]}")
    print_table(["", "ms", "speed", "MB", "lowest cosine to float32"], rows)
    print(f"Closest to {QUERY!r}", *answers, sep="\n")


def run() -> int:
    if importlib.util.find_spec("transformers") is None:
        sys.exit("The demo needs transformers: pip install transformers")
    transformers.logging.disable_progress_bar()
    _compare_embeddings()
    print(f"\n{LANGUAGE_MODEL} in int8, asked the same question:")
    Chat(from_pretrained(LANGUAGE_MODEL), transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)).print_reply(
        QUERY, 96
    )
    return 0
