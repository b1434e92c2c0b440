"""The file that `save_model` writes. docs/checkpoints.md describes it."""

import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..nn.module import QuantizedModule, get_state_prefix, iterate_quantized_parameters
from ..nn.parameter import QuantizedParameter
from ..nn.prepacked_weight import PrepackedWeight
from ..nn.state_entries import make_state_entries
from ..weight import State
from .checkpoint import Checkpoint, iterate_named_modules, join_names, strip_compile_wrappers
from .graph_constants import collect_graph_constants
from .safetensors_file import iterate_bytes, read_safetensors, write_safetensors
from .validation import check_type, parse_json_object

VERSION = 2
_VERSION_KEY = "torch_qlinear_xpu"
# key: (container type, item type)
_DESCRIPTION_TYPES = {
    "layers": (dict, str),
    "aliases": (dict, str),
    "training": (list, str),
    "buffers": (dict, bool),
    "graph_constants": (dict, list),
}


def compute_checksum(tensors: State, description: str) -> str:
    checksum = zlib.crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        for block in iterate_bytes(tensor):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _get_module_tensors(module: nn.Module, entries_by_weight: dict[Any, State]) -> State:
    """Buffers that state_dict() omits are included, since a meta-device model has no values for them."""
    if isinstance(module, PrepackedWeight):
        return entries_by_weight.setdefault(module, module.state_dict())
    tensors: State = {}
    for name, tensor in (module._parameters | module._buffers).items():
        if isinstance(tensor, QuantizedParameter):
            entries = entries_by_weight.setdefault(tensor.quantized, make_state_entries(tensor.quantized))
            is_needed = tensor.quantized.input_factors is not None
            tensors |= {get_state_prefix(name) + k: t for k, t in entries.items() if k != "input_factors" or is_needed}
        elif tensor is not None:
            tensors[name] = tensor
    return tensors


def _describe_model(model: nn.Module) -> tuple[State, dict[str, Any]]:
    """(tensors, description)"""
    tensors, aliases, layers, training = {}, {}, {}, []
    buffers: dict[str, bool] = {}
    first_names: dict[Tensor, str] = {}
    entries_by_weight: dict[Any, State] = {}
    for module_name, module in iterate_named_modules(model):
        label = module_name or "the model"
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(f"{label} has extra state, which a safetensors file cannot hold")
        if weights := [weight for _, weight in iterate_quantized_parameters(module)]:
            if not isinstance(module, QuantizedModule):
                raise ValueError(
                    f"{label} has a quantized weight, but is a {type(module).__name__}; accepted: a quantized "
                    "layer. Save an exported module with torch.export.save"
                )
            layers[module_name] = str(weights[0].dtype).removeprefix("torch.")
        if isinstance(module, PrepackedWeight):
            layers[module_name] = "float32"
        else:
            own_buffers = [name for name, buffer in module._buffers.items() if buffer is not None]
            buffers |= {join_names(module_name, n): n not in module._non_persistent_buffers_set for n in own_buffers}
        training += [module_name] * module.training
        for key, tensor in _get_module_tensors(module, entries_by_weight).items():
            name = join_names(module_name, key)
            if tensor.is_meta:
                raise ValueError(f"{name} is on the meta device and has no values to save")
            if first_names.setdefault(tensor, name) == name:
                tensors[name] = tensor
            else:
                aliases[name] = first_names[tensor]
    description = {"layers": layers, "aliases": aliases, "training": training, "buffers": buffers}
    return tensors, description | {"graph_constants": collect_graph_constants(model)}


def write_native_file(model: nn.Module, path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"path is {str(path)!r}, a directory; accepted: a file name")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path is {str(path)!r}, whose directory does not exist")
    tensors, fields = _describe_model(model)
    description = json.dumps(fields)
    metadata = {_VERSION_KEY: str(VERSION), "description": description}
    metadata["crc32"] = compute_checksum(tensors, f"{VERSION} {description}")
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as directory:
        temporary_path = Path(directory, path.name)
        write_safetensors(temporary_path, tensors, metadata)
        if path.exists():
            temporary_path.chmod(path.stat().st_mode)
        temporary_path.replace(path)


def read_native_file(path: Path) -> Checkpoint:
    tensors, metadata = read_safetensors(path)
    version, text = metadata.get(_VERSION_KEY), metadata.get("description", "")
    if version is None:
        raise ValueError("it was not written by save_model; for a compressed-tensors checkpoint, pass its directory")
    if version not in map(str, range(1, VERSION + 1)):
        raise ValueError(f"it has format version {version}, newer than {VERSION}; upgrade torch-qlinear-xpu")
    if metadata.get("crc32") != compute_checksum(tensors, text if version == "1" else f"{version} {text}"):
        raise ValueError("it is damaged: its checksum does not match")
    return _parse_description(tensors, parse_json_object("its description", text))


def make_checkpoint(model: nn.Module) -> Checkpoint:
    """What saving `model` and reading the file would give. It shares the model's memory."""
    return _parse_description(*_describe_model(model))


def _parse_description(tensors: State, description: dict[str, Any]) -> Checkpoint:
    description = {"buffers": {}, "graph_constants": {}} | description  # version 1 lacks these
    for key, types in _DESCRIPTION_TYPES.items():
        check_type(f"description[{key!r}]", description.get(key), *types)
    if absent := set(description["aliases"].values()) - tensors.keys():
        raise ValueError(f"checkpoint is missing tensor {min(absent)!r}, for which it has an alias")
    tensors |= {alias: tensors[name] for alias, name in description["aliases"].items()}
    # Version 1 kept the names of torch.compile's wrappers.
    return Checkpoint(
        {strip_compile_wrappers(name): tensor for name, tensor in tensors.items()},
        {strip_compile_wrappers(name): dtype for name, dtype in description["layers"].items()},
        set(map(strip_compile_wrappers, description["training"])),
        description["buffers"],
        description["graph_constants"],
    )
