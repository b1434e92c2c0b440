"""diffusers' group offloading moves the tensors inside a subclass, but packed layouts differ between devices."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.hooks import group_offloading
from torch import Tensor

from ..nn.parameter import QuantizedParameter
from .patching import Arguments, Keywords, patch_everywhere


@patch_everywhere(group_offloading)
def _apply_to_inner_tensors(apply: Callable[..., Tensor], _: Any, args: Arguments, kwargs: Keywords) -> Tensor:
    weight, move = (*args, *kwargs.values())
    if not isinstance(weight, QuantizedParameter):
        return apply(*args, **kwargs)
    device = move(torch.empty(0, device=weight.device)).device
    return QuantizedParameter(weight.quantized.map_tensors(move, device), weight, weight.is_transposed)
