"""What diffusers' quantizer interface has no hook for."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import wrapt
from diffusers.models import model_loading_utils, modeling_utils
from torch import Tensor, nn

from ..checkpoints.validation import naming_checkpoint
from ..quantization.module_replacement import disable_float_fast_paths
from .config import is_own_config
from .offloading import move_weight_to_file
from .patching import Arguments, Keywords
from .saved_weights import has_saved_weights, pop_saved_weights, split_saved_attentions
from .saving import (
    describing_weights,
    involves_quantized_weights,
    make_saved_state,
    override_attributes,
    replacing_files,
    write_shard,
)
from .streaming import StreamingConversion, get_slot, install_weight

wrapt.wrap_function_wrapper("safetensors.torch", "save_file", write_shard)


class _CheckpointLoader:
    """One call of `ModelMixin._load_pretrained_model`. The checkpoint's tensors are mapped, so they take no memory."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments, self.model = arguments, arguments["model"]
        shards = [arguments["state_dict"]] if arguments["state_dict"] is not None else arguments["resolved_model_file"]
        self.tensors: dict[str, Tensor] = {}
        for shard in shards:
            self.tensors |= model_loading_utils.load_state_dict(shard, arguments.get("disable_mmap", False))

    def _get_dtype(self, name: str) -> torch.dtype:
        is_float32 = not set(self.arguments.get("keep_in_fp32_modules") or ()).isdisjoint(name.split("."))
        return torch.float32 if is_float32 else self.arguments.get("dtype") or self.model.get_parameter(name).dtype

    def _get_destination(self, name: str) -> Any:
        return model_loading_utils._determine_param_device(name, self.arguments.get("device_map"))

    def _get_device(self, name: str) -> torch.device:
        return torch.device("cpu" if (destination := self._get_destination(name)) == "disk" else destination)

    def _offload(self, name: str, parameter: Any) -> None:
        if self._get_destination(name) == "disk":
            move_weight_to_file(parameter.quantized, self.arguments.get("offload_folder"))

    def _load_float_tensors(self, load: Callable[..., Any], deferred_names: Any) -> Any:
        return load(**self.arguments | {"state_dict": self.tensors, "loaded_keys": [*self.tensors, *deferred_names]})

    def _set_float_parameter(self, name: str, tensor: Tensor) -> None:
        setattr(*get_slot(self.model, name), nn.Parameter(tensor.to(self._get_device(name), self._get_dtype(name))))

    def load_saved_model(self, load: Callable[..., Any]) -> Any:
        weights = pop_saved_weights(self.tensors)
        split_saved_attentions(self.model, {*weights, *self.tensors})
        expected = self.model.state_dict().keys()
        if missing := expected - {*weights, *self.tensors}:
            raise ValueError(f"checkpoint is missing tensor {min(missing)!r}, which the model requires")
        result = self._load_float_tensors(load, weights)
        for name in filter(expected.__contains__, weights):
            parameter = weights[name].make_parameter(self.model, name, self._get_device(name), self._get_dtype(name))
            install_weight([get_slot(self.model, name)], parameter)
            self._offload(name, parameter)
        disable_float_fast_paths(self.model)
        return result

    def load_float_model(self, load: Callable[..., Any], conversion: StreamingConversion) -> Any:
        shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        names = [name for name in shapes if name in self.tensors and self.tensors[name].shape == shapes[name]]
        weights = {name: self.tensors.pop(name) for name in names if conversion.is_pending(name)}
        result = self._load_float_tensors(load, weights)
        for name in names:  # biases and norm gains decide how a weight is quantized, also if they are offloaded
            if len(shapes[name]) == 1 and self.model.get_parameter(name).is_meta:
                self._set_float_parameter(name, self.tensors[name])
        for name in list(weights):
            weight = weights.pop(name).to(self._get_device(name))
            if (parameter := conversion.convert(name, weight, self._get_dtype(name))) is None:
                self._set_float_parameter(name, weight)
            else:
                self._offload(name, parameter)
        conversion.finish()
        return result


@wrapt.patch_function_wrapper(modeling_utils, "ModelMixin._load_pretrained_model")
def load_tensors(load: Callable[..., Any], _: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Recognizes quantized weights by their entries, also where the config does not announce them."""
    arguments = inspect.signature(load).bind(*args, **kwargs).arguments
    quantizer: Any = arguments.get("hf_quantizer")
    is_active = is_own_config(getattr(quantizer, "quantization_config", None))
    is_saved = has_saved_weights(arguments["loaded_keys"])
    if not is_active and not is_saved:
        return load(*args, **kwargs)
    loader = _CheckpointLoader(arguments)
    if is_active:
        quantizer.is_loading = False
    with naming_checkpoint(arguments["pretrained_model_name_or_path"]):
        if is_saved:
            return loader.load_saved_model(load)
        config = quantizer.quantization_config
        config.check_float_checkpoint()
        quantizer.needs_four_bits = config.bits == 4
        return loader.load_float_model(load, StreamingConversion(loader.model, config))


@wrapt.patch_function_wrapper(modeling_utils, "ModelMixin.save_pretrained")
def save_pretrained(save: Callable[..., None], model: Any, args: Arguments, kwargs: Keywords) -> None:
    save_directory, *others = args or [kwargs.pop("save_directory")]
    if not involves_quantized_weights(model, Path(save_directory)):
        return save(save_directory, *others, **kwargs)
    with (
        describing_weights(model),
        replacing_files(Path(save_directory)) as directory,
        override_attributes(model, state_dict=make_saved_state(model, None, {}).copy),
    ):
        save(str(directory), *others, **kwargs)
