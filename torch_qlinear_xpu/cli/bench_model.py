"""Times a quantized transformers model beside its float version."""

import statistics
from functools import partial
from typing import Any

import torch
lazy import transformers

from ..integrations.pretrained import from_pretrained
from ..quantization.conversion import dequantize_model
from ..reporting import report
from .model_arguments import get_device_map
from .timing import print_table, time_interleaved
from .token_timer import time_generation

_PROMPT_LENGTH, _NEW_TOKEN_COUNT, _ROUND_COUNT = 128, 16, 3


def _load_models(name: str, device: torch.device) -> dict[str, Any]:
    is_quantized = hasattr(transformers.AutoConfig.from_pretrained(name), "quantization_config")
    device_map = get_device_map(device)
    quantized = from_pretrained(name, device_map=device_map)
    if quantized.main_input_name != "input_ids":
        raise ValueError(f"its input is {quantized.main_input_name}; accepted: a model that takes input_ids")
    if is_quantized:
        original = dequantize_model(from_pretrained(name, device_map=device_map, optimize=False))
    else:
        original = type(quantized).from_pretrained(name, device_map=device_map)
    return {str(original.dtype).removeprefix("torch."): original, "quantized": quantized}


def _measure_generation(models: dict[str, Any], tokens: torch.Tensor) -> dict[str, list[float]]:
    """The first round is a warm-up."""
    rounds = [
        {name: time_generation(model, tokens, _NEW_TOKEN_COUNT) for name, model in models.items()}
        for _ in range(1 + _ROUND_COUNT)
    ]
    return {
        f"{phase} tokens/s": [
            statistics.median(getattr(timers[name], f"{phase}_rate") for timers in rounds[1:]) for name in models
        ]
        for phase in ("prefill", "decode")
    }


def print_model_comparison(name: str, device: torch.device) -> None:
    models = _load_models(name, device)
    model, config = models["quantized"], models["quantized"].config.get_text_config()
    length = min(_PROMPT_LENGTH, getattr(config, "max_position_embeddings", 2 * _PROMPT_LENGTH) // 2)
    tokens = torch.randint(config.vocab_size, (1, length)).to(device)
    if model.can_generate() and not model.config.is_encoder_decoder:
        rates = _measure_generation(models, tokens)
    else:
        extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
        synchronize = partial(torch.get_device_module(device).synchronize, device)
        seconds = time_interleaved({k: partial(m, tokens, **extra) for k, m in models.items()}, finish=synchronize)
        rates = {"forward tokens/s": [length / each for each in seconds.values()]}
    rates["weights, MB"] = [report(each).total_bytes / 1e6 for each in models.values()]
    print(f"{name}, one sequence of {length} tokens\n")
    print_table(["", *models, "ratio"], [[k, f"{a:.1f}", f"{b:.1f}", f"{b / a:.2f}x"] for k, (a, b) in rates.items()])
