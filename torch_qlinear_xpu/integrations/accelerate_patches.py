"""Lets accelerate offload, measure and load quantized weights. It looks for them by name in state dicts."""

import contextvars
import inspect
from collections.abc import Callable
from typing import Any

import accelerate
import torch
import wrapt
from accelerate.utils import modeling
from torch import Tensor, nn

from ..nn.module import is_checksum_tensor
from ..nn.parameter import QuantizedParameter
from ..quantization.module_replacement import disable_float_fast_paths
from ..weight import STATE_KEYS
from .offloading import move_weight_to_file, prepare_offload_hook
from .patching import Arguments, Keywords, patch_everywhere
from .saved_weights import has_saved_weights, pop_saved_weights
from .saving import get_quantized_parameters
from .streaming import get_slot, install_weight


@wrapt.patch_function_wrapper(accelerate.hooks, "AlignDevicesHook.init_hook")
def init_hook(initialize: Callable[..., nn.Module], hook: Any, args: Arguments, kwargs: Keywords) -> nn.Module:
    if hook.offload and hook.weights_map is not None:
        prepare_offload_hook(hook, *args, **kwargs)
    return initialize(*args, **kwargs)


@patch_everywhere(modeling)
def compute_module_sizes(compute: Callable[..., Any], _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """accelerate multiplies the element count by the size of the float dtype."""
    sizes = compute(*args, **kwargs)
    for name, parameter in get_quantized_parameters(next(iter([*args, *kwargs.values()]))).items():
        if name in sizes:
            parts, excess = name.split("."), sizes[name] - parameter.nbytes
            for length in range(len(parts) + 1):
                sizes[".".join(parts[:length])] -= excess
    return sizes


class _DeferredTensors:
    """The tensors of quantized weights, which are loaded after `load_checkpoint_in_model` returns."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = dict(model.named_parameters(remove_duplicate=False))
        self.model_names = self.parameters.keys() | dict(model.named_buffers(remove_duplicate=False))
        self.tensors: dict[str, Tensor] = {}

    def defer_tensors(self, shard: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in list(shard):
            parameter = self.parameters.get(name)
            is_entry = name.rpartition(".")[2] in STATE_KEYS and name not in self.model_names
            is_checksum = parameter is not None and parameter.dim() > 1 and is_checksum_tensor(shard[name])
            if is_entry or is_checksum or isinstance(parameter, QuantizedParameter):
                self.tensors[name] = shard.pop(name)
        return shard


_deferred: contextvars.ContextVar[_DeferredTensors | None] = contextvars.ContextVar("deferred", default=None)


@wrapt.patch_function_wrapper(modeling, "load_state_dict")
def load_shard(load: Callable[..., Any], _: Any, args: Arguments, kwargs: Keywords) -> Any:
    shard, deferred = load(*args, **kwargs), _deferred.get()
    return shard if deferred is None else deferred.defer_tensors(shard)


def _get_destination(name: str, device_map: dict[str, Any] | None, default: torch.device) -> Any:
    while device_map and name and name not in device_map:
        name = name.rpartition(".")[0]
    return (device_map or {}).get(name, "cpu" if default.type == "meta" else default)


@patch_everywhere(modeling)
def load_checkpoint_in_model(load: Callable[..., None], _: Any, args: Arguments, kwargs: Keywords) -> None:
    """Loads quantized weights into float or quantized layers, and float weights into quantized layers."""
    arguments = inspect.signature(load).bind(*args, **kwargs).arguments
    model = arguments["model"]
    deferred = _DeferredTensors(model)
    with _deferred.set(deferred):
        load(*args, **kwargs)
    if not deferred.tensors:
        return
    dtype = arguments.get("dtype")
    dtype = getattr(torch, dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
    saved = pop_saved_weights(deferred.tensors) if has_saved_weights(deferred.tensors) else {}
    sources = deferred.tensors | saved
    for name, old in deferred.parameters.items():
        if name not in sources:
            continue
        destination = _get_destination(name, arguments.get("device_map"), old.device)
        device = torch.device("cpu" if destination == "disk" else destination)
        if name in saved:
            parameter = saved[name].make_parameter(model, name, device, dtype)
        elif deferred.tensors[name].shape == old.shape and isinstance(old, QuantizedParameter):
            parameter = old.quantize_like(deferred.tensors[name].to(device, dtype or old.dtype))
        else:
            raise ValueError(f"{name} has shape {list(deferred.tensors[name].shape)}; accepted: {list(old.shape)}")
        if destination == "disk":
            move_weight_to_file(parameter.quantized, arguments.get("offload_folder"))
        tied = [other for other, tensor in deferred.parameters.items() if tensor is old and other not in sources]
        install_weight([get_slot(model, other) for other in (name, *tied)], parameter)
    disable_float_fast_paths(model)
