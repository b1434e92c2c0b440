"""Loading a checkpoint into a transformers model, around the library's own renaming and conversion of tensors."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.accelerate import get_device

from ..nn.parameter import QuantizedParameter
from ..quantization.module_replacement import disable_float_fast_paths, make_parameter
from ..quantization.selection import WeightSlot
from ..weight import QuantizedWeight
from .offloading import move_weight_to_file, onload_weights
from .saved_weights import SavedWeight, get_matrix_shape, pop_saved_weights, split_saved_attentions
from .streaming import StreamingConversion, get_slot, install_weight

type WeightReader = Callable[[tuple[int, ...], torch.device], QuantizedWeight]

_QUANTIZED_SUFFIXES = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")


class CheckpointLoader:
    """One call of `convert_and_load_state_dict_in_model`. It is also the quantizer's conversion operation."""

    def __init__(self, load_tensors: Callable[..., Any], model: Any, tensors: dict[str, Any], load_config: Any) -> None:
        self.load_tensors, self.model, self.tensors, self.load_config = load_tensors, model, dict(tensors), load_config
        self.readers: dict[str, WeightReader] = {}  # of the weights that are quantized already, by the model's name
        self.conversion: StreamingConversion | None = None
        self.unexpected_names: set[str] = set()
        self._index_model()

    def _index_model(self) -> None:
        named = (self.model.named_parameters(remove_duplicate=False), self.model.named_buffers(remove_duplicate=False))
        self.model_tensors: dict[str, Tensor] = {name: tensor for pairs in named for name, tensor in pairs}

    def find_target(self, name: str) -> tuple[str | None, Any]:
        """(the model's name for a checkpoint tensor, the source pattern of the converter that produces it)"""
        transforms = self.load_config.weight_mapping or []
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        for arguments in ((renamings, converters), ([], [])):
            target, pattern = rename_source_key(name, *arguments, self.model.base_model_prefix, self.model_tensors)
            if target in self.model_tensors:
                return target, pattern
        return None, None

    def add_saved_weights(self) -> None:
        """Those that this package wrote."""
        weights = pop_saved_weights(self.tensors)
        if any(weight.checksum is not None for weight in weights.values()):  # saved under the model's own names
            is_same_class = self.model.config.architectures == [type(self.model).__name__]
            renamings = [t for t in self.load_config.weight_mapping or [] if isinstance(t, WeightRenaming)]
            self.load_config = dataclasses.replace(self.load_config, weight_mapping=[] if is_same_class else renamings)
        self._split_attentions(weights)
        for name, weight in weights.items():
            if (target := self.find_target(name)[0]) is None:
                self.unexpected_names.add(name)
            else:
                self.readers[target] = weight.read

    def _split_attentions(self, weights: dict[str, SavedWeight]) -> None:
        projections = [name.removesuffix("q_proj.weight") for name in (*weights, *self.tensors) if "q_proj." in name]
        if any(isinstance(module, nn.MultiheadAttention) for module in self.model.modules()):
            targets = (self.find_target(f"{prefix}out_proj.weight")[0] or "" for prefix in projections)
            names = {target.replace("out_proj.weight", "q_proj.weight") for target in targets}
            _skip_initialization(self.model, split_saved_attentions(self.model, names))
            self._index_model()

    def _check_float_tensors(self, targets: dict[str, str | None]) -> None:
        """The library would cast quantized values to float, and ignore their scales."""
        for name, target in targets.items():
            if target is None and name.endswith(_QUANTIZED_SUFFIXES) and not self.readers:
                raise ValueError(f"{name} is quantized, but config.json has no quantization_config to describe it")
        for name, target in targets.items():
            expected = self.model_tensors.get(target or "")
            is_float = isinstance(expected, nn.Parameter) and expected.is_floating_point()
            if is_float and not (dtype := self.tensors[name][...].dtype).is_floating_point:
                raise ValueError(f"{name} is {dtype}; accepted for a tensor that is not quantized: a float dtype")

    def _tie_weights(self, sources: dict[str, str]) -> None:
        """Ties now what transformers ties after loading: all that the checkpoint does not hold with other values."""
        tied_names = self.model.all_tied_weights_keys
        for target, source in list(tied_names.items()):
            if all(name in sources or name in self.readers for name in (target, source)):
                names = [sources.get(name) for name in (target, source)]
                if None in names or not torch.equal(*(self.tensors[name][...] for name in names)):  # type: ignore[index]
                    del tied_names[target]
                    continue
                del self.tensors[sources.pop(target)]
            module, name = get_slot(self.model, target)
            if name in module._parameters:
                module._parameters[name] = self.model.get_parameter(source)
        self._index_model()

    def _load_vectors(self, sources: dict[str, str], targets: dict[str, str | None]) -> None:
        """Biases and norm gains decide how a weight is quantized, so they are loaded first."""
        vectors = {
            name: tensor
            for name, tensor in self.tensors.items()
            if (target := targets[name]) and self.model_tensors[target].dim() <= 1
        }
        self.load_tensors(
            self.model, vectors, dataclasses.replace(self.load_config, device_map=None, hf_quantizer=None)
        )
        for target, source in self.model.all_tied_weights_keys.items():
            if self.model_tensors[target].dim() == 1 and target not in sources:
                setattr(*get_slot(self.model, target), self.model.get_parameter_or_buffer(source))

    def _untie_float_weights(self, sources: dict[str, str]) -> None:
        """A head that is tied to a float embedding gets a quantized copy, so both load the same checkpoint tensor."""
        tied_names = self.model.all_tied_weights_keys
        for target, source in list(tied_names.items()):
            if (
                self.is_pending(target)
                and not self.is_pending(source)
                and (name := sources.get(source, sources.get(target)))
            ):
                self.tensors[source if source not in sources else target] = self.tensors[name]
                del tied_names[target]

    def load(self, make_conversion: Callable[[], StreamingConversion] | None, disk_offload_index: Any) -> Any:
        """Returns what `convert_and_load_state_dict_in_model` returns."""
        targets = {name: self.find_target(name)[0] for name in self.tensors}
        sources = {target: name for name, target in targets.items() if target}
        self._check_float_tensors(targets)
        self._tie_weights(sources)
        if make_conversion:
            self.conversion = make_conversion()
            self._load_vectors(sources, targets)
            self._untie_float_weights(sources)
        slots: dict[int, list[WeightSlot]] = defaultdict(list)
        for name, tensor in self.model_tensors.items():
            slots[id(tensor)].append(get_slot(self.model, name))
        shapes = {name: get_matrix_shape(self.model, name) for name in self.readers}

        # Without a dtype, the weights that are pending arrive uncast, and other tensors get the model's dtypes.
        load_config = dataclasses.replace(self.load_config, dtype=None)
        info, disk_offload_index = self.load_tensors(self.model, self.tensors, load_config, disk_offload_index)
        _check_loading_info(info, load_config.ignore_mismatched_sizes)
        for name, read in self.readers.items():
            device = torch.device(get_device(self.load_config.device_map, name, valid_torch_device=True))
            parameter = make_parameter(*get_slot(self.model, name), read(shapes[name], device), self._get_dtype(name))
            install_weight(slots[id(self.model_tensors[name])], parameter)
            self._offload(name, parameter)
        self._index_model()
        quantized = {name for name, tensor in self.model_tensors.items() if isinstance(tensor, QuantizedParameter)}
        tied_names = self.model.all_tied_weights_keys
        for name in quantized:
            # A tied weight stays missing, since `tie_weights` dequantizes both to compare them if neither is.
            if tied_names.get(name) not in quantized:
                info.missing_keys.discard(name)
            (disk_offload_index or {}).pop(name, None)
        info.unexpected_keys |= self.unexpected_names
        if self.conversion:
            self.conversion.finish()
            split_names = [name for name, module in self.model.named_modules() if module in self.conversion.attentions]
            _skip_initialization(self.model, split_names)
        disable_float_fast_paths(self.model)
        return info, disk_offload_index

    def load_adapter(self, disk_offload_index: Any) -> Any:
        """Into a quantized model. An adapter's file may also hold the float embedding table and head."""
        for name in list(self.tensors):
            target, pattern = self.find_target(name)
            if pattern is None and isinstance(weight := self.model_tensors.get(target or ""), QuantizedParameter):
                if (values := self.tensors.pop(name)[...]).shape != weight.shape:
                    raise ValueError(f"{name} has shape {list(values.shape)}; accepted: {list(weight.shape)}")
                with onload_weights(self.model):
                    weight = self.model.get_parameter(target)
                    weight.write(values.to(weight.device, weight.dtype))
        return self.load_tensors(self.model, self.tensors, self.load_config, disk_offload_index)

    def _get_dtype(self, name: str) -> torch.dtype:
        plan = self.load_config.dtype_plan or {}
        planned = (dtype for pattern, dtype in plan.items() if re.search(pattern.replace("*", ".*"), name))
        return next(planned, self.model_tensors[name].dtype)

    def _offload(self, name: str, parameter: QuantizedParameter) -> None:
        if get_device(self.load_config.device_map, name) == "disk":
            move_weight_to_file(parameter.quantized, self.load_config.disk_offload_folder)

    def is_pending(self, name: str) -> bool:
        return self.conversion is not None and name in self.model_tensors and self.conversion.is_pending(name)

    def convert(self, tensors: dict[str, Tensor | list[Tensor]], **_: Any) -> dict[str, Tensor]:
        """Quantizes the tensors that one converter has produced, and returns those that the library must still set."""
        remaining = {}
        for name, value in tensors.items():
            tensor, parameter = value[0] if isinstance(value, list) else value, None
            if self.conversion and self.is_pending(name):
                if tensor.shape == self.model_tensors[name].shape:
                    parameter = self.conversion.convert(name, tensor, self._get_dtype(name))
                else:  # the library reports the mismatch, unless the weight is pending
                    self.conversion.cancel(name, "its shape differs from the checkpoint's")
            if parameter is None:
                remaining[name] = tensor.to(self._get_dtype(name)) if name in self.model_tensors else tensor
            else:
                self._offload(name, parameter)
        return remaining


def _check_loading_info(info: Any, ignore_mismatched_sizes: bool) -> None:
    """The library reports these only after it has allocated and initialized the shapes that the config claims."""
    if info.mismatched_keys and not ignore_mismatched_sizes:
        name, stored_shape, shape = min(info.mismatched_keys)
        raise ValueError(f"{name} has shape {list(stored_shape)}; accepted for its config: {list(shape)}")
    if info.conversion_errors:
        name, details = min(info.conversion_errors.items())
        raise ValueError(f"{name} cannot be built from the checkpoint's tensors:\n{details}")


def _skip_initialization(model: nn.Module, attention_names: list[str]) -> None:
    """The `_init_weights` of a split attention module, or of its parent, would write to `in_proj_weight`."""
    for name in attention_names:
        for module_name in (name, name.rpartition(".")[0]):
            model.get_submodule(module_name)._is_hf_initialized = True  # type: ignore[assignment]
