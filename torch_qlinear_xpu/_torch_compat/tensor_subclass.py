"""The private torch APIs that wrapper tensor subclasses need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only as tree_map_only

DISABLED_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
disable_torch_function = torch._C.DisableTorchFunctionSubclass


def make_wrapper[T: Tensor](
    cls: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> T:
    """Never an inference tensor, which could be neither a parameter nor a view of one."""
    with torch.inference_mode(False):
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def mark_as_parameter(tensor: Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true."""
    tensor._is_param = True


def try_set_metadata(tensor: Tensor, source: Tensor) -> bool:
    """Gives `tensor` the shape, dtype and device of `source`, unless torch cannot change it to that device."""
    if not torch._has_compatible_shallow_copy_type(tensor, source):
        return False
    torch._C.TensorBase.data.__set__(tensor, source)  # type: ignore[attr-defined]
    return True


def get_written_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.is_write
    ]
