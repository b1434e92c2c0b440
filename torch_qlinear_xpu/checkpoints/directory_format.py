"""A directory with config.json and quantized weights, as `load_model` reads it."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..integrations.config import is_own_config
from ..integrations.pretrained import from_pretrained
from ..quantization.registry import FP8_DTYPES, find_module_kind
from .checkpoint import Checkpoint
from .importers import get_importer
from .model_config import get_dtype_entry, get_stored_quantization, read_config_file
from .native_format import make_checkpoint
from .safetensors_file import read_safetensors
from .validation import parse_float_dtype


def read_directory(directory: Path, model: nn.Module) -> Checkpoint:
    if (values := read_config_file(directory)) is None:
        raise ValueError("it is a directory without config.json; accepted: a quantized checkpoint, or a saved file")
    if (quantization_config := get_stored_quantization(values)) is None:
        raise ValueError("its config.json has no quantization_config; for a float checkpoint, use from_pretrained")
    dtype = None if (stored := get_dtype_entry(values)) is None else parse_float_dtype("dtype", stored)
    read = _read_for_transformers if hasattr(model, "all_tied_weights_keys") else _read_for_plain_module
    return read(directory, model, quantization_config, dtype)


def _read_for_transformers(
    directory: Path, model: Any, quantization_config: Any, dtype: torch.dtype | None
) -> Checkpoint:
    """Loads a second model with the same config, so that a failure leaves `model` as it was."""
    config = copy.deepcopy(model.config)
    config.quantization_config, config.architectures = quantization_config, [type(model).__name__]
    options = {} if is_own_config(quantization_config) else {"embeddings": False}
    try:
        loaded, loading_info = from_pretrained(
            directory, type(model), config=config, dtype=dtype, optimize=False, output_loading_info=True, **options
        )
    except OSError as error:
        raise ValueError(str(error)) from None
    if unexpected := loading_info["unexpected_keys"]:
        raise ValueError(f"checkpoint has tensor {min(unexpected)!r}, which the model does not have")
    return make_checkpoint(loaded)


def _read_for_plain_module(
    directory: Path, model: Any, quantization_config: Any, dtype: torch.dtype | None
) -> Checkpoint:
    """No library knows this model, so the tensor names must be its own."""
    if is_own_config(quantization_config):
        raise ValueError(
            f"save_pretrained wrote it, and the model is a {type(model).__name__}; accepted: a transformers model. "
            "For a diffusers model, use from_pretrained"
        )
    importer, single_file = get_importer(quantization_config), directory / "model.safetensors"
    paths = [single_file] if single_file.exists() else sorted(directory.glob("model-*-of-*.safetensors"))
    if not paths:
        raise ValueError("it has no weights file; accepted: model.safetensors, or its shards")
    tensors: dict[str, torch.Tensor] = {}
    layer_dtypes = {}
    for path in paths:
        if repeated := tensors.keys() & (shard := read_safetensors(path)[0]):
            raise ValueError(f"{min(repeated)} is in two shards; accepted: the shards of one checkpoint")
        tensors |= shard
    for name, layer in model.named_modules():
        saved = {key: tensors[f"{name}.{key}"] for key in importer.tensor_keys if f"{name}.{key}" in tensors}
        if not importer.is_quantized(saved) or (kind := find_module_kind(layer)) is None:
            continue
        shape = kind.get_matrix(layer, "weight", torch.empty(layer.weight.shape, device="meta")).shape
        weight = importer.import_weight(name, saved, shape, class_name=type(layer).__name__)
        for key in saved:
            del tensors[f"{name}.{key}"]
        tensors |= {f"{name}.{key}": tensor for key, tensor in weight.get_state().items()}
        layer_dtypes[name] = str(dtype or layer.weight.dtype).removeprefix("torch.")
    for name, parameter in model.named_parameters():
        if name in tensors and tensors[name].dtype in FP8_DTYPES and parameter.dtype not in FP8_DTYPES:
            raise ValueError(f"{name} is {tensors[name].dtype}; accepted outside a quantized layer: 16 bits or more")
    return Checkpoint(tensors, layer_dtypes)
