"""Quantizing a meta-device model one weight at a time, as a checkpoint is read."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from .._memory import release_freed_memory
from ..config import QuantizationOptions
from ..nn.parameter import QuantizedParameter
from ..ops.limits import FLOAT_DTYPES
from ..quantization.conversion import quantize_tied_group, record_skip_reasons
from ..quantization.equalization import compute_norm_gain_factors, find_preceding_norm_gains
from ..quantization.module_replacement import (
    disable_float_fast_paths,
    install_quantized_weights,
    make_parameter,
    split_attention_projections,
)
from ..quantization.registry import LINEAR, is_float_layer
from ..quantization.selection import (
    WeightSlot,
    find_inaccurate_layers,
    get_skip_reasons,
    group_tied_weights,
    select_layers,
)
from ..weight import QuantizedWeight, creating_persistent_tensors
from .config import QLinearConfig


def get_slot(model: nn.Module, parameter_name: str) -> WeightSlot:
    module_name, _, name = parameter_name.rpartition(".")
    return model.get_submodule(module_name), name


def install_weight(slots: Collection[WeightSlot], parameter: QuantizedParameter) -> None:
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]  # or transformers fills it with random values
    for layer, name in slots:
        install_quantized_weights(layer, {name: parameter})


class StreamingConversion:
    """Gives the weights that `quantize_model` gives, if tied weights are tied at construction, and biases and norm
    gains are loaded before the first call of `convert`. With `bits=4` it gives int8, which is narrowed after loading.
    """

    def __init__(
        self,
        model: nn.Module,
        config: QLinearConfig,
        layers: Collection[nn.Module] | None = None,
        imported_layers: Collection[nn.Module] = (),
    ) -> None:
        """`layers` restricts the conversion. The caller installs the weights of `imported_layers`."""
        self.model = model
        self.options = config.get_options() if config.bits == 8 else QuantizationOptions(activations=config.activations)
        self.reasons = get_skip_reasons(model, config.skip, config.embeddings)
        for module in filter(is_float_layer, model.modules()):
            if layers is not None and module not in layers:
                self.reasons.setdefault(module, "it is float in the quantized checkpoint")
        self.attentions = [m for m in model.modules() if isinstance(m, nn.MultiheadAttention) and m not in self.reasons]
        # The loader expects their float weights, so they are split and converted by `finish`.
        deferred = {inner: "" for attention in self.attentions for inner in attention.modules()}
        reasons = deferred | self.reasons
        groups = group_tied_weights(select_layers(model, reasons))
        self.reasons |= {layer: reason for layer, reason in reasons.items() if reason}
        self.pending = {slot: group for group in groups for slot in group}
        self.gains: dict[nn.Module, Tensor] | None = None
        self.converted_any = bool(imported_layers)
        self.reasons = {layer: reason for layer, reason in self.reasons.items() if layer not in imported_layers}

    def is_pending(self, parameter_name: str) -> bool:
        return get_slot(self.model, parameter_name) in self.pending

    def convert(self, parameter_name: str, weight: Tensor, dtype: torch.dtype) -> QuantizedParameter | None:
        """Installs the quantized form of `weight`. None if its values keep it in float, and the caller must load it."""
        # Rounding widens a block at a time to float32, so that cast needs no copy of the whole weight.
        weight = weight if dtype is torch.float32 and weight.dtype in FLOAT_DTYPES else weight.to(dtype)
        return self._convert_group(self.pending[get_slot(self.model, parameter_name)], weight, dtype)

    def cancel(self, parameter_name: str, reason: str) -> None:
        for layer, name in self.pending[get_slot(self.model, parameter_name)]:
            self.reasons[layer] = reason
            del self.pending[layer, name]

    def _convert_group(
        self, group: list[WeightSlot], weight: Tensor, dtype: torch.dtype | None = None
    ) -> QuantizedParameter | None:
        release_freed_memory()
        if self.gains is None:
            self.gains = find_preceding_norm_gains(self.model)
        for slot in group:
            self.pending.pop(slot, None)
        layers, originals = [layer for layer, _ in group], [getattr(*slot) for slot in group]
        with creating_persistent_tensors():
            loaded = nn.Parameter(weight, requires_grad=False)
            for layer, name in group:
                layer._parameters[name] = loaded
            try:
                parameter = make_parameter(*group[0], self._quantize(group, self.gains), dtype)
            except ValueError as error:
                self.reasons |= dict.fromkeys(layers, str(error))
                return None
            finally:
                for (layer, name), original in zip(group, originals, strict=True):
                    layer._parameters[name] = original
        install_weight(group, parameter)
        self.converted_any = True
        return parameter

    def _quantize(self, group: list[WeightSlot], gains: dict[nn.Module, Tensor]) -> QuantizedWeight:
        layers = [layer for layer, _ in group]
        if reasons := find_inaccurate_layers(layers):
            raise ValueError(next(iter(reasons.values())))
        factors = {
            layer: compute_norm_gain_factors(LINEAR.get_matrix(layer, "weight"), gains.get(layer))
            for layer in layers
            if LINEAR.matches(layer)
        }
        return quantize_tied_group(group, self.options, factors, {})

    def finish(self) -> None:
        """Once the loader has set every float tensor."""
        self.reasons |= {layer: "its weight is not in the checkpoint" for layer, _ in self.pending}
        loaded = [attention for attention in self.attentions if not any(p.is_meta for p in attention.parameters())]
        with split_attention_projections(loaded):
            self.gains = None
            for group in group_tied_weights(layer for attention in loaded for layer in attention.children()):
                self._convert_group(group, getattr(*group[0]).detach())
        release_freed_memory()
        disable_float_fast_paths(self.model)
        record_skip_reasons(self.model, self.reasons, self.converted_any)
