"""What all quantized modules share: state dicts, device moves and assignment."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..weight import STATE_KEYS, QuantizedWeight, State, creating_persistent_tensors
from .class_replacement import ReplacementModule, set_module_class
from .parameter import QuantizedParameter
from .state_entries import make_state_entries


def get_state_prefix(parameter_name: str) -> str:
    """What precedes the state keys of a weight within its module."""
    return "" if parameter_name == "weight" else f"{parameter_name}."


def is_checksum_tensor(tensor: Tensor) -> bool:
    """`save_pretrained` stores the checksum of a quantized weight under the float weight's name."""
    return (tensor.dtype, tensor.shape) == (torch.int64, (1,))


def iterate_quantized_parameters(module: nn.Module) -> Iterator[tuple[str, QuantizedParameter]]:
    """The module's own, without those of its children."""
    parameters: list[tuple[str, Any]] = list(module._parameters.items())
    return ((name, parameter) for name, parameter in parameters if isinstance(parameter, QuantizedParameter))


class QuantizedModule(ReplacementModule):
    """A module with at least one `QuantizedParameter`. `state_dict()` holds each as its device-independent entries."""

    def on_weight_change(self) -> None:
        """Called after a weight was replaced by one that may have another shape."""

    def should_load_as_float(self, state_dict: State, prefix: str) -> bool:
        """Whether float weights in a state dict make this a float module again, rather than being quantized."""
        return True

    def restore_float_class(self) -> None:
        set_module_class(self, self.float_class)
        vars(self).pop("float_class", None)

    def __setattr__(self, name: str, value: Any) -> None:
        current = vars(self).get("_parameters", {}).get(name)
        if not isinstance(current, QuantizedParameter) or not isinstance(value, Tensor):
            return super().__setattr__(name, value)
        is_usable = isinstance(value, QuantizedParameter) and value.is_transposed == current.is_transposed
        super().__setattr__(name, value if is_usable else current.quantize_like(value))
        self.on_weight_change()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        weights = dict(iterate_quantized_parameters(self))
        self._parameters.update(dict.fromkeys(weights))
        try:
            super()._apply(fn, recurse)
            weights = {name: weight.apply_conversion(fn) for name, weight in weights.items()}
        finally:
            self._parameters.update(weights)  # type: ignore[arg-type]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if torch.compiler.is_compiling():
            return  # tracers match parameters to entries by name
        for name, weight in iterate_quantized_parameters(self):
            del destination[prefix + name]
            entry_prefix = prefix + get_state_prefix(name)
            destination.update(
                {entry_prefix + key: entry for key, entry in make_state_entries(weight.quantized).items()}
            )

    def _load_from_state_dict(
        self, state_dict: State, prefix: str, metadata: dict[str, Any], strict: bool, *results: list[str]
    ) -> None:
        missing_keys, _, errors = results
        assign = metadata.get("assign_to_params_buffers", False)
        weights = dict(iterate_quantized_parameters(self))
        for name in weights:
            if prefix + name in state_dict and is_checksum_tensor(state_dict[prefix + name]):
                del state_dict[prefix + name]
        has_float_weights = all(type(state_dict.get(prefix + name)) in (Tensor, nn.Parameter) for name in weights)
        if weights and has_float_weights and self.should_load_as_float(state_dict, prefix):
            return self._load_as_float(state_dict, prefix, metadata, strict, *results)
        try:
            loaded = {name: _read_weight(state_dict, prefix, name, weight, assign) for name, weight in weights.items()}
            _check_shapes(self, state_dict, prefix)
        except ValueError as error:
            return errors.append(str(error))

        for name, quantized in loaded.items():
            weight = weights[name]
            if quantized is None:
                missing_keys += [prefix + get_state_prefix(name) + key for key in weight.quantized.get_specs()]
            elif quantized.device == weight.device:
                weight.quantized.assign(quantized)
            else:
                weights[name] = QuantizedParameter(quantized, weight, weight.is_transposed)
        self._parameters.update(dict.fromkeys(weights))
        try:
            _replace_inference_parameters(self)
            super()._load_from_state_dict(state_dict, prefix, metadata, strict, *results)
        finally:
            self._parameters.update(weights)  # type: ignore[arg-type]

    def _load_as_float(self, state_dict: State, prefix: str, *arguments: Any) -> None:
        """The saved module was not quantized: by `embeddings=False`, for example, or by an earlier release."""
        try:
            _check_shapes(self, state_dict, prefix)
        except ValueError as error:
            return arguments[-1].append(str(error))
        with creating_persistent_tensors():
            for name, weight in iterate_quantized_parameters(self):
                empty = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
                self._parameters[name] = nn.Parameter(empty, requires_grad=False)
        self.restore_float_class()
        self._load_from_state_dict(state_dict, prefix, *arguments)


def _replace_inference_parameters(module: nn.Module) -> None:
    """A bias that was cast or copied under `inference_mode` cannot be written outside it."""
    with creating_persistent_tensors():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_inference():
                module._parameters[name] = nn.Parameter(parameter.clone(), parameter.requires_grad)


def _check_shapes(module: nn.Module, state_dict: State, prefix: str) -> None:
    """Ahead of any change, so that a module is never left with a new weight and an old bias."""
    for name, parameter in module.named_parameters(recurse=False):
        if (saved := state_dict.get(prefix + name)) is not None and saved.shape != parameter.shape:
            raise ValueError(f"{prefix}{name} has shape {list(saved.shape)}; accepted: {list(parameter.shape)}")


def _read_weight(
    state_dict: State, prefix: str, name: str, weight: QuantizedParameter, assign: bool
) -> QuantizedWeight | None:
    """Removes the entries of one weight from `state_dict`. None if it has none."""
    entry_prefix = prefix + get_state_prefix(name)
    if state := {key: state_dict.pop(entry_prefix + key) for key in STATE_KEYS if entry_prefix + key in state_dict}:
        return QuantizedWeight.from_state(
            state, weight.quantized.shape, None if assign else weight.device, entry_prefix
        )
    if (values := state_dict.pop(prefix + name, None)) is None:
        return None
    if values.shape != weight.shape:
        raise ValueError(f"{prefix}{name} has shape {list(values.shape)}; accepted: {list(weight.shape)}")
    return weight.quantize_like(values).quantized.to(values.device if assign else weight.device)
