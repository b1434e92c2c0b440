"""What the replacements for a module's `forward` share."""

import sys
import threading
import weakref
from typing import Any

from torch import nn

from .._torch_compat.modules import iterate_forward_hooks

# An argument whose description changes in every call must not cause a trace in every call.
MAX_SIGNATURES = 16
_OUTPUT_CAPTURE_MODULE = "transformers.utils.output_capturing"


def get_captured_output_names() -> list[str]:
    """transformers leaves its output hooks in place, and activates them for a call through a context variable."""
    module: Any = sys.modules.get(_OUTPUT_CAPTURE_MODULE)
    return list((module and module._active_collector.get()) or ())


def has_hook(module: nn.Module) -> bool:
    """A `forward` that another library has set on the instance counts as one."""
    return any(getattr(hook, "__module__", "") != _OUTPUT_CAPTURE_MODULE for hook in iterate_forward_hooks(module)) or (
        "forward" in vars(module) and not isinstance(module.forward, InstanceForward)
    )


class InstanceForward:
    """Stored as `module.forward`. To introspection it looks like the method that it replaces."""

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = weakref.ref(module)  # the module holds this object
        self._lock = threading.Lock()
        self._snapshot: list[Any] = []
        self._checked_count = -1

    @property
    def __wrapped__(self) -> Any:
        module = self._module()
        return type(module).forward.__get__(module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__code__", "__func__", "__name__", "__qualname__", "__self__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)
