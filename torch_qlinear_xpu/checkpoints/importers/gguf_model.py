"""A transformers model from a GGUF file. transformers supplies the config and the tensor names."""

import math
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
lazy import gguf
lazy import transformers

from ...config import QuantizationOptions
from ...quantization.conversion import quantize_model
from ...quantization.module_replacement import install_quantized_weights, make_parameter
from ...quantization.notes import set_note
from ...quantization.registry import get_unsupported_reason, is_float_layer
from ...quantization.selection import get_module_kind, group_tied_weights
from ..model_config import HUB_OPTIONS, check_sizes, explaining_config_errors
from ..validation import check_type, naming_checkpoint, parse_float_dtype
from .gguf_file import GgufFile, read_gguf_file
from .gguf_tensors import RowSelection, check_tensor_shape, map_tensors

# transformers rearranges the elements of these architectures' matrices, not only their rows.
_DEQUANTIZED_ARCHITECTURES = ("bloom", "gpt-oss")


def _check_rope_number(key: str, value: Any) -> None:
    if not isinstance(value, int | float) or not 1 <= value < math.inf:
        raise ValueError(f"{key} is {value!r}; accepted: a finite number, 1 or more")


def _restore_rope_scaling(file: GgufFile, architecture: str, config: Any) -> None:
    """transformers does not read these fields, and would compute other position encodings than llama.cpp."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") != "default":
        return

    def read_field(name: str) -> Any:
        return file.metadata.get(f"{architecture}.rope.scaling.{name}")

    _check_rope_number(f"{architecture}.rope.freq_base", parameters["rope_theta"])
    if (scaling_type := read_field("type")) in ("linear", "yarn"):
        _check_rope_number(f"{architecture}.rope.scaling.factor", read_field("factor"))
        parameters |= {"rope_type": scaling_type, "factor": read_field("factor")}
        if scaling_type == "yarn":
            parameters["original_max_position_embeddings"] = read_field("original_context_length")
    for tensor in file.tensors:
        if tensor.name.startswith("rope_factors"):
            raise ValueError(
                f"it has the tensor {tensor.name}; accepted: no LongRoPE. Load the float checkpoint instead"
            )
        if tensor.name == "rope_freqs.weight" and architecture == "llama":
            # The file has only the divisor of each frequency. Llama 3.1 to 3.3 share the other three parameters.
            divisors = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
            parameters |= {"rope_type": "llama3", "factor": float(divisors.max()), "low_freq_factor": 1.0}
            parameters |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
            unscaled = parameters["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors))
            scaled, _ = transformers.ROPE_INIT_FUNCTIONS["llama3"](config)
            if scaled.shape != divisors.shape or not torch.allclose(scaled * divisors, unscaled, rtol=1e-4, atol=0):
                raise ValueError("its rope_freqs are not those of Llama 3. Load the float checkpoint instead")


def _get_architecture(file: GgufFile) -> str:
    if (split_count := file.metadata.get("split.count", 1)) not in (0, 1):
        raise ValueError(f"split.count is {split_count}; accepted: one file, from `llama-gguf-split --merge`")
    if "general.architecture" not in file.metadata:
        raise ValueError("it has no general.architecture; accepted: a model that llama.cpp has converted")
    return check_type("general.architecture", file.metadata["general.architecture"], str)


def _check_metadata(file: GgufFile, architecture: str) -> dict[str, int]:
    """Returns its sizes by key. transformers would silently drop the blocks beyond `block_count`."""
    for tensor in file.tensors:
        try:
            gguf.dequantize(tensor.data.reshape(-1, tensor.data.shape[-1])[:1], tensor.tensor_type)
        except NotImplementedError:
            raise ValueError(
                f"{tensor.name} has the type {tensor.tensor_type.name}; accepted: one that the gguf package dequantizes"
            ) from None
    key = f"{architecture}.block_count"
    indices = [int(match[1]) for tensor in file.tensors if (match := re.match(r"blk\.(\d{1,9})\.", tensor.name))]
    stored_count = max(indices, default=-1) + 1
    if type(count := file.metadata.get(key)) is not int or not stored_count <= count <= len(file.tensors):
        raise ValueError(f"{key} is {count!r}, but it has tensors for {stored_count} blocks")
    return {
        key: value
        for key, value in file.metadata.items()
        if key.endswith(("_length", "_count", "_count_kv", "_size", "_rank")) and type(value) is int
    }


def _make_config(
    path: Path, file: GgufFile, architecture: str, arguments: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """(the config, the arguments that it has not consumed)"""
    try:
        config, arguments = transformers.AutoConfig.from_pretrained(
            path.parent, gguf_file=path.name, return_unused_kwargs=True, **arguments
        )
    except KeyError as error:
        raise ValueError(f"its metadata lacks {error}, which the architecture {architecture} requires") from None
    _restore_rope_scaling(file, architecture, config)
    expert_size = file.metadata.get(f"{architecture}.expert_feed_forward_length")
    if hasattr(config, "moe_intermediate_size") and expert_size is not None:
        config.moe_intermediate_size = expert_size  # transformers leaves some architectures' default
    check_sizes(config.to_dict())
    return config, {key: value for key, value in arguments.items() if key not in ("gguf_file", "name_or_path")}


def _load_blocks(
    file: GgufFile, architecture: str, model_class: Any, config: Any, options: QuantizationOptions, **arguments: Any
) -> nn.Module:
    with torch.device("meta"):
        meta_model = model_class(config)
    (state, permutations), selections = map_tensors(file, architecture, meta_model), {}
    # Checked here, since transformers would allocate the shapes that the metadata claims.
    model_tensors = meta_model.state_dict()
    for name in [name for name in state if name in model_tensors]:
        layer_name, _, weight_name = name.rpartition(".")
        layer, expected = meta_model.get_submodule(layer_name), model_tensors[name]
        if state[name].dtype == torch.int64 and (not is_float_layer(layer) or get_unsupported_reason(layer)):
            state[name] = RowSelection(file.tensors, state[name][..., 0]).read(True)
        if state[name].dtype != torch.int64:
            check_tensor_shape(name, state[name].shape, expected.shape)
            continue
        kind = get_module_kind(layer)
        row_ids = kind.get_matrix(layer, weight_name, state[name])[..., 0]
        selections[layer_name, weight_name] = rows = RowSelection(file.tensors, row_ids, permutations.get(name))
        rows.check_shape(kind.get_matrix(layer, weight_name, expected).shape)
        # A placeholder that takes no memory.
        state[name] = torch.zeros((), dtype=arguments["dtype"]).expand(expected.shape)

    model, loading_info = model_class.from_pretrained(
        None, config=config, state_dict=state, output_loading_info=True, **arguments
    )
    if missing := loading_info["missing_keys"]:
        raise ValueError(f"it has no tensor for {min(missing)!r}, which {model_class.__name__} requires")
    slots = {(model.get_submodule(layer_name), name): rows for (layer_name, name), rows in selections.items()}
    for group in group_tied_weights(m for m in model.modules() if is_float_layer(m) and not get_unsupported_reason(m)):
        if selection := next((slots[slot] for slot in group if slot in slots), None):
            weight, note = selection.import_weight(options)
            parameter = make_parameter(*group[0], weight)
            for layer, name in group:
                install_quantized_weights(layer, {name: parameter})
                set_note(layer, note)
    return model


def load_gguf_model(
    name_or_path: str | os.PathLike[str],
    gguf_file: str,
    model_class: Any = None,
    *,
    activations: str = "int8",
    **arguments: Any,
) -> Any:
    """Keeps Q4_0, Q4_1, Q8_0 and Q4_K blocks, and rounds other matrices to int8. `arguments` are transformers'."""
    options = QuantizationOptions(activations=activations)
    hub_options = {key: arguments.pop(key) for key in HUB_OPTIONS if key in arguments}
    is_local_file = os.path.isfile(gguf_file)
    path = Path(gguf_file if is_local_file else transformers.utils.cached_file(name_or_path, gguf_file, **hub_options))
    dtype = arguments.pop("dtype", None)
    dtype = torch.float32 if dtype in (None, "auto") else parse_float_dtype("dtype", dtype)
    with naming_checkpoint(path):
        file = read_gguf_file(path)
        architecture = _get_architecture(file)
        with explaining_config_errors(file.metadata, _check_metadata(file, architecture)):
            config, arguments = _make_config(path, file, architecture, arguments)
            model_class, arguments["dtype"] = _resolve_model_class(model_class, config), dtype
            if architecture in _DEQUANTIZED_ARCHITECTURES:
                model = model_class.from_pretrained(path.parent, gguf_file=path.name, config=config, **arguments)
            else:
                model = _load_blocks(file, architecture, model_class, config, options, **arguments)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    _quantize_remaining_layers(model, activations)
    return model


def _resolve_model_class(model_class: Any, config: Any) -> Any:
    """The model's own class, also if `model_class` is an Auto class or None."""
    if model_class is None:
        model_class = (
            transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        )
    if issubclass(model_class, nn.Module):
        return model_class
    with torch.device("meta"):
        return type(model_class.from_config(config))


def _quantize_remaining_layers(model: nn.Module, activations: str) -> None:
    float_layers = [module for module in model.modules() if is_float_layer(module)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no layer was quantized")
        quantize_model(model, activations=activations)
    for layer in float_layers:
        if not is_float_layer(layer):
            set_note(layer, "GGUF values, rounded to int8")
