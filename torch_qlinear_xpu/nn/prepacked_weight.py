"""An int8 weight in `prepack`'s layout, for the graphs that `lower` rewrites to call `linear`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..config import WeightFormat
from ..functional import prepack, unpack
from ..weight import STATE_KEYS, QuantizedWeight, State, creating_persistent_tensors
from .state_entries import make_state_entries


class PrepackedWeight(nn.Module):
    """Only storage. Its state dict and its pickle are device-independent, and `.to()` repacks it."""

    packed: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor | None

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        for name in ("packed", "weight_scale", "weight_zero_point"):
            self.register_buffer(name, None, persistent=False)
        self._set_buffers(weight)

    def get_weight(self) -> QuantizedWeight:
        return _make_weight(unpack(self.packed), self.weight_scale, self.weight_zero_point)

    def check_weight(self, weight: QuantizedWeight, prefix: str) -> None:
        """The graph passes fixed arguments to the operator, so a new weight must need the same ones."""
        if (
            (actual := weight.get_specs()) != (expected := self.get_weight().get_specs())
            or weight.input_flags
            or weight.input_factors is not None
        ):
            raise ValueError(f"{prefix}weight has entries {actual}; accepted: an untransformed weight with {expected}")

    def set_weight(self, weight: QuantizedWeight) -> None:
        self.check_weight(weight, "")
        self._set_buffers(weight.to(self.packed.device))

    def _set_buffers(self, weight: QuantizedWeight) -> None:
        with creating_persistent_tensors():
            values, self.weight_scale, self.weight_zero_point = weight.unpack()
            self.packed = prepack(values)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (device := fn(self.packed.new_empty(0)).device) != self.packed.device:
            self._set_buffers(self.get_weight().to(device))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not torch.compiler.is_compiling():
            entries = make_state_entries(self.get_weight(), self.set_weight)
            destination.update({prefix + key: entry for key, entry in entries.items() if key != "input_factors"})

    def _load_from_state_dict(self, state_dict: State, prefix: str, *arguments: Any) -> None:
        *_, missing_keys, _, errors = arguments
        state = {key: state_dict.pop(prefix + key) for key in STATE_KEYS if prefix + key in state_dict}
        try:
            if state:
                self.set_weight(QuantizedWeight.from_state(state, self.get_weight().shape, prefix=prefix))
            else:
                missing_keys.append(f"{prefix}weight_int8")
        except ValueError as error:
            errors.append(str(error))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _load_prepacked_weight, (unpack(self.packed), self.weight_scale, self.weight_zero_point)


def _make_weight(values: Tensor, scales: Tensor, zero_points: Tensor | None) -> QuantizedWeight:
    format = WeightFormat(zero_point_type="none" if zero_points is None else "integer")
    return QuantizedWeight.from_parts(format, values.shape[1], values, scales, zero_points)


def _load_prepacked_weight(values: Tensor, scales: Tensor, zero_points: Tensor | None) -> PrepackedWeight:
    """Pickles name this function, so its module, name and arguments are part of the saved format."""
    return PrepackedWeight(_make_weight(values, scales, zero_points))
