"""Quantized weights in the modules that accelerate offloads. Nothing here imports accelerate."""

import contextlib
import dataclasses
import functools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..nn.module import get_state_prefix
from ..nn.parameter import QuantizedParameter
from ..weight import STATE_KEYS, QuantizedWeight, creating_persistent_tensors

type Directory = str | os.PathLike[str] | None

_CPU = torch.device("cpu")
_mapped_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def move_to_file(tensor: Tensor, directory: Directory) -> Tensor:
    """A CPU copy that maps an unnamed file, so it takes only memory that the operating system can reclaim."""
    if tensor.untyped_storage() in _mapped_storages or tensor.numel() == 0:
        return tensor
    if directory is not None:
        os.makedirs(directory, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file, creating_persistent_tensors():
        file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
        file.flush()
        mapped = torch.frombuffer(mmap.mmap(file.fileno(), 0, trackfd=False), dtype=tensor.dtype).view(tensor.shape)
    _mapped_storages.add(mapped.untyped_storage())
    return mapped


def move_weight_to_file(weight: QuantizedWeight, directory: Directory) -> None:
    weight.packed = move_to_file(weight.packed, directory)


class OffloadedParameter:
    """A quantized weight in the packed layout of its execution device, so that a forward call only copies bytes."""

    def __init__(self, like: QuantizedParameter, weight: QuantizedWeight, device: torch.device) -> None:
        self.like, self.is_transposed = torch.empty(like.shape, dtype=like.dtype, device="meta"), like.is_transposed
        self.device = device
        weight = weight if weight.device == device else weight.to(device)
        self.weight = weight if device == _CPU else weight.to(torch.device("meta"))
        self.host_tensors = {} if device == _CPU else {name: t.cpu() for name, t in weight.get_tensors().items()}

    def move_to_file(self, directory: Directory) -> None:
        if self.host_tensors:
            self.host_tensors["packed"] = move_to_file(self.host_tensors["packed"], directory)
        else:
            move_weight_to_file(self.weight, directory)

    def load(self) -> QuantizedParameter:
        tensors: dict[str, Any] = {name: tensor.to(self.device) for name, tensor in self.host_tensors.items()}
        weight = dataclasses.replace(self.weight, **tensors) if tensors else self.weight
        return QuantizedParameter(weight, self.like, self.is_transposed)


class OffloadedWeights(Mapping[str, Tensor]):
    """A hook's `weights_map`, with the weights that the state dict which accelerate took does not have by name."""

    def __init__(self, base: Mapping[str, Tensor]) -> None:
        self.base = base
        self.stored: dict[str, Tensor | OffloadedParameter] = {}
        # accelerate's PrefixedDataset over an OffloadedWeightsLoader or a dictionary
        self.prefix: str = getattr(base, "prefix", "")
        self.source: Any = getattr(base, "dataset", base)
        self.memory: dict[str, Tensor] = getattr(self.source, "state_dict", self.source)
        self.directory: Directory = getattr(self.source, "save_folder", None)
        self.disk_names: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        value = self.stored[name] if name in self.stored else self.base[name]
        return value.load() if isinstance(value, OffloadedParameter) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def is_on_disk(self, name: str) -> bool:
        return name in self.disk_names or self.prefix + name in getattr(self.source, "index", ())

    def store_tensor(self, name: str, tensor: Tensor, device: torch.device) -> None:
        """Replaces the map's value for `name`, which then releases its own."""
        if self.is_on_disk(name):
            self.disk_names.add(name)
        self.memory.pop(self.prefix + name, None)
        if isinstance(tensor, QuantizedParameter):
            self.stored[name] = stored = OffloadedParameter(tensor, tensor.quantized, device)
            if name in self.disk_names:
                stored.move_to_file(self.directory)
        else:
            self.stored[name] = (
                move_to_file(tensor, self.directory) if name in self.disk_names else tensor.detach().cpu()
            )

    def store_entries(self, name: str, parameter: QuantizedParameter, device: torch.device) -> None:
        """Packs the weight once from the map's state entries. If the map has none, `parameter` is the weight."""
        module_name, separator, own_name = name.rpartition(".")
        prefix = module_name + separator + get_state_prefix(own_name)
        index = getattr(self.source, "index", ())
        keys = [key for key in STATE_KEYS if any(self.prefix + prefix + key in part for part in (self.memory, index))]
        if any(self.is_on_disk(prefix + key) for key in keys) or parameter.untyped_storage() in _mapped_storages:
            self.disk_names.add(name)
        if state := {key: self.base[prefix + key] for key in keys}:
            weight = getattr(state[keys[0]], "quantized", None)
            weight = weight or QuantizedWeight.from_state(state, parameter.quantized.shape, _CPU, self.prefix + prefix)
            parameter = QuantizedParameter(weight, parameter, parameter.is_transposed)
        if parameter.is_meta:
            raise ValueError(f"{self.prefix}{name} is on the meta device, and the offloaded weights do not have it")
        for key in keys if device != _CPU else ():  # on the CPU they share the packed weight
            self.memory.pop(self.prefix + prefix + key, None)
        self.store_tensor(name, parameter, device)


def get_execution_device(hook: Any) -> torch.device:
    device = hook.execution_device
    return _CPU if device is None else torch.empty(0, device=device).device


def _wrap_weights_map(hook: Any) -> OffloadedWeights:
    if not isinstance(hook.weights_map, OffloadedWeights):
        hook.weights_map = OffloadedWeights(hook.weights_map)
    return hook.weights_map


def prepare_offload_hook(hook: Any, module: nn.Module) -> None:
    """Before an AlignDevicesHook moves the weights of `module` to the meta device."""
    for name, parameter in module.named_parameters(recurse=hook.place_submodules, remove_duplicate=False):
        if isinstance(parameter, QuantizedParameter) and name not in (weights := _wrap_weights_map(hook)).stored:
            weights.store_entries(name, parameter, get_execution_device(hook))


def _iterate_offload_hooks(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for module in model.modules():
        hooks = [vars(module).get("_hf_hook")]
        while hooks:
            hook = hooks.pop()
            hooks += getattr(hook, "hooks", ())  # a SequentialHook
            if getattr(hook, "offload", False) is True:
                yield module, hook


def _set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    module_name, _, key = name.rpartition(".")
    owner = module.get_submodule(module_name)
    (owner._parameters if key in owner._parameters else owner._buffers)[key] = tensor  # type: ignore[assignment]


def _get_tensors(module: nn.Module, hook: Any) -> dict[str, Tensor]:
    options = {"recurse": hook.place_submodules, "remove_duplicate": False}
    return dict(module.named_parameters(**options)) | dict(module.named_buffers(**options))


def _load_tensor(weights: OffloadedWeights, name: str, old: Tensor, loaded: dict[object, Tensor]) -> Tensor:
    """`loaded` holds earlier results by the identity of their source, so that tied weights are tied again."""
    value = weights[name]
    if isinstance(value, QuantizedParameter):
        return loaded.setdefault(value.quantized, value if value.device == _CPU else value.to(_CPU))
    is_stored_on_disk = weights.is_on_disk(name) and name not in weights.stored
    key = id(old) if is_stored_on_disk else (value.data_ptr(), value.shape, value.stride())
    if key not in loaded:
        value = move_to_file(value, weights.directory) if is_stored_on_disk else value
        loaded[key] = nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
    return loaded[key]


def _is_equal(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, QuantizedParameter) and isinstance(second, QuantizedParameter):
        parts = [parameter.quantized.get_tensors() for parameter in (first, second)]
        return parts[0].keys() == parts[1].keys() and all(
            map(_is_equal, parts[0].values(), parts[1].values(), strict=True)
        )
    return type(first) is type(second) and first.device == second.device and torch.equal(first, second)


def _restore_ties(model: nn.Module) -> None:
    """Offloading to disk stores a tied weight under each name. transformers' models list those that were tied."""
    for module in model.modules():
        if tied_names := vars(module).get("all_tied_weights_keys"):
            parameters = dict(module.named_parameters(remove_duplicate=False))
            for target, source in tied_names.items():
                if {target, source} <= parameters.keys() and _is_equal(parameters[target], parameters[source]):
                    _set_tensor(module, target, parameters[source])


@contextlib.contextmanager
def onload_weights(model: nn.Module) -> Iterator[None]:
    """Offloaded modules have their tensors on the CPU within the block, and offload what they hold at its end.

    Tensors that were offloaded to disk are mapped, not read.
    """
    hooks = list(_iterate_offload_hooks(model)) if isinstance(model, nn.Module) else []
    loaded: dict[object, Tensor] = {}
    originals = [_get_tensors(module, hook) for module, hook in hooks]  # keeps their ids unique
    with contextlib.ExitStack() as cleanup:
        for (module, hook), tensors in zip(hooks, originals, strict=True):
            weights = _wrap_weights_map(hook)
            with creating_persistent_tensors():
                values = {
                    name: _load_tensor(weights, name, old, loaded) for name, old in tensors.items() if old.is_meta
                }
            for name, value in values.items():
                _set_tensor(module, name, value)
            cleanup.callback(_offload_again, module, hook, hook.execution_device, list(values))
            hook.offload, hook.execution_device = False, _CPU
        loaded.clear()
        if hooks:
            _restore_ties(model)
        yield


def with_onloaded_weights[Function: Callable[..., Any]](function: Function) -> Function:
    """For a function whose first argument is a model."""

    @functools.wraps(function)
    def run(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with onload_weights(model):
            return function(model, *args, **kwargs)

    return cast(Function, run)


def _offload_again(module: nn.Module, hook: Any, execution_device: Any, names: list[str]) -> None:
    hook.offload, hook.execution_device = True, execution_device
    tensors = _get_tensors(module, hook)
    with creating_persistent_tensors():
        for name in tensors.keys() & names:
            tensor = tensors[name]
            hook.weights_map.store_tensor(name, tensor, get_execution_device(hook))
            empty = tensor.to("meta")
            is_plain_parameter = type(tensor) is nn.Parameter
            _set_tensor(module, name, nn.Parameter(empty, tensor.requires_grad) if is_plain_parameter else empty)
