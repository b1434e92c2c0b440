"""Checks of config.json and shard indices. transformers builds a model from them before it reads any tensor."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

lazy from huggingface_hub.errors import StrictDataclassError

from .validation import check_type, parse_json_object

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

# Each layer costs time and memory, even on the meta device.
_MAX_LAYER_COUNT, _MAX_SIZE = 1024, 2**31 - 1
# key pattern: (minimum, maximum). The first match applies. Some architectures use 0 or -1 for a part that they lack.
_SIZE_RANGES = {
    r"num_hidden_layers": (0, _MAX_LAYER_COUNT),
    r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|layers_per_block|depth": (-1, _MAX_LAYER_COUNT),
    r"(vocab|hidden|intermediate)_size|head_dim|d_model|n_embd|n_head": (0, _MAX_SIZE),
    r"num_(attention_heads|key_value_heads|local_experts)": (0, _MAX_SIZE),
}


def _iterate_entries(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """(qualified name, key, value) for a config and those of its submodels."""
    for key, value in values.items():
        if isinstance(value, dict) and ("model_type" in value or key == "text_config"):
            yield from _iterate_entries(value, f"{prefix}{key}.")
        else:
            yield prefix + key, key, value


def check_sizes(values: Mapping[str, Any]) -> dict[str, int]:
    """Returns the sizes by name."""
    sizes = {}
    for name, key, value in _iterate_entries(values):
        limits = next((limits for pattern, limits in _SIZE_RANGES.items() if re.fullmatch(pattern, key)), None)
        if limits and isinstance(value, int):
            if not limits[0] <= value <= limits[1]:
                raise ValueError(f"{name} is {value}; accepted: {limits[0]} to {limits[1]}")
            sizes[name] = value
    return sizes


@contextlib.contextmanager
def explaining_config_errors(values: Mapping[str, Any], sizes: Mapping[str, int]) -> Iterator[None]:
    """For a block that builds a config or a model from `values`, among which are `sizes`."""
    try:
        yield
    except StrictDataclassError as error:
        raise ValueError(f"its config is invalid: {' '.join(str(error).split())}") from None
    except ZeroDivisionError as error:
        reported_sizes = {name: size for name, size in sizes.items() if size == 0} or sizes
        listing = ", ".join(f"{name} is {size}" for name, size in reported_sizes.items())
        raise ValueError(f"the sizes in its config lead to a division by zero: {listing}") from error
    except KeyError as error:  # the libraries look up names, such as an activation's, without checking them
        for name, _, value in _iterate_entries(values):
            if isinstance(value, str) and error.args == (value,):
                raise ValueError(f"{name} is {value!r}; accepted: a name that the model's library defines") from error
        raise


def get_stored_quantization(values: Mapping[str, Any]) -> dict[str, Any] | None:
    """The quantization_config, which a multimodal model may keep in its text_config."""
    for config in (values, values.get("text_config")):
        stored = config.get("quantization_config") if isinstance(config, dict) else None
        if stored is not None and check_type("quantization_config", stored, dict):
            return stored
    return None


def get_dtype_entry(values: Mapping[str, Any]) -> Any:
    return values.get("torch_dtype") if values.get("dtype") is None else values["dtype"]


def read_config_file(directory: Path) -> dict[str, Any] | None:
    """None if there is no config.json. Also checks the shard indices."""
    for path in directory.glob("*.safetensors.index*.json"):
        index = parse_json_object(path.name, path.read_bytes())
        check_type(f"the weight_map of {path.name}", index.get("weight_map"), dict, str)
        check_type(f"the metadata of {path.name}", index.get("metadata"), dict)
        if not index["weight_map"]:
            raise ValueError(f"the weight_map of {path.name} is empty; accepted: the file name of each tensor")
    if not (path := directory / "config.json").is_file():
        return None
    values = parse_json_object(path.name, path.read_bytes())
    for key in ("model_type", "transformers_weights"):
        if values.get(key) is not None:
            check_type(key, values[key], str)
    return values
