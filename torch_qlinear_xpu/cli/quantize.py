"""Quantizes a model, and writes a directory for from_pretrained."""

import argparse
import pydoc_data.topics
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
lazy import transformers

from ..reporting import report
from .model_arguments import add_model_arguments, load_quantized_model

_TOKEN_COUNT = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("output_directory", type=Path, help="a new or empty directory")


def _load_processor(name: str) -> Any:
    """The tokenizer, or the processor that holds it. None if the checkpoint has neither."""
    try:
        processor = transformers.AutoProcessor.from_pretrained(name)
    except OSError, ValueError:
        return None
    # Without its files, a tokenizer is built from the model's config and has only special tokens.
    is_empty = hasattr(processor, "all_special_tokens") and len(processor) <= len(processor.all_special_tokens) + 1
    return None if is_empty else processor


def _make_inputs(model: Any, processor: Any) -> tuple[dict[str, Tensor], str]:
    """(the inputs of a text model, their description)"""
    config, tokenizer = model.config.get_text_config(), getattr(processor, "tokenizer", processor)
    length = min(_TOKEN_COUNT, getattr(config, "max_position_embeddings", _TOKEN_COUNT) - 2)
    if hasattr(tokenizer, "encode"):
        text = pydoc_data.topics.topics["execmodel"]
        tokens, source = tokenizer.encode(text, truncation=True, max_length=length, return_tensors="pt"), "English"
    else:
        generator = torch.Generator().manual_seed(0)
        tokens, source = torch.randint(config.vocab_size, (1, length), generator=generator), "random text"
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})
    return inputs, f"{tokens.shape[1]} tokens of {source}"


def _describe_divergence(model: Any, name: str, processor: Any) -> str:
    needs_images = hasattr(model, "get_image_features") and not model.can_generate()
    if getattr(model, "main_input_name", None) != "input_ids" or needs_images:
        return "not measured, because the model's input is not only text"
    if hasattr(type(model).config_class.from_pretrained(name), "quantization_config"):
        return "not measured, because the source is quantized already"
    inputs, description = _make_inputs(model, processor)
    actual, expected = (m(**inputs)[0].flatten(0, -2).float() for m in (model, type(model).from_pretrained(name)))
    if not model.can_generate():
        return f"1 - cosine {1 - F.cosine_similarity(actual.flatten(), expected.flatten(), 0):.2g} on {description}"
    divergence = F.kl_div(actual.log_softmax(1), expected.log_softmax(1), reduction="batchmean", log_target=True)
    agreement = (actual.argmax(1) == expected.argmax(1)).float().mean()
    return f"KL {divergence:.2g} per token, same top token {agreement:.1%}, on {description}"


def run(model: str, output_directory: Path, bits: int | None) -> int:
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        sys.exit(f"output_directory {output_directory} is not empty; accepted: a new or empty directory")
    try:
        quantized = load_quantized_model(model, bits, optimize=False)
        quantized.config.quantization_config.optimize = True  # for those who load it
        processor = _load_processor(model)
        quantized.save_pretrained(output_directory)
        if processor is not None:
            processor.save_pretrained(output_directory)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"cannot quantize {model}: {error}")
    layers = report(quantized).layers
    byte_count = sum(path.stat().st_size for path in output_directory.glob("*.safetensors"))
    float_bytes = 4 * sum(parameter.numel() for parameter in quantized.parameters())
    quantized_count = sum(layer.reason is None for layer in layers)
    print(f"Wrote {output_directory}, with {quantized_count} of {len(layers)} layers quantized")
    if processor is None:
        print("It has no tokenizer or processor, because none could be loaded from the source")
    print(f"Size: {byte_count / 1e6:,.1f} MB, {byte_count / float_bytes:.2f}x that of float32", flush=True)
    print(f"Divergence from float: {_describe_divergence(quantized, model, processor)}")
    return 0
