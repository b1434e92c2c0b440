"""What `state_dict()` holds for a quantized weight."""

from collections.abc import Callable

import torch

from ..weight import SETTING_KEYS, QuantizedWeight, State
from .virtual_tensor import DerivedTensor


def make_state_entries(weight: QuantizedWeight, on_write: Callable[[QuantizedWeight], None] | None = None) -> State:
    """As with the entries of a float parameter, these cost no memory, and a write to one changes `weight`."""

    def make_entry(key: str, dtype: torch.dtype, shape: tuple[int, ...]) -> DerivedTensor:
        def write(values: torch.Tensor) -> None:
            updated = QuantizedWeight.from_state(weight.get_state() | {key: values}, weight.shape, weight.device)
            if on_write:
                on_write(updated)
            weight.assign(updated)

        like = torch.empty(shape, dtype=dtype, device="meta")
        device = torch.device("cpu") if key in SETTING_KEYS else weight.device
        return DerivedTensor(like, device, weight, lambda rows: weight.read_entry(key, rows), write)

    return {key: make_entry(key, *spec) for key, spec in weight.get_specs().items()}
