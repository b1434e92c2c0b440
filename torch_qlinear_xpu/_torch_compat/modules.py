"""The hooks and the execution state of `nn.Module`."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals

from .tensor_subclass import is_any_autocast_enabled

_FORWARD_HOOK_NAMES = ("_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOK_DICTIONARIES: list[Any] = [module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks]


def iterate_forward_hooks(module: nn.Module) -> Iterator[Callable[..., Any]]:
    return (hook for name in _FORWARD_HOOK_NAMES for hook in getattr(module, name).values())


def copy_without_hooks(module: nn.Module, children: dict[str, Any]) -> nn.Module:
    """A shallow copy that has these children."""
    module_copy = object.__new__(type(module))
    vars(module_copy).update({name: copy.copy(v) if isinstance(v, dict) else v for name, v in vars(module).items()})
    vars(module_copy).update({name: {} for name in _FORWARD_HOOK_NAMES}, _modules=children, _compiled_call_impl=None)
    return module_copy


def is_operator_interception_active() -> bool:
    """Whether autocast, a dispatch mode or a torch.func transform has to see each operator."""
    return (
        is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
