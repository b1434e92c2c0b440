"""What transformers' quantizer interface has no hook for."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt
from torch import nn
from transformers import modeling_utils

from ..checkpoints.validation import naming_checkpoint
from ..nn.parameter import QuantizedParameter
from .config import QLinearConfig, is_own_config
from .patching import Arguments, Keywords
from .saved_weights import has_saved_weights
from .saving import (
    describing_weights,
    get_quantized_parameters,
    involves_quantized_weights,
    make_saved_state,
    replacing_files,
    write_shard,
)
from .streaming import StreamingConversion, get_slot, install_weight
lazy from ..checkpoints.importers import get_importer
lazy from .transformers_importing import add_imported_weights
lazy from .transformers_loading import CheckpointLoader
lazy from .transformers_quantizer import REQUIREMENT_MESSAGE

wrapt.wrap_function_wrapper(modeling_utils, "safe_save_file", write_shard)


@wrapt.patch_function_wrapper(modeling_utils, "convert_and_load_state_dict_in_model")
def load_tensors(load: Callable[..., Any], _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Recognizes quantized weights by their entries, also where the config does not announce them."""
    arguments = inspect.signature(load).bind(*args, **kwargs).arguments
    model, tensors, load_config = arguments["model"], arguments["state_dict"], arguments["load_config"]
    quantizer = load_config.hf_quantizer
    config: Any = getattr(quantizer, "quantization_config", None)
    is_active = is_own_config(config) and quantizer.is_loading  # load_adapter passes the same quantizer later
    if get_quantized_parameters(model):
        return CheckpointLoader(load, model, tensors, load_config).load_adapter(arguments.get("disk_offload_index"))
    is_saved = has_saved_weights(tensors)
    if not is_active and not is_saved:
        return load(*args, **kwargs)

    loader = CheckpointLoader(load, model, tensors, load_config)
    if is_active:
        quantizer.is_loading, quantizer.operation = False, loader
    try:
        with naming_checkpoint(load_config.pretrained_model_name_or_path or "the state dict"):
            offload_index = arguments.get("disk_offload_index")
            if is_saved:
                return _load_saved_model(loader, offload_index)
            config.check_float_checkpoint()
            if config.source_config is not None:
                return _load_imported_model(loader, config, offload_index)
            quantizer.needs_four_bits = config.bits == 4
            return loader.load(lambda: StreamingConversion(model, config), offload_index)
    finally:
        if is_active:
            quantizer.operation = None


def _load_saved_model(loader: Any, offload_index: Any) -> Any:
    loader.add_saved_weights()
    result = loader.load(None, offload_index)
    _check_complete(loader.model, result[0])
    vars(loader.model).pop("_weight_conversions", None)  # a float save uses the library's default names
    return result


def _load_imported_model(loader: Any, config: QLinearConfig, offload_index: Any) -> Any:
    """Layers that the other library left in float stay so, except for the embedding table and the head."""
    model = loader.model
    add_imported_weights(loader, get_importer(config.source_config or {}), config.activations)
    imported = {get_slot(model, name)[0] for name in loader.readers}
    tables = {model.get_input_embeddings(), model.get_output_embeddings()} if model.can_generate() else set()
    int8_config = QLinearConfig(activations=config.activations, skip=config.skip)
    make_conversion = functools.partial(StreamingConversion, model, int8_config, tables - imported, imported)
    result = loader.load(make_conversion if config.embeddings else None, offload_index)
    _check_complete(model, result[0])
    return result


def _check_complete(model: Any, loading_info: Any) -> None:
    """Only another class than the saved one, such as one with a new head, may have weights that the files lack."""
    tied_names = model.all_tied_weights_keys
    missing = loading_info.missing_keys - set(model._keys_to_ignore_on_save or ())
    missing = {name for name in missing if tied_names.get(name, name) in missing}
    if missing and model.config.architectures == [type(model).__name__]:
        raise ValueError(f"checkpoint is missing tensor {min(missing)!r}, which the model requires")


@wrapt.patch_function_wrapper(modeling_utils, "PreTrainedModel.save_pretrained")
def save_pretrained(save: Callable[..., None], model: Any, args: Arguments, kwargs: Keywords) -> None:
    arguments = inspect.signature(save).bind(*args, **kwargs).arguments
    arguments |= arguments.pop("kwargs", {})
    save_directory = Path(arguments.pop("save_directory"))
    saves_only_adapter = getattr(model, "_hf_peft_config_loaded", False)
    if saves_only_adapter or not involves_quantized_weights(model, save_directory):
        return save(*args, **kwargs)
    with describing_weights(model), replacing_files(save_directory) as directory:
        if not get_quantized_parameters(model):
            return save(directory, **arguments)
        tied_names = model.get_expanded_tied_weights_keys(all_submodels=True)
        state_dict = make_saved_state(model, arguments.get("state_dict"), tied_names)
        # The original format would slice and concatenate entries as if they were float weights.
        save(directory, **arguments | {"state_dict": state_dict, "save_original_format": False})
        if (path := directory / "config.json").exists():
            config = json.loads(path.read_bytes()) | {"transformers_weights": REQUIREMENT_MESSAGE}
            path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


@wrapt.patch_function_wrapper(modeling_utils, "PreTrainedModel._get_resized_lm_head")
def resize_head(resize: Callable[..., Any], _: Any, args: Arguments, kwargs: Keywords) -> nn.Module:
    """transformers builds a float layer."""
    old_head, new_head = next(iter([*args, *kwargs.values()])), resize(*args, **kwargs)
    if new_head is not old_head and isinstance(old_head.weight, QuantizedParameter):
        install_weight([(new_head, "weight")], old_head.weight.quantize_like(new_head.weight))
    return new_head
