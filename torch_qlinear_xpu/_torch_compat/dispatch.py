"""Operator objects, schemas and dispatch modes."""

from typing import Any

import torch
from torch import Tensor
from torch._C import FunctionSchema
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "FakeTensor",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "disable_dispatch_modes",
    "get_operator_name",
    "get_schema",
    "get_version",
    "is_composite",
    "make_per_channel_quantized_tensor",
    "make_per_tensor_quantized_tensor",
    "tree_leaves",
    "tree_map",
]

make_per_tensor_quantized_tensor: Any = torch._make_per_tensor_quantized_tensor
make_per_channel_quantized_tensor: Any = torch._make_per_channel_quantized_tensor


def get_schema(op: OpOverload) -> FunctionSchema:
    return op._schema


def get_operator_name(op: OpOverload) -> str:
    """The name without namespace and overload."""
    return op._opname


def is_composite(op: OpOverload) -> bool:
    return op._can_decompose()


def get_version(tensor: Tensor) -> int:
    return tensor._version
