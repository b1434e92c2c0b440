"""Notices any change to modules, hooks, attributes or weights, for the cost of reading one counter."""

import ctypes
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from .._torch_compat.modules import GLOBAL_HOOK_DICTIONARIES
from ..nn.module import iterate_quantized_parameters
from ..ops.native import LIBRARY_PATH

_library = ctypes.CDLL(str(LIBRARY_PATH))
# Counts the modifications of all watched dictionaries. See csrc/torch/change_counter.cpp.
change_count = ctypes.c_int64.in_dll(_library, "qlinear_xpu_change_count")


@functools.cache
def _get_watcher_id() -> int:
    return ctypes.pythonapi.PyDict_AddWatcher(_library.qlinear_xpu_count_change)


def _iterate_dictionaries(modules: Iterable[nn.Module]) -> Iterator[dict[Any, Any]]:
    yield from GLOBAL_HOOK_DICTIONARIES
    configs = {}
    for module in modules:
        attributes = vars(module)
        yield attributes
        yield from (value for value in attributes.values() if isinstance(value, dict))
        for _, weight in iterate_quantized_parameters(module):
            yield from (vars(weight), vars(weight.quantized))
        if hasattr(config := attributes.get("config"), "__dict__"):
            configs[id(config)] = vars(config)
    yield from configs.values()


def watch_modules(modules: Iterable[nn.Module], excluded: object) -> list[Any]:
    """Returns a snapshot: every value in the watched dictionaries, but for `excluded`, which will hold it."""
    snapshot: list[Any] = []
    for dictionary in _iterate_dictionaries(modules):
        ctypes.pythonapi.PyDict_Watch(_get_watcher_id(), ctypes.py_object(dictionary))
        snapshot += dictionary.values()
    return [value for value in snapshot if value is not excluded]


def is_same_snapshot(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b, strict=False))
