"""Wrapping a library's function where it has no hook."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

type Arguments = tuple[Any, ...]
type Keywords = dict[str, Any]
type Wrapper = Callable[[Callable[..., Any], Any, Arguments, Keywords], Any]


def patch_everywhere(module: ModuleType) -> Callable[[Wrapper], None]:
    """Wraps the function of `module` that has the wrapper's name, also where its library has imported it by name."""

    def patch(wrapper: Wrapper) -> None:
        name, library = wrapper.__name__, module.__name__.partition(".")[0]
        original = getattr(module, name)
        patched = wrapt.FunctionWrapper(original, wrapper)
        for module_name, other in list(sys.modules.items()):
            if module_name.partition(".")[0] == library and getattr(other, "__dict__", {}).get(name) is original:
                setattr(other, name, patched)

    return patch
