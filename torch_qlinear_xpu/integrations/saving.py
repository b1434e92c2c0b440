"""`save_pretrained` for a quantized model, on top of that of transformers or diffusers."""

import contextlib
import mmap
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.safetensors_file import write_safetensors
from ..nn.parameter import QuantizedParameter
from ..nn.state_entries import make_state_entries
from ..nn.virtual_tensor import DerivedTensor
from ..weight import STATE_KEYS, State
from .config import FORMAT_VERSION, QLinearConfig, is_own_config
from .model_state import get_quantization_config, set_quantization_config
from .offloading import onload_weights
from .saved_weights import get_entry_prefix, make_checksum_tensor

# A weights file, a shard or an index. The first group is the name with any variant.
_WEIGHTS_FILE = re.compile(r"(.+?)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index(\.\w+)?\.json)?")


class _SavedEntry(DerivedTensor):
    """The libraries inspect every tensor's storage before writing any, which would unpack the whole model."""

    _untouched_storage: torch.UntypedStorage | None = None

    def untyped_storage(self) -> torch.UntypedStorage:
        if self._untouched_storage is None:
            pages = mmap.mmap(-1, self.nbytes, mmap.MAP_PRIVATE)  # address space only, since nothing accesses it
            self._untouched_storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        return self._untouched_storage


def write_shard(write: Callable[..., None], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Wraps safetensors' `save_file`, to unpack quantized weights a block at a time."""
    if len(args) != 2 or not isinstance(args[0], dict) or not any(type(t) is _SavedEntry for t in args[0].values()):
        return write(*args, **kwargs)
    write_safetensors(Path(args[1]), args[0], kwargs.get("metadata") or {})


def get_quantized_parameters(model: nn.Module) -> dict[str, QuantizedParameter]:
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in parameters if isinstance(parameter, QuantizedParameter)}


def make_saved_state(model: nn.Module, state_dict: Mapping[str, Tensor] | None, tied_names: Mapping[str, str]) -> State:
    """`tied_names` maps each weight that the loader will tie to the weight that it shares."""
    tensors = dict(model.state_dict() if state_dict is None else state_dict)
    parameters = get_quantized_parameters(model)
    for name, parameter in parameters.items():
        prefix = get_entry_prefix(name)
        state = {key: tensors.pop(prefix + key) for key in STATE_KEYS if prefix + key in tensors}
        if isinstance(
            weight := tensors.get(name), QuantizedParameter
        ):  # a float module that was tied to a quantized one
            del tensors[name]
            state = make_state_entries(weight.quantized)
        source = parameters.get(tied_names.get(name, ""))
        if not state or (source is not None and source.quantized is parameter.quantized):
            continue
        if parameter.is_meta and state_dict is None:
            raise ValueError(f"{name} is on the meta device and has no values to save")
        tensors[name] = make_checksum_tensor(state)
        for key, entry in state.items():
            if isinstance(entry, DerivedTensor):
                entry = _SavedEntry(entry, entry.device, entry.quantized, entry.read, entry.write)
            tensors[prefix + key] = entry
    return tensors


def _describe_quantization(model: nn.Module, parameters: Collection[QuantizedParameter]) -> dict[str, Any]:
    config = get_quantization_config(model)
    narrowest = min((parameter.quantized for parameter in parameters), key=lambda weight: weight.format.bits)
    if not isinstance(config, QLinearConfig):
        config = QLinearConfig(activations="float" if narrowest.has_float_activations else "int8", optimize=False)
    return config.to_dict() | {"bits": narrowest.format.bits, "format_version": FORMAT_VERSION}


@contextlib.contextmanager
def override_attributes(model: nn.Module, **values: Any) -> Iterator[None]:
    """A value of None hides the attribute."""
    originals = {name: vars(model).pop(name) for name in values if name in vars(model)}
    vars(model).update({name: value for name, value in values.items() if value is not None})
    try:
        yield
    finally:
        for name in values:
            vars(model).pop(name, None)
        vars(model).update(originals)


def involves_quantized_weights(model: nn.Module, directory: Path) -> bool:
    """Whether the model has some, says so, or would replace some in `directory`."""
    config_path = directory / "config.json"
    replaces_quantized = (
        config_path.is_file() and f'"{QLinearConfig.quant_method}"'.encode() in config_path.read_bytes()
    )
    return replaces_quantized or is_own_config(get_quantization_config(model)) or bool(get_quantized_parameters(model))


@contextlib.contextmanager
def describing_weights(model: nn.Module) -> Iterator[None]:
    """Within the block, the model's config says what its weights now are, however they came to be so."""
    original, parameters = get_quantization_config(model), get_quantized_parameters(model).values()
    if parameters or is_own_config(original):
        set_quantization_config(model, _describe_quantization(model, parameters) if parameters else None)
    try:
        hidden = dict.fromkeys(("hf_quantizer", "hf_device_map") if parameters else ())
        with onload_weights(model), override_attributes(model, **hidden):
            yield
    finally:
        set_quantization_config(model, original)


def _parse_weights_file_name(name: str) -> tuple[str, str] | None:
    """(name with any variant, extension), which the files of one set of weights have in common."""
    match = _WEIGHTS_FILE.fullmatch(name)
    return (match[1] + (match[5] or ""), match[3]) if match else None


@contextlib.contextmanager
def replacing_files(directory: Path) -> Iterator[Path]:
    """Yields a temporary directory whose files then replace those of `directory`, so a failed save changes nothing.

    Weights of an earlier save are removed. The libraries leave some, and would load those in place of the new ones.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".saving-") as parent:
        temporary_directory = Path(parent, directory.resolve().name)  # its name is the default for push_to_hub
        temporary_directory.mkdir()
        yield temporary_directory
        written = {path.name: path for path in temporary_directory.iterdir()}
        for name, path in written.items():
            path.replace(directory / name)
    replaced_weights = set(filter(None, map(_parse_weights_file_name, written)))
    replaced_weights |= {(name, "safetensors") for name, _ in replaced_weights}  # which loaders prefer to .bin
    for path in directory.iterdir():
        if path.name not in written and _parse_weights_file_name(path.name) in replaced_weights:
            path.unlink()
