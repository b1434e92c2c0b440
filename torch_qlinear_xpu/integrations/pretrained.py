"""From a Hub name or a directory to a quantized model."""

import copy
import importlib
import os
from pathlib import Path
from typing import Any

lazy import transformers
lazy from safetensors import SafetensorError

from ..checkpoints.model_config import (
    HUB_OPTIONS,
    check_sizes,
    explaining_config_errors,
    get_dtype_entry,
    get_stored_quantization,
    read_config_file,
)
from ..checkpoints.validation import check_type, naming_checkpoint, parse_float_dtype
from .config import QLinearConfig, is_own_config
from .model_state import optimize_override
from .saving import get_quantized_parameters
lazy from ..checkpoints.importers import get_importer
lazy from ..checkpoints.importers.gguf_model import load_gguf_model


def from_pretrained(name_or_path: str | os.PathLike[str], model_class: Any = None, **options: Any) -> Any:
    """A quantized model that is ready to run.

    name_or_path: a float checkpoint, one from `save_pretrained`, or one of compressed-tensors, GPTQ, AWQ or fp8.
        With `gguf_file=`, the repository or directory of that file.
    model_class: a class of transformers or diffusers, or an Auto class. None is the one that config.json names.
    options: those of `QLinearConfig`, and those of the library's `from_pretrained`, such as `dtype` and `device_map`.
    """
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"name_or_path is a {type(name_or_path).__name__}; accepted: a Hub name or a directory")
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"model_class is {model_class!r}; accepted: a model class of transformers or diffusers")
    if "quantization_config" in options:
        raise TypeError("quantization_config is given; accepted: its options as keyword arguments, such as bits=4")
    name, given = os.fspath(name_or_path), [key for key in QLinearConfig.get_option_names() if key in options]
    quantization_config = QLinearConfig(**{key: options.pop(key) for key in given})
    requested = {key: getattr(quantization_config, key) for key in given}  # normalized, as the saved ones are
    if options.get("gguf_file"):
        return _load_gguf_model(name, model_class, quantization_config, requested, options)

    with naming_checkpoint(name):
        values = options["config"].to_dict() if "config" in options else _read_config(name, model_class, options)
        with explaining_config_errors(values, check_sizes(values)):
            return _load_model(name, model_class, values, quantization_config, requested, options)


def _load_model(
    name: str,
    model_class: Any,
    values: dict[str, Any],
    config: QLinearConfig,
    requested: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    """`values` are the entries of config.json."""
    if get_dtype_entry(options) in (None, "auto") and not isinstance(dtype := get_dtype_entry(values), dict | None):
        parse_float_dtype("dtype", dtype)
    if is_own_config(stored := get_stored_quantization(values)):
        config = _merge_saved_options(stored, requested)  # type: ignore[arg-type]
    elif stored:
        get_importer(stored)  # refuses an unsupported scheme before anything is downloaded
        config.source_config = stored
    model_class = model_class or _find_model_class(values)
    load = _load_diffusers_model if "_class_name" in values else _load_transformers_model
    try:
        result = load(name, model_class, config, options)
    except SafetensorError as error:
        raise ValueError(f"a weights file is truncated or damaged ({error})") from None
    if stored:
        _check_weight_format(result[0] if isinstance(result, tuple) else result, requested)
    return result


def _read_config(name: str, model_class: Any, options: dict[str, Any]) -> dict[str, Any]:
    hub_options = {key: options[key] for key in HUB_OPTIONS if key in options}
    read_config_file(Path(name, options.get("subfolder") or ""))  # the libraries' readers check no types
    if hasattr(model_class, "load_config"):  # of diffusers, which does not require transformers
        return dict(model_class.load_config(name, **hub_options))
    if not (values := transformers.PreTrainedConfig.get_config_dict(name, **hub_options)[0]):
        raise ValueError(
            "it has no config.json, or an empty one; accepted: the directory of one model. "
            "Use subfolder= for a pipeline's component, gguf_file= for GGUF, and load_adapter for an adapter"
        )
    return dict(values)


def _find_model_class(values: dict[str, Any]) -> Any:
    library = importlib.import_module("diffusers" if "_class_name" in values else "transformers")
    auto_map = check_type("auto_map", values.get("auto_map") or {}, dict)
    auto_class_names = [key for key in auto_map if key.startswith("AutoModel")]
    class_names = [values["_class_name"]] if "_class_name" in values else values.get("architectures") or ["AutoModel"]
    check_type("architectures", class_names, list, str)
    # A class in the checkpoint's own code is reached through the most specific Auto class that it registers.
    preferred = [key for key in auto_class_names if key == "AutoModelForCausalLM"] + auto_class_names
    for class_name in [*class_names, *preferred]:
        if hasattr(getattr(library, class_name, None), "from_pretrained"):
            return getattr(library, class_name)
    raise ValueError(f"it has the architecture {class_names}, which {library.__name__} lacks; pass model_class")


def _check_requested_option(option: str, value: Any, saved_value: Any) -> None:
    if value != saved_value:
        raise ValueError(
            f"{option} is {value!r}, but the checkpoint was quantized with {option}={saved_value!r}; "
            "accepted: the saved value. For another one, load the float checkpoint"
        )


def _merge_saved_options(stored: dict[str, Any], requested: dict[str, Any]) -> QLinearConfig:
    saved = QLinearConfig.from_dict(stored)
    saved.optimize = requested.get("optimize", True)
    for option, value in requested.items():
        if option != "group_size":  # the config may lack it, so it is compared with the loaded weights
            _check_requested_option(option, value, getattr(saved, option))
    return saved


def _check_weight_format(model: Any, requested: dict[str, Any]) -> None:
    formats = [parameter.quantized.format for parameter in get_quantized_parameters(model).values()]
    narrowest = min(formats, key=lambda format: (format.bits, -format.group_size))
    for option in ("bits", "group_size"):
        if requested.get(option) is not None:
            _check_requested_option(option, requested[option], getattr(narrowest, option) or None)


def _load_transformers_model(name: str, model_class: Any, config: QLinearConfig, options: dict[str, Any]) -> Any:
    if config.format_version is None and config.source_config is None:
        return model_class.from_pretrained(name, quantization_config=config, **options)
    # transformers would use the stored quantization_config in place of the argument.
    if "config" in options:
        model_config = copy.deepcopy(options.pop("config"))
    else:
        kept = {key: options[key] for key in (*HUB_OPTIONS, "trust_remote_code") if key in options}
        dtype_options = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
        config_class = getattr(model_class, "config_class", None) or transformers.AutoConfig
        model_config, options = config_class.from_pretrained(name, return_unused_kwargs=True, **options)
        options = {key: value for key, value in options.items() if key != "name_or_path"} | kept | dtype_options
    for holder in (model_config, model_config.get_text_config(decoder=True)):
        vars(holder).pop("quantization_config", None)
    return model_class.from_pretrained(name, config=model_config, quantization_config=config, **options)


def _load_diffusers_model(name: str, model_class: Any, config: QLinearConfig, options: dict[str, Any]) -> Any:
    if config.source_config is not None:
        method = config.source_config["quant_method"]
        raise ValueError(f"it is quantized with {method}; accepted for diffusers: float or saved by this package")
    if config.format_version is not None:
        with optimize_override.set(config.optimize):
            return model_class.from_pretrained(name, **options)
    return model_class.from_pretrained(name, quantization_config=config, **options)


def _load_gguf_model(
    name: str, model_class: Any, config: QLinearConfig, requested: dict[str, Any], options: dict[str, Any]
) -> Any:
    if config.skip is not None or not config.embeddings:
        raise ValueError("skip or embeddings is given; accepted with gguf_file: neither, since the file decides")
    device = options.pop("device_map", None)
    if isinstance(device, dict) or device in ("auto", "balanced", "balanced_low_0", "sequential"):
        raise ValueError(f"device_map is {device!r}; accepted with gguf_file: one device, such as 'xpu'")
    model = load_gguf_model(name, options.pop("gguf_file"), model_class, activations=config.activations, **options)
    _check_weight_format(model, requested)
    model.hf_quantizer = transformers.quantizers.AutoHfQuantizer.from_config(config)
    model.hf_quantizer.is_loading = False
    model.is_quantized, model.quantization_method = True, config.quant_method
    return model.hf_quantizer.postprocess_model(model.to(device) if device is not None else model)
