"""How quantized weights appear among the tensors that `save_pretrained` writes. docs/checkpoints.md describes it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.checkpoint import join_names
from ..checkpoints.native_format import compute_checksum
from ..nn.module import QuantizedModule, get_state_prefix
from ..nn.parameter import QuantizedParameter
from ..quantization.module_replacement import make_parameter, split_attention_projections
from ..quantization.registry import get_unsupported_reason
from ..quantization.selection import get_module_kind
from ..weight import STATE_KEYS, QuantizedWeight, State
from .streaming import get_slot


def get_entry_prefix(parameter_name: str) -> str:
    module_name, _, name = parameter_name.rpartition(".")
    return join_names(module_name, get_state_prefix(name))


def make_checksum_tensor(state: State) -> Tensor:
    """Saved under the float weight's name, where its shape makes a loader fail that does not know the entries."""
    return torch.tensor([int(compute_checksum(state, ""), 16)], device="cpu")


def get_matrix_shape(model: nn.Module, parameter_name: str) -> tuple[int, ...]:
    """[N, K] or [E, N, K], for a weight that a checkpoint holds quantized."""
    layer, name = get_slot(model, parameter_name)
    if not isinstance(layer, QuantizedModule) and (reason := get_unsupported_reason(layer)):
        raise ValueError(f"{parameter_name} is quantized in the checkpoint, but cannot be in the model: {reason}")
    like = torch.empty(getattr(layer, name).shape, device="meta")
    return tuple(get_module_kind(layer).get_matrix(layer, name, like).shape)


@dataclass
class SavedWeight:
    """The tensors may be safetensors' lazy slices."""

    name: str
    entries: dict[str, Any] = field(default_factory=dict)
    checksum: Any = None  # absent in format version 1

    def read(self, shape: tuple[int, ...], device: torch.device) -> QuantizedWeight:
        state = {key: tensor[...] for key, tensor in self.entries.items()}
        weight = QuantizedWeight.from_state(state, shape, device, get_entry_prefix(self.name))
        if self.checksum is not None and not torch.equal(self.checksum[...].cpu(), make_checksum_tensor(state)):
            raise ValueError(f"{self.name} is damaged: its checksum does not match its entries {', '.join(state)}")
        return weight

    def make_parameter(
        self, model: nn.Module, parameter_name: str, device: torch.device, dtype: torch.dtype | None = None
    ) -> QuantizedParameter:
        weight = self.read(get_matrix_shape(model, parameter_name), device)
        return make_parameter(*get_slot(model, parameter_name), weight, dtype)


def has_saved_weights(tensor_names: Iterable[str]) -> bool:
    """Whether a checkpoint is this package's. Other libraries also use names such as `weight_scale`."""
    names = set(tensor_names)
    prefixes = (name.removesuffix("rotated") for name in names if name.rpartition(".")[2] == "rotated")
    return any(f"{prefix}weight_scale" in names for prefix in prefixes)


def pop_saved_weights(tensors: dict[str, Any]) -> dict[str, SavedWeight]:
    """Removes the tensors of quantized weights, and returns them by the name that the float weight would have."""
    entries: dict[str, dict[str, Any]] = defaultdict(dict)
    for tensor_name in tensors:
        prefix, _, key = tensor_name.rpartition(".")
        if key in STATE_KEYS:
            entries[prefix][key] = tensor_name
    weights = {}
    for prefix, names in entries.items():
        is_stack = prefix in tensors or any(tensors[tensor_name][...].dim() == 3 for tensor_name in names.values())
        name = prefix if is_stack else join_names(prefix, "weight")
        if any(key.startswith("weight_") or key == "rotated" for key in names):
            state = {key: tensors.pop(tensor_name) for key, tensor_name in names.items()}
            weights[name] = SavedWeight(name, state, tensors.pop(name, None))
    return weights


def split_saved_attentions(model: nn.Module, tensor_names: Collection[str]) -> list[str]:
    """Splits the `nn.MultiheadAttention` modules that were saved as four layers, and returns their names."""
    attentions: Mapping[str, nn.MultiheadAttention] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.MultiheadAttention) and join_names(name, "q_proj.weight") in tensor_names
    }
    with split_attention_projections(attentions.values()):
        return list(attentions)
